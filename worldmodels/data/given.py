"""Columns that the world supplies and nobody controls, such as the weather. They end the observation."""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.data import batches


def with_given(obs: Any, next_obs: Any, given: Any, episode: Any) -> tuple[np.ndarray, np.ndarray | None, int]:
    """`obs` and `next_obs` with the given columns appended, and their number.

    A next observation takes those of the row that goes on from it. Where none does, they stay as they were, unless
    `given` has one row more for the very last.
    """
    if isinstance(obs, dict | tuple) or np.ndim(obs) not in (1, 2) or np.ndim(given) not in (1, 2):
        raise ValueError("With given, obs and given must both be arrays of shape (rows,) or (rows, columns).")
    obs, given = (batches.flat(np.asarray(array)) for array in (obs, given))
    if len(given) not in (len(obs), len(obs) + (next_obs is not None)):
        raise ValueError(f"given needs a row for each of the {len(obs):,} rows of obs, not {len(given):,}.")
    if next_obs is not None:
        next_obs, rows = batches.flat(np.asarray(next_obs)), np.arange(len(obs))
        if next_obs.shape != obs.shape:
            raise ValueError(f"obs and next_obs must have the same shape, got {obs.shape} and {next_obs.shape}.")
        ids = np.zeros(len(obs)) if episode is None else np.ravel(episode)
        order, source = np.argsort(ids, kind="stable"), np.where(rows == rows[-1], len(given) - 1, rows)
        before, after = order[:-1], order[1:]
        linked = (ids[before] == ids[after]) & batches.rows_equal(next_obs[before], obs[after])
        source[before[linked]] = after[linked]
        next_obs = np.c_[next_obs, given[source]]
    return np.c_[obs, given[: len(obs)]], next_obs, given.shape[1]


def require_flat(space: gym.Space, given: int) -> None:
    if given and not (space.shape and len(space.shape) == 1 and given < space.shape[0]):
        raise ValueError(
            f"The observation space must be one flat array that ends in the {given} given columns, not {space}."
        )


def held_still[Data](data: Data) -> Data:
    """`data` as a model learns it, which must not try to predict the given columns."""
    log: Any = data
    if not (count := log.description.given):
        return data
    still: Data = dataclasses.replace(log, next_obs=np.c_[log.next_obs[:, :-count], log.obs[:, -count:]])
    return still
