"""What a policy would earn in the real env, judged from a model alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from worldmodels.data import batches
from worldmodels.data.arguments import require_count
from worldmodels.data.policies import PolicyRunner
from worldmodels.data.randomness import seeded_globals, spawn_seeds
from worldmodels.evaluation.diagnosis import gross_faults, self_check
from worldmodels.evaluation.report import Report, warning_lines
from worldmodels.model.rollout import Rollout, following
from worldmodels.model.state import novelty
from worldmodels.model.world_model import WorldModel, as_model
from worldmodels.scores import Estimate
from worldmodels.training.torch_state import standard_torch

DEFAULT_TIME_LIMIT = 1000  # for envs that have none, where a poor policy would never stop
_MEMBERS, _SAMPLED_STEPS = 6, 4000
_MATERIAL = 0.1  # the share of episodes or steps from which a doubt is worth a warning
_NEARLY_EXACT, _SUMMED_ERROR = 0.02, 0.5  # in a step and over an episode, in errors of "nothing changes"
_COLLECT = "collect some episodes with this policy, and fit again"


@dataclass(frozen=True, repr=False)
class ReturnEstimate(Report):
    """The mean undiscounted return with a 95% interval, which holds unless there is a warning."""

    mean: float
    low: float
    high: float
    warnings: list[str]
    length: float
    unknown_steps: float  # the share of imagined steps that the model had no ground for
    episodes: int

    @property
    def verdict(self) -> str:
        if self.warnings:
            return "Do not rely on this estimate: the real return may lie far outside its interval."
        return "The policy stays where the data vouches for the model, so the real return should lie in this interval."

    def __str__(self) -> str:
        estimate = f"imagined return {Estimate(self.mean, self.low, self.high)}, from {self.episodes:,} episodes"
        return "\n".join([estimate, self.verdict, *warning_lines(self.warnings)])


class Episodes(NamedTuple):
    returns: np.ndarray
    lengths: np.ndarray
    unknown: np.ndarray  # how many of each one's steps were
    steps: Any  # a sample of (state, action)

    def returns_above(self, floor: float) -> np.ndarray:
        """The returns, with those of episodes that met an unknown step raised to `floor`."""
        return np.where(self.unknown > 0, self.returns.clip(floor), self.returns)


def estimate_return(
    policy: Any,
    model: WorldModel | str | Path,
    *,
    episodes: int = 100,
    seed: int | None = 0,
    deterministic: bool = True,
    max_episode_steps: int | None = None,
) -> ReturnEstimate:
    """The return of `policy`, with no real env. Where its interval cannot be trusted, a warning says why.

    The interval holds the noise of `episodes` rollouts, that of the episodes in the data, and the disagreement
    among models that would explain the data equally well.
    """
    require_count("episodes", episodes, least=2, most=100_000_000)
    model, (rollout_seed, model_seed) = as_model(model), spawn_seeds(seed, 2)
    rng, limit = np.random.default_rng(model_seed), max_episode_steps or model.time_limit or DEFAULT_TIME_LIMIT
    played = imagine(policy, model, episodes, limit, rollout_seed, deterministic=deterministic)
    # Ignorance is charged at the worst rate to the time limit, so a rare brush with it would swamp the estimate.
    is_rare = np.mean(played.unknown > 0) <= _MATERIAL
    floor = played.returns[played.unknown == 0].min() if is_rare else -np.inf
    returns = played.returns_above(floor)
    # Every member gets the same starts and luck, so that what differs is mostly the model.
    members = (model.resampled(rng) for _ in range(min(_MEMBERS, 1 + episodes // 2)))
    each = np.array(
        [
            imagine(policy, m, max(2, episodes // 3), limit, rollout_seed, deterministic=deterministic).returns_above(
                floor
            )
            for m in members
        ]
    )
    luck = (each - each.mean(axis=0)).var(axis=1, ddof=1).sum() / (len(each) - 1) / each.shape[1]
    disagreement = max(0.0, each.mean(axis=1).var(ddof=1) - luck)
    logged = max(model.experience.episodes, model.experience.transitions / played.lengths.mean())
    variance = returns.var(ddof=1) * (1 / episodes + 1 / logged) + disagreement
    mean, margin = float(returns.mean()), float(stats.t.ppf(0.975, episodes - 1) * np.sqrt(variance))
    # The rule of three: an outcome with a chance of 3 / episodes may have gone unseen, and left no variance to show it.
    at_stake = max(abs(mean), model.experience.highest_reward - model.experience.lowest_reward)
    margin = float(np.hypot(margin, 3 / episodes * at_stake))
    unknown = float(played.unknown.sum() / played.lengths.sum())
    check = self_check(model, rng)
    warnings = gross_faults(check) + _policy_warnings(model, played)
    # Counts can be checked pair by pair, and a nearly exact model has no errors for a policy to feed on.
    tolerance = min(_NEARLY_EXACT, _SUMMED_ERROR / played.lengths.mean())
    is_inexact = (
        check is not None
        and check.relative_error > tolerance
        and (model.memory is not None or model.dynamics.outcomes() is None)
    )
    if is_inexact and model.reward_fn is None and mean > (model.experience.good_return or 0.0) + 1e-6 * abs(mean):
        warnings.append(
            f"the imagined return is above that of 95% of the logged episodes, which cannot vouch for it; {_COLLECT}"
        )
    return ReturnEstimate(mean, mean - margin, mean + margin, warnings, float(played.lengths.mean()), unknown, episodes)


def imagine(
    policy: Any, model: WorldModel, episodes: int, limit: int, seed: int, *, deterministic: bool = True
) -> Episodes:
    """Whole episodes, run side by side."""
    model_seed, action_seed, policy_seed = spawn_seeds(seed, 3)
    rng, rollout = np.random.default_rng(model_seed), Rollout(model, episodes, max_episode_steps=limit)
    act = following(PolicyRunner(policy, model, seed=action_seed, deterministic=deterministic), episodes)
    (returns, lengths, unknown), steps = np.zeros((3, episodes)), []

    def act_and_note(turn: Any) -> Any:
        action, some = act(turn), turn.rows < max(4, _SAMPLED_STEPS // limit)
        steps.append((rollout.state.take(turn.rows[some]), batches.take(action, some)))
        return action

    rollout.reset(rng)
    with seeded_globals(policy_seed), standard_torch():
        for turn, outcome in rollout.run(act_and_note, rng):
            returns[turn.rows] += outcome.reward
            lengths[turn.rows] += 1
            unknown[turn.rows] += ~outcome.known
    return Episodes(returns, lengths, unknown, batches.concatenate(steps))


def _policy_warnings(model: WorldModel, played: Episodes) -> list[str]:
    warnings, longest = [], model.experience.longest or np.inf
    if (share := np.mean(played.unknown > 0)) > _MATERIAL:
        warnings.append(f"{share:.0%} of imagined episodes reach steps that the model has no data for; {_COLLECT}")
    elif (share := np.mean(novelty(model, *played.steps) > 1)) > _MATERIAL:
        warnings.append(
            f"{share:.0%} of imagined steps lie where the data is thinner than at 99% of its own; {_COLLECT}"
        )
    if (played.lengths - longest).clip(0).sum() > _MATERIAL * played.lengths.sum():
        warnings.append(
            f"imagined episodes last up to {played.lengths.max():,.0f} steps and the logged ones at most {longest:,}, "
            f"so nothing shows how the model's errors add up over that time; {_COLLECT}"
        )
    return warnings
