"""Score a model against exact dynamics, with the paper's L1 and validity."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from tabulate import tabulate

from worldmodels.data import batches
from worldmodels.data.spaces import require_same_spaces
from worldmodels.envs.grid import VALID_TOLERANCE
from worldmodels.evaluation.diagnosis import data_warnings
from worldmodels.evaluation.exact_dynamics import ExactDynamics, exact_dynamics
from worldmodels.evaluation.report import Report, warning_lines
from worldmodels.model.world_model import WorldModel
from worldmodels.scores import l1_distance

_RAW_DRAWS = 200
_INVALID = -1
_FAR_OFF = 0.3  # an L1; sampling alone gives about sqrt(outcomes / draws)


@dataclass(frozen=True)
class PairScore:
    """One (state, action). Next states are numbered by their place among the legal ones."""

    obs: Any
    action: int
    true: dict[Hashable, float]
    learned: dict[Hashable, float]  # shares of all draws, so the invalid ones are missing from the sum
    l1: float
    joint_l1: float
    validity: float
    raw_validity: float
    known: bool


@dataclass(frozen=True, repr=False)
class ExactReport(Report):
    """Means over every state that an episode can go on from, and every legal action."""

    family: str
    l1: float  # over next states, among valid draws: 0 to 2
    joint_l1: float  # over (next state, reward, terminated)
    worst_l1: float
    validity: float  # of what the env delivers
    raw_validity: float  # of the network's own output
    known: float
    draws: int
    warnings: list[str]
    pairs: list[PairScore] = field(metadata={"json": False})
    measured_steps: int = 0  # the played steps that stood in for exact dynamics, if wrappers changed those

    def __str__(self) -> str:
        rows = [
            ("L1 over next states (0 to 2)", f"{self.l1:.3f}"),
            ("L1 with reward and termination", f"{self.joint_l1:.3f}"),
            ("L1 of the worst pair", f"{self.worst_l1:.3f}"),
            ("valid draws", f"{self.validity:.1%}"),
            ("valid raw outputs", f"{self.raw_validity:.1%}"),
            ("pairs that the model knows", f"{self.known:.1%}"),
        ]
        truth = f"{self.measured_steps:,} steps of the wrapped env" if self.measured_steps else "exact dynamics"
        heading = f"{self.family} against {truth}: {len(self.pairs)} (state, action) pairs, {self.draws:,} draws each"
        table = tabulate(rows, tablefmt="plain", disable_numparse=True, colalign=("left", "right"))
        return "\n".join([heading, table, *warning_lines(self.warnings)])


def evaluate_exact(model: WorldModel, env: gym.Env, *, draws: int, rng: np.random.Generator) -> ExactReport:
    require_same_spaces(model, env, "the model", "the env")
    truth, model = exact_dynamics(env, rng), model.with_task(unknown="flag")
    scored = [(obs, action) for obs in truth.states for action in truth.actions if truth.is_scored(obs, action)]
    pairs = [_score(model, truth, obs, action, draws, rng) for obs, action in scored]
    means = {
        name: float(np.mean([getattr(pair, name) for pair in pairs]))
        for name in ("l1", "joint_l1", "validity", "raw_validity", "known")
    }
    worst, measured = max(pair.l1 for pair in pairs), truth.measured_steps
    return ExactReport(
        family=model.family,
        warnings=_warnings(model, pairs, draws),
        worst_l1=worst,
        draws=draws,
        pairs=pairs,
        measured_steps=measured,
        **means,
    )


def _warnings(model: WorldModel, pairs: list[PairScore], draws: int) -> list[str]:
    warnings, known = data_warnings(model), [pair for pair in pairs if pair.known]
    if len(known) < len(pairs):
        warnings.append(
            f"the model has no data for {len(pairs) - len(known):,} of {len(pairs):,} (state, action) pairs"
        )
    wrong = sum(pair.joint_l1 > _FAR_OFF + 2 * np.sqrt(len(pair.true) / draws) for pair in known)
    if wrong > 0.02 * len(known):
        warnings.append(f"{wrong:,} of the {len(known):,} pairs that the model knows have an L1 of over {_FAR_OFF}")
    return warnings


def _score(
    model: WorldModel, truth: ExactDynamics, obs: Any, action: int, draws: int, rng: np.random.Generator
) -> PairScore:
    legal, outcomes = truth.legal_states(obs), truth.outcomes(obs, action)
    true_next = _match(np.stack([outcome.next_obs for outcome in outcomes]), legal).tolist()
    true: Counter[Hashable] = Counter()
    true_joint: Counter[Hashable] = Counter()
    for state, outcome in zip(true_next, outcomes, strict=True):
        true.update({state: outcome.probability})
        true_joint.update({(state, outcome.reward, outcome.terminated): outcome.probability})

    step = np.asarray(obs)[None], np.array([action])
    drawn = model.sample(*batches.repeat(step, draws), rng)
    states = np.where(drawn.known, _match(drawn.next_obs, legal), _INVALID)
    valid = states != _INVALID
    joint = np.stack([states, drawn.reward, drawn.terminated], axis=1)[valid]
    counts: Counter[Hashable] = Counter(states[valid].tolist())
    raw = _match(model.sample_raw(*batches.repeat(step, min(draws, _RAW_DRAWS)), rng), legal)
    return PairScore(
        obs=obs,
        action=action,
        true=dict(true),
        learned={state: count / draws for state, count in counts.items()},
        l1=l1_distance(counts, true),
        joint_l1=l1_distance(Counter(zip(*joint.T.tolist(), strict=True)), true_joint),
        validity=float(valid.mean()),
        raw_validity=float((raw != _INVALID).mean() * drawn.known[0]),
        known=bool(drawn.known[0]),
    )


def _match(observations: np.ndarray, legal: np.ndarray) -> np.ndarray:
    """The legal state that each observation is within tolerance of in every pixel, if there is one."""
    first, inverse = batches.distinct(observations)
    seen, targets = (batches.flat(array).astype(np.float64) for array in (observations[first], legal))
    nearest = (seen @ targets.T - 0.5 * np.square(targets).sum(axis=1)).argmax(axis=1)
    close = np.abs(seen - targets[nearest]).max(axis=1) < VALID_TOLERANCE
    matched: np.ndarray = np.where(close, nearest, _INVALID)[inverse]
    return matched
