"""Giving a fitted model a memory, if its data calls for one."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from worldmodels.codecs.channels import MOST_SIGNALS
from worldmodels.data import batches
from worldmodels.data.names import value_names
from worldmodels.data.transitions import Transitions
from worldmodels.families.base import FitOptions
from worldmodels.memory.calibration import calibrated, centred
from worldmodels.memory.filters import Filters, following, make_filters
from worldmodels.memory.identify import WORK, Identification
from worldmodels.memory.probe import probe
from worldmodels.memory.signals import Signals
from worldmodels.model.dynamics import Dynamics
from worldmodels.model.memory import Memory
from worldmodels.model.world_model import WorldModel
from worldmodels.training.job import Job

_LEAST_ROWS, _LEAST_TO_JUDGE, _PROBED_ROWS, _PROBED_VALUES, _DRAWS = 50, 150, 10_000, 60_000, 8
_USUAL_STEPS = 3000  # a fit with fewer `steps` than this also spends less on its filter
_FEW_VALUES = 12  # a column with no more is drawn among its values, and not around a prediction
_FEW_STATES, _MOST_SHARE = 16, 1.2
_COLD_SHARE, _COLD_STEPS = 0.04, 8


def obstacle(signals: Signals | None) -> str | None:
    """Why this data cannot have a memory, if it cannot."""
    if signals is None:
        return f"it takes at most {MOST_SIGNALS} numbers or categories that vary, and no pictures; stack frames instead"
    if np.count_nonzero(signals.record.behind) < _LEAST_ROWS or signals.record.usual_length < 2:
        return f"it needs at least {_LEAST_ROWS} steps that follow another in their episode; log longer runs, in order"
    return None


def what_the_past_explains(
    data: Transitions, signals: Signals, dynamics: Dynamics, rng: np.random.Generator
) -> dict[str | None, float]:
    """The share of its error that the past foretells on held-out rows, for each column where that matters.

    Columns go by name, and None is the reward.
    """
    if len(data) < _LEAST_TO_JUDGE:
        return {}
    signals = signals.with_reward(data.reward, actions=0) if np.ptp(data.reward) else signals
    record, outputs = signals.record, signals.outputs
    count = min(_PROBED_ROWS, _PROBED_VALUES // (record.outputs.shape[1] + record.inputs.shape[1]))
    rows = np.unique(np.linspace(0, len(data) - 1, max(count, 2000)).astype(np.int64))
    drawn = dynamics.sample(*batches.take((data.obs, data.action), rows.repeat(_DRAWS)), rng)
    expected = np.c_[
        outputs(batches.as_matrix(drawn.next_obs)), (drawn.reward - data.reward.mean()) / (data.reward.std() or 1)
    ]
    errors = (
        record.next_outputs[rows] - expected.reshape(len(rows), _DRAWS, -1).mean(axis=1)[:, : record.outputs.shape[1]]
    )
    with threadpool_limits(1, "blas"):
        evidence = probe(
            record, rows, errors, signals.inputs.sources >= signals.steps.action.shape[1] + data.description.given, rng
        )
    names = data.description.obs_names or value_names(data.observation_space, "obs")
    named: list[Any] = [*(names[column] for column in outputs.sources), None]
    return {named[index]: float(evidence.of_error[index]) for index in np.flatnonzero(evidence.matters)}


def fit_memory(
    model: WorldModel,
    data: Transitions,
    signals: Signals,
    family: Any,
    options: FitOptions,
    job: Job,
    previous: Memory | None,
) -> Memory | None:
    """None after Ctrl-C, which leaves `model` as good as it was without one."""
    rng = np.random.default_rng([job.seed, 1])
    work = WORK * min(1, (options.steps or _USUAL_STEPS) / _USUAL_STEPS) / (4 if previous else 1)
    with (
        threadpool_limits(1, "blas"),
        tqdm(
            desc="memory",
            total=_MOST_SHARE,
            disable=not job.progress,
            leave=False,
            bar_format="{l_bar}{bar}| {elapsed}",
        ) as bar,
    ):
        try:
            found = Identification(signals, work, rng, lambda share: bar.update(min(share, _MOST_SHARE - bar.n))).run(
                previous.filter.model if previous else None
            )
        except KeyboardInterrupt as interrupt:
            job.interrupt = interrupt
            return None
        numeric = signals.outputs.numeric
        exact = model.dynamics.codec.columns.formulas.columns  # type: ignore[attr-defined]
        varied = np.array([len(np.unique(signals.steps.next_obs[:, column])) > _FEW_VALUES for column in numeric], bool)
        filters = make_filters(
            signals, found, np.flatnonzero(varied & ~np.isin(numeric, exact)), data.description.given
        )
        predicted, after = filters.final.columns, signals.steps.next_obs
        has_payoffs = np.ptp(data.reward) > 0 or data.terminated.any()  # these may hang on any level
        relative = np.intersect1d(
            signals.outputs.sources[found.integrates[: len(signals.outputs)]], [] if has_payoffs else predicted
        ).astype(np.int64)
        limits = signals.column_limits
        questions = _questions(data, signals, filters, found.fold, limits, relative, rng)
        if (
            found.members.states <= _FEW_STATES
        ):  # the filter does the work, and a small network makes every step quicker
            options = replace(
                options, width=options.width or 32, components=options.components or (family.components + 1) // 2
            )
        network: Any = family.fit(questions, options, inner := replace(job, section="memory: "), None)
        job.interrupt = inner.interrupt
        if job.interrupt:
            return None
        ticks = np.array([_ticks(values) if column in predicted else 0 for column, values in enumerate(after.T)])
        memory = Memory(
            filters.final,
            centred(network, predicted, relative),
            data.observation_space,
            limits,
            ticks,
            relative,
        )
        return calibrated(replace(model, memory=memory), data, filters, found.fold, found.reacts, rng)


def _ticks(values: np.ndarray) -> float:
    """How many values lie in one unit, if all lie on a grid through 0; else 0."""
    if not (values % 1).any():
        return 1.0
    gaps = np.diff(np.unique(values))
    ticks = float(f"{1 / gaps.min():.4g}")
    return (
        ticks if len(gaps) < len(values) / 2 and np.abs(values * ticks - np.rint(values * ticks)).max() < 0.01 else 0.0
    )


def _questions(
    data: Transitions,
    signals: Signals,
    filters: Filters,
    fold: np.ndarray,
    limits: np.ndarray,
    relative: np.ndarray,
    rng: np.random.Generator,
) -> Transitions:
    """What the network learns from: each step as a filter saw it that was not fitted to that step.

    Some steps come again with most of their past cut off, since a forecast may have to start from one observation.
    """
    steps, filter_, rows = signals.steps, filters.judging, filters.rows
    cuts = np.unique(rng.choice(rows, int(_COLD_SHARE * len(rows) / _COLD_STEPS) + 8))
    is_cut = np.bincount(cuts, minlength=len(data)) > 0
    cold = np.intersect1d(cuts[:, None] + np.arange(_COLD_STEPS), rows)
    parts = [(steps, rows), (steps._replace(chain=steps.chain + is_cut.cumsum()), cold)]
    memory, rows = (
        np.concatenate([following(filter_, each, at, fold[at]) for each, at in parts]),
        np.r_[rows, cold],
    )
    order = np.argsort(rows, kind="stable")  # so that a step and its repeat are held out together
    memory, rows, own = memory[order], rows[order], steps.obs.shape[1] - filter_.given
    asked = filter_.question(
        memory, steps.obs[rows], batches.take(data.action, rows), filter_.given_of(steps.next_obs[rows]), relative
    )
    after, limits = np.c_[steps.next_obs[rows, :own], steps.obs[rows, own:]] - asked.origin, limits.copy()
    # An exact value that drew nearby predictions to itself would bias the filter, and then hold it there. A trace of
    # noise keeps the network from finding any; limits and a sensor's steps are kept by clipping and rounding.
    misses, limits[:, relative] = (after - asked.obs)[:, filter_.columns], [[-np.inf], [np.inf]]
    after[:, filter_.columns] += 1e-5 * misses.std(axis=0) * rng.normal(size=misses.shape)
    features = gym.spaces.Box(-np.inf, np.inf, asked.action[1].shape[1:], np.float64)
    return Transitions(
        obs=asked.obs,
        action=asked.action,
        reward=data.reward[rows],
        next_obs=after,
        terminated=data.terminated[rows],
        truncated=data.truncated[rows],
        episode=np.unique(data.episode[rows], return_inverse=True)[1],
        is_start=data.is_start[rows],
        observation_space=gym.spaces.Box(limits[0], limits[1], dtype=np.float64),
        action_space=gym.spaces.Tuple([data.action_space, features]),
    )
