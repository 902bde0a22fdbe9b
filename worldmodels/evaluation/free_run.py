"""Forecasts from logged states under the logged actions, against what followed."""

from typing import NamedTuple

import numpy as np

from worldmodels.data import batches
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.features import Features
from worldmodels.evaluation.lagged import LaggedLinear
from worldmodels.model.forecasting import paths
from worldmodels.model.state import given_of, recall
from worldmodels.model.world_model import WorldModel
from worldmodels.scores import energy_score, rank_of_truth

HORIZONS = (1, 2, 5, 10, 20, 50)
_ORIGINS, _DRAWS, _DRAWS_OF_PICTURES, _MOST_COLUMNS = 200, 19, 4, 64
_WARM_UP, _LEAST_ORIGINS = 20, 10


class Versus(NamedTuple):
    """A score beside that of "nothing changes": the state stays, the reward is the usual one, and nothing ends."""

    model: float
    baseline: float


class FreeRun(NamedTuple):
    """The root mean square error of the mean forecast: in its own units for one column, else in standard deviations."""

    error: float
    linear: float  # of a linear model with lags, fitted to the training steps that the model carries
    covered: float  # the share of real values inside the 90% band
    origins: int


def free_runs(
    model: WorldModel, data: Transitions, features: Features, rng: np.random.Generator
) -> tuple[dict[int, Versus], dict[int, FreeRun]]:
    """By horizon: the energy score, and for observations that are a few numbers, the error and the coverage.

    An ended episode stays at its last state on both sides. Scoring only the survivors would reward a model for
    ignoring the ways to end.
    """
    first, last = np.searchsorted(data.episode, data.episode), np.searchsorted(data.episode, data.episode, "right") - 1
    behind = np.arange(len(data)) - first
    # A log that was cut in mid-run lacks the past of its first rows.
    usable = np.flatnonzero(data.is_start[first] | (behind >= min(_WARM_UP, np.median(behind))))
    starts = np.sort(rng.permutation(usable)[:_ORIGINS])
    are_numbers = features.size <= _MOST_COLUMNS and not any(features.categories)
    if model.memory is not None:  # its filter knows whole numbers that are amounts, though their space is one of ids
        are_numbers |= len(model.memory.filter.columns) > 0 and not model.description.labels
    draws = _DRAWS if are_numbers else _DRAWS_OF_PICTURES
    longest = min(HORIZONS[-1], int((last - np.arange(len(data)))[starts].max()) + 1)
    reached, given = np.minimum(starts[:, None] + np.arange(longest), last[starts, None]), given_of(data, data.next_obs)
    later, horizons = reached.repeat(draws, axis=0), np.array([steps for steps in HORIZONS if steps <= longest])
    state = recall(model, data, starts.repeat(draws), rng)
    drawn = paths(
        model, state, batches.take(data.action, later), None if given is None else given[later], rng, horizons - 1
    )[0]
    origin, stretches, drift, runs = features(batches.take(data.obs, starts)), model.experience.stretches, {}, {}
    linear = (
        LaggedLinear.fit(stretches, model.description.given).forecast(data, starts, longest)
        if are_numbers and stretches and len(stretches.reward) >= 10
        else None
    )
    for place, steps in enumerate(horizons.tolist()):
        whole, rows = reached[:, steps - 1] == starts + steps - 1, reached[:, steps - 1]
        obs, real = batches.take(drawn, np.s_[:, place]), batches.take(data.next_obs, rows)
        if (scored := whole | data.terminated[rows]).any():
            ours = energy_score(features(obs).reshape(len(starts), draws, -1), features(real))
            drift[steps] = Versus(
                float(ours[scored].mean()), float(np.linalg.norm(features(real) - origin, axis=1)[scored].mean())
            )
        if linear is not None and whole.sum() >= _LEAST_ORIGINS:
            own = linear.shape[2]
            values = batches.as_matrix(obs).reshape(len(starts), draws, -1)[whole, :, :own]
            truth = batches.as_matrix(real)[whole, :own]
            runs[steps] = _free_run(
                values, linear[whole, steps - 1], truth, batches.as_matrix(data.obs)[:, :own].std(axis=0), rng
            )
    return drift, runs


def _free_run(
    draws: np.ndarray, linear: np.ndarray, truth: np.ndarray, spread: np.ndarray, rng: np.random.Generator
) -> FreeRun:
    unit = np.where(spread > 0, spread, 1) if len(spread) > 1 else 1
    # The mean of a few draws is itself noisy, and that part of its error is not the model's.
    squares = np.square(draws.mean(axis=1) - truth) - draws.var(axis=1, ddof=1) / draws.shape[1]
    errors = (float(np.sqrt(max(0, (each / unit**2).mean()))) for each in (squares, np.square(linear - truth)))
    covered = np.abs(rank_of_truth(draws, truth, rng.random(truth.shape)) - 0.5) <= 0.45
    return FreeRun(next(errors), next(errors), float(covered.mean()), len(truth))
