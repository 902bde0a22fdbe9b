"""What a model keeps of its data, besides the dynamics."""

from dataclasses import dataclass
from typing import Self

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import bounds, leaf_spaces
from worldmodels.data.transitions import Transitions
from worldmodels.storage.manifest import stored

_MOST_STARTS, _MOST_EXAMPLES, _SAMPLE_BYTES = 4096, 1024, 8 << 20
_STRETCH, _STRETCHED_ROWS = 100, 2000


@stored("stretches")
@dataclass(frozen=True, eq=False)
class Stretches:
    """Runs of consecutive steps from all over a data set, on which a model can be checked."""

    obs: Batch
    action: Batch
    reward: np.ndarray
    next_obs: Batch
    terminated: np.ndarray
    follows: np.ndarray  # whether a row is the step after the row before it

    @classmethod
    def of(cls, data: Transitions, most: int) -> Self:
        most = min(most, max(4 * _STRETCH, _SAMPLE_BYTES // 2 // batches.row_bytes(data.obs)))
        firsts = np.linspace(0, len(data) - _STRETCH, most // _STRETCH).astype(np.int64)
        rows = np.arange(len(data)) if len(data) <= most else np.unique(firsts[:, None] + np.arange(_STRETCH))
        follows = np.r_[False, (np.diff(rows) == 1) & (np.diff(data.episode[rows]) == 0)]
        return cls(*batches.take((data.obs, data.action, data.reward, data.next_obs, data.terminated), rows), follows)


@stored("experience")
@dataclass(frozen=True, kw_only=True, eq=False)
class Experience:
    starts: Batch
    start_counts: np.ndarray
    examples: tuple[Batch, Batch, Batch]  # some (obs, action, next_obs), to find how low a new reward function goes
    lowest_reward: float
    highest_reward: float
    transitions: int
    rewarded: int  # the steps whose reward was not the commonest one
    terminations: int
    action_counts: np.ndarray  # for Discrete actions; else empty
    action_coverage: float  # the share of Discrete actions tried; else of each action's range
    action_range: np.ndarray  # (2, values): the least and the greatest action in the data
    stretches: Stretches | None  # files of format 1 lack these and `longest`
    episodes: int
    longest: int | None  # the steps of the longest episode

    @classmethod
    def of(cls, data: Transitions, rng: np.random.Generator, previous: "Experience | None") -> Self:
        def some(count: int, most: int) -> np.ndarray:
            most = min(most, max(64, _SAMPLE_BYTES * most // _MOST_STARTS // batches.row_bytes(data.obs)))
            return np.arange(count) if count <= most else np.sort(rng.choice(count, most, replace=False))

        rows = np.flatnonzero(data.is_start if data.is_start.any() else np.diff(data.episode, prepend=-1))
        first, inverse = batches.distinct(batches.take(data.obs, rows))
        kept, space = some(len(first), _MOST_STARTS), data.action_space
        counts = np.empty(0, np.int64)
        if isinstance(space, gym.spaces.Discrete):
            counts = np.bincount(data.action - space.start, minlength=space.n)
        # The pessimistic rule must not soften because the latest data happened to hold no bad step.
        rewards = np.r_[data.reward, [previous.lowest_reward, previous.highest_reward] if previous else []]
        return cls(
            starts=batches.take(data.obs, rows[first[kept]]),
            start_counts=np.bincount(inverse)[kept],
            examples=batches.take((data.obs, data.action, data.next_obs), some(len(data), _MOST_EXAMPLES)),
            lowest_reward=float(rewards.min()),
            highest_reward=float(rewards.max()),
            transitions=len(data),
            rewarded=len(data) - int(np.unique(data.reward, return_counts=True)[1].max()),
            terminations=int(data.terminated.sum()),
            action_counts=counts,
            action_coverage=float(np.mean(counts > 0)) if len(counts) else _range_covered(data),
            action_range=value_range(data.action),
            stretches=Stretches.of(data, _STRETCHED_ROWS),
            episodes=len(rows),
            longest=int(np.bincount(data.episode).max()),
        )


def value_range(batch: Batch) -> np.ndarray:
    """The least and the greatest of each number in a batch, as (2, values)."""
    values = batches.as_matrix(batch)
    return np.stack([values.min(axis=0), values.max(axis=0)])


def _range_covered(data: Transitions) -> float:
    spaces = leaf_spaces(data.action_space, "action").values()
    allowed = np.concatenate([(high.astype(float) - low).ravel() for low, high in map(bounds, spaces)])
    tried, measurable = np.ptp(batches.as_matrix(data.action), axis=0), np.isfinite(allowed) & (allowed > 0)
    return float(np.mean(tried[measurable] / allowed[measurable])) if measurable.any() else 1.0
