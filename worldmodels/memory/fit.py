"""Giving a fitted model a memory: a filter, a network for what that leaves, and their calibration."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from worldmodels.data import batches
from worldmodels.data.transitions import Transitions
from worldmodels.families.base import FitOptions
from worldmodels.memory.calibration import calibrated, centred
from worldmodels.memory.filters import Filters, following, make_filters
from worldmodels.memory.identify import WORK, Identification, Identified
from worldmodels.memory.signals import Signals
from worldmodels.model.memory import Memory
from worldmodels.model.world_model import WorldModel
from worldmodels.training.job import Job

_USUAL_STEPS = 3000  # a fit with fewer `steps` than this also spends less on its filter
_FEW_VALUES = 12  # a column with no more is drawn among its values, and not around a prediction
_FEW_STATES = 16  # a filter with no more does most of the work, and a small network makes every step quicker
_COLD_SHARE, _COLD_STEPS = 0.04, 8


def fit_memory(
    model: WorldModel, signals: Signals, family: Any, options: FitOptions, job: Job, earlier: Memory | None
) -> Memory | None:
    """None after Ctrl-C, which leaves `model` as good as it was without one."""
    rng, data, after = np.random.default_rng([job.seed, 1]), signals.data, signals.steps.next_obs
    with threadpool_limits(1, "blas"):
        try:
            found = _identified(signals, options, earlier, job, rng)
        except KeyboardInterrupt as interrupt:
            job.interrupt = interrupt
            return None
        filters = make_filters(signals, found, _predicted(signals, model.dynamics), data.description.given)
        predicted = filters.final.columns
        integrating = signals.outputs.sources[found.integrates[: len(signals.outputs)]]
        has_payoffs = np.ptp(data.reward) > 0 or data.terminated.any()  # these may hang on any level
        relative = predicted[:0] if has_payoffs else np.intersect1d(integrating, predicted)
        if found.members.states <= _FEW_STATES:
            components = options.components or (family.components + 1) // 2
            options = replace(options, width=options.width or 32, components=components)
        section = replace(job, section="memory: ")
        network = family.fit(_questions(signals, filters, found.fold, relative, rng), options, section, None)
        job.interrupt = section.interrupt
        if job.interrupt:
            return None
        ticks = np.array([_ticks(values) if column in predicted else 0 for column, values in enumerate(after.T)])
        network = centred(network, predicted, relative)
        memory = Memory(filters.final, network, data.observation_space, signals.column_limits, ticks, relative)
        return calibrated(memory, model, signals, filters, found, rng)


def _identified(
    signals: Signals, options: FitOptions, earlier: Memory | None, job: Job, rng: np.random.Generator
) -> Identified:
    work = WORK * min(1, (options.steps or _USUAL_STEPS) / _USUAL_STEPS) / (4 if earlier else 1)
    with tqdm(
        desc="memory", total=1, disable=not job.progress, leave=False, bar_format="{l_bar}{bar}| {elapsed}"
    ) as bar:
        identification = Identification(signals, work, rng, lambda share: bar.update(min(share, 0.999 - bar.n)))
        return identification.run(earlier.filter.model if earlier else None)


def _predicted(signals: Signals, dynamics: Any) -> np.ndarray:
    """Which of the numeric outputs a step is drawn around. The others take few values, or follow a formula."""
    columns = signals.outputs.numeric
    counts = np.array([len(np.unique(signals.steps.next_obs[:, column])) for column in columns])
    return np.flatnonzero((counts > _FEW_VALUES) & ~np.isin(columns, dynamics.codec.columns.formulas.columns))


def _ticks(values: np.ndarray) -> float:
    """How many values lie in one unit, if all lie on a grid through 0; else 0."""
    if not (values % 1).any():
        return 1.0
    gaps = np.diff(np.unique(values))
    ticks = float(f"{1 / gaps.min():.4g}")
    is_grid = len(gaps) < len(values) / 2 and np.abs(values * ticks - np.rint(values * ticks)).max() < 0.01
    return ticks if is_grid else 0.0


def _questions(
    signals: Signals, filters: Filters, fold: np.ndarray, relative: np.ndarray, rng: np.random.Generator
) -> Transitions:
    """What the network learns from: each step as a filter saw it that was not fitted to that step.

    Some steps come again with most of their past cut off, since a forecast may have to start from one observation.
    """
    data, steps, filter_, rows = signals.data, signals.steps, filters.judging, filters.rows
    cuts = np.unique(rng.choice(rows, int(_COLD_SHARE * len(rows) / _COLD_STEPS) + 8))
    is_cut = np.bincount(cuts, minlength=len(data)) > 0
    cold = np.intersect1d(cuts[:, None] + np.arange(_COLD_STEPS), rows)
    parts = [(steps, rows), (steps._replace(chain=steps.chain + is_cut.cumsum()), cold)]
    memory = np.concatenate([following(filter_, each, at, fold[at]) for each, at in parts])
    rows = np.r_[rows, cold]
    order = np.argsort(rows, kind="stable")  # so that a step and its repeat are held out together
    memory, rows, own = memory[order], rows[order], steps.obs.shape[1] - filter_.given
    asked = filter_.question(
        memory, steps.obs[rows], batches.take(data.action, rows), filter_.given_of(steps.next_obs[rows]), relative
    )
    after = np.c_[steps.next_obs[rows, :own], steps.obs[rows, own:]] - asked.origin
    limits = signals.column_limits.copy()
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
