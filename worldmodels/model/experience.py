"""What a model keeps of its data, besides the dynamics."""

from dataclasses import dataclass, replace
from typing import Self

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import bounds, leaf_spaces
from worldmodels.data.transitions import Transitions
from worldmodels.model.counts import Counts
from worldmodels.storage.manifest import stored

_MOST_STARTS, _MOST_EXAMPLES, _SAMPLE_BYTES = 4096, 1024, 8 << 20
_STRETCH, _STRETCHED_ROWS = 100, 2000
_FEW_COLUMNS = 16


@stored("stretches")
@dataclass(frozen=True, eq=False)
class Stretches:
    """Runs of consecutive steps from all over a data set, on which a model can be checked."""

    obs: Batch
    action: Batch
    reward: np.ndarray
    next_obs: Batch
    terminated: np.ndarray
    episode: np.ndarray  # rows that share a number follow each other
    is_start: np.ndarray

    @classmethod
    def of(cls, data: Transitions, most: int) -> Self:
        most = min(most, max(4 * _STRETCH, _SAMPLE_BYTES // 2 // batches.row_bytes(data.obs)))
        firsts = np.linspace(0, len(data) - _STRETCH, most // _STRETCH).astype(np.int64)
        rows = np.arange(len(data)) if len(data) <= most else np.unique(firsts[:, None] + np.arange(_STRETCH))
        breaks = np.r_[False, (np.diff(rows) != 1) | (np.diff(data.episode[rows]) != 0)]
        steps = batches.take((data.obs, data.action, data.reward, data.next_obs, data.terminated), rows)
        return cls(*steps, breaks.cumsum(), data.is_start[rows])


@stored("experience")
@dataclass(frozen=True, kw_only=True, eq=False)
class Experience:
    starts: Batch
    start_counts: np.ndarray  # how many episodes each stands for
    examples: tuple[Batch, Batch, Batch]  # a fair sample of (obs, action, next_obs)
    extremes: tuple[Batch, Batch, Batch]  # steps that a sample would miss, to find how low a new reward function goes
    lowest_reward: float
    highest_reward: float
    transitions: int
    rewarded: int  # the steps whose reward was not the commonest one
    terminations: int
    action_counts: np.ndarray  # for Discrete actions; else empty
    action_coverage: float  # the share of Discrete actions tried; else of each action's range
    action_range: np.ndarray  # (2, values): the least and the greatest action in the data
    stretches: Stretches | None  # files of format 1 lack these, `longest` and `good_return`
    episodes: int
    longest: int | None  # the steps of the longest episode
    good_return: float | None  # that which 95% of the episodes did not exceed

    @classmethod
    def of(cls, data: Transitions, rng: np.random.Generator, previous: Experience | None) -> Self:
        rows = np.flatnonzero(data.is_start if data.is_start.any() else np.diff(data.episode, prepend=-1))
        starts, start_counts = _tally_starts(batches.take(data.obs, rows), np.ones(len(rows)), rng)
        if previous and not data.is_start.any():
            starts, start_counts = previous.starts, previous.start_counts
        counts, space, steps = np.empty(0, np.int64), data.action_space, (data.obs, data.action, data.next_obs)
        if isinstance(space, gym.spaces.Discrete):
            counts = np.bincount(data.action - space.start, minlength=space.n)
        # The pessimistic rule must not soften because the latest data happened to hold no bad step.
        rewards = np.r_[data.reward, [previous.lowest_reward, previous.highest_reward] if previous else []]
        extremes, action_range = _extremes(steps, rng), value_range(data.action)
        return cls(
            starts=starts,
            start_counts=start_counts,
            examples=_some(steps, _room(data.obs, _MOST_EXAMPLES), rng),
            extremes=_extremes(batches.concatenate([previous.extremes, extremes]), rng) if previous else extremes,
            lowest_reward=float(rewards.min()),
            highest_reward=float(rewards.max()),
            transitions=len(data),
            rewarded=len(data) - int(np.unique(data.reward, return_counts=True)[1].max()),
            terminations=int(data.terminated.sum()),
            action_counts=counts,
            action_coverage=_coverage(space, counts, action_range),
            action_range=action_range,
            stretches=Stretches.of(data, _STRETCHED_ROWS),
            episodes=len(rows),
            longest=int(np.bincount(data.episode).max()),
            good_return=float(np.quantile(np.bincount(data.episode, data.reward), 0.95)),
        )

    def added_to(self, old: Experience, table: Counts, space: gym.Space, rng: np.random.Generator) -> Self:
        """The experience of a `table` that holds the old data as well as this. `space` is that of its actions."""
        starts, start_counts = self.starts, self.start_counts
        if starts is not old.starts:
            both = batches.concatenate([(old.starts, old.start_counts), (starts, start_counts)])
            starts, start_counts = _tally_starts(both[0], both[1], rng)
        total, room = old.transitions + self.transitions, _room(starts, _MOST_EXAMPLES)
        examples = [_some(part.examples, round(room * part.transitions / total), rng) for part in (old, self)]
        counts, action_range = old.action_counts + self.action_counts, value_range(table.actions)
        return replace(
            self,
            starts=starts,
            start_counts=start_counts,
            examples=batches.concatenate(examples),
            transitions=total,
            rewarded=total - int(np.bincount(np.unique(table.reward, return_inverse=True)[1], table.count).max()),
            terminations=old.terminations + self.terminations,
            action_counts=counts,
            action_coverage=_coverage(space, counts, action_range),
            action_range=action_range,
            stretches=old.stretches if old.stretches and old.transitions > self.transitions else self.stretches,
            episodes=old.episodes + self.episodes,
            longest=max(old.longest or 0, self.longest or 0),
        )


def value_range(batch: Batch) -> np.ndarray:
    """The least and the greatest of each number in a batch, as (2, values)."""
    values = batches.as_matrix(batch)
    return np.stack([values.min(axis=0), values.max(axis=0)])


def _room(obs: Batch, most: int) -> int:
    """`most`, or fewer where observations are large."""
    return min(most, max(64, _SAMPLE_BYTES * most // _MOST_STARTS // batches.row_bytes(obs)))


def _some(batch: Batch, most: int, rng: np.random.Generator) -> Batch:
    count = batches.size(batch)
    return batches.take(batch, np.arange(count) if count <= most else np.sort(rng.choice(count, most, replace=False)))


def _tally_starts(obs: Batch, counts: np.ndarray, rng: np.random.Generator) -> tuple[Batch, np.ndarray]:
    """The distinct starts and their counts. Of too many, common ones stay, and a sample stands for the rare ones.

    This is priority sampling, with the sample's weights scaled to their known sum.
    """
    first, inverse = batches.distinct(obs)
    counts, room = np.bincount(inverse, counts), _room(obs, _MOST_STARTS)
    if len(counts) > room:
        priority = counts / (1 - rng.random(len(counts)))
        order = np.argsort(-priority)
        kept, rare = np.sort(order[:room]), counts <= priority[order[room]]
        first, counts = first[kept], np.where(rare[kept], counts[rare].sum() / max(1, rare[kept].sum()), counts[kept])
    return batches.take(obs, first), counts


def _extremes(steps: Batch, rng: np.random.Generator) -> Batch:
    """The steps that hold the least and the greatest of each number, and one for each value of a whole number."""
    rows, room = [], _room(steps[0], _MOST_EXAMPLES)
    for leaf in map(batches.flat, batches.leaves(steps)):
        for column in leaf.T[:: leaf.shape[1] // room + 1]:
            rows += [column.argmin(), column.argmax()]
            if leaf.dtype.kind != "f" and leaf.shape[1] <= _FEW_COLUMNS:
                rows += _some(np.unique(column, return_index=True)[1], room // 2, rng).tolist()
    return batches.take(steps, _some(np.unique(rows), room, rng))


def _coverage(space: gym.Space, counts: np.ndarray, action_range: np.ndarray) -> float:
    if len(counts):
        return float(np.mean(counts > 0))
    spaces = leaf_spaces(space, "action").values()
    allowed = np.concatenate([(high.astype(float) - low).ravel() for low, high in map(bounds, spaces)])
    tried, measurable = np.ptp(action_range, axis=0), np.isfinite(allowed) & (allowed > 0)
    return float(np.mean(tried[measurable] / allowed[measurable])) if measurable.any() else 1.0
