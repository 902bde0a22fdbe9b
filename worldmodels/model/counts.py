"""Dynamics as a table of how often each outcome followed each (obs, action)."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.model.dynamics import Listing, Outcome
from worldmodels.model.step_cost import TABLE_COST
from worldmodels.storage.manifest import stored

_PLENTY = 100  # visits; a pair seen this often is no novelty, however well the others are known
_MOST_DENSE = 1 << 22


@stored("counts")
@dataclass(frozen=True, eq=False)
class Counts:
    """Distinct observations and actions, and one row for each distinct transition, sorted by (state, action)."""

    states: Batch
    actions: Batch
    pair: np.ndarray  # state * len(actions) + action
    next_state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    count: np.ndarray

    family = "tabular"
    has_likelihood = True
    step_cost = TABLE_COST

    @classmethod
    def of(
        cls, obs: Batch, action: Batch, next_obs: Batch, reward: np.ndarray, terminated: np.ndarray, count: np.ndarray
    ) -> Self:
        (first, state), (next_first, next_state) = batches.distinct(obs), batches.distinct(next_obs)
        seen = batches.concatenate([batches.take(obs, first), batches.take(next_obs, next_first)])
        kept, number = batches.distinct(seen)
        next_state = number[len(first) + next_state]
        first_action, action_number = batches.distinct(action)
        pair = state * len(first_action) + action_number
        distinct, inverse = batches.distinct((pair, next_state, reward, terminated))
        order = np.argsort(pair[distinct], kind="stable")
        columns = batches.take((pair, next_state, reward, terminated), distinct[order])
        counts = np.bincount(inverse, count).astype(np.int64)[order]
        return cls(batches.take(seen, kept), batches.take(action, first_action), *columns, counts)

    def sample(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Outcome:
        place, (low, total) = self._places(obs, action), self._spans
        row = self._edges.searchsorted(low[place] + (rng.random(len(place)) * total[place]).astype(np.int64), "right")
        known = place != len(low) - 1
        outcome = Outcome(
            batches.take(self.states, self.next_state[row]), self.reward[row], self.terminated[row], known
        )
        if np.count_nonzero(known) < len(known):
            batches.put(tuple(outcome[:3]), ~known, (batches.take(obs, ~known), 0.0, False))
        return outcome

    def raw(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Batch:
        return self.sample(obs, action, rng).next_obs

    def log_prob(self, obs: Batch, action: Batch, next_obs: Batch) -> np.ndarray:
        place, slots = self._places(obs, action), batches.size(self.states) + 1
        seen, inverse = np.unique(self._pairs.searchsorted(self.pair) * slots + self.next_state, return_inverse=True)
        wanted = place * slots + self._indexes[0](next_obs)
        at = seen.searchsorted(wanted).clip(max=len(seen) - 1)
        share = np.bincount(inverse, self.count)[at] / self._spans[1][place].clip(1)
        return np.where(seen[at] == wanted, np.log(share), -np.inf)

    def novelty(self, obs: Batch, action: Batch) -> np.ndarray:
        totals = self._spans[1]
        ordered = np.sort(totals)
        unusual = min(ordered[ordered.cumsum().searchsorted(0.01 * ordered.sum())], _PLENTY)
        return unusual / totals[self._places(obs, action)].clip(0.5)

    def resampled(self, rng: np.random.Generator) -> Self:
        """The Bayesian bootstrap."""
        return dataclasses.replace(self, count=np.ceil(1024 * rng.gamma(self.count)).astype(np.int64).clip(1))

    def outcomes(self) -> Self:
        return self

    def listed(self, obs: Batch, action: Batch) -> Iterator[Listing]:
        place = self._places(obs, action)
        firsts = np.r_[self.pair.searchsorted(self._pairs), len(self.pair), len(self.pair)]
        sizes = firsts[place + 1] - firsts[place]
        row = np.arange(len(place)).repeat(sizes)
        entry = np.arange(len(row)) + (firsts[place] - sizes.cumsum() + sizes)[row]
        next_obs, known = batches.take(self.states, self.next_state[entry]), np.ones(len(row), bool)
        probability = self.count[entry] / self._spans[1][place[row]]
        if len(row):
            yield Listing(row, probability, Outcome(next_obs, self.reward[entry], self.terminated[entry], known))

    def _places(self, obs: Batch, action: Batch) -> np.ndarray:
        """Each (obs, action) among the pairs seen; one past the last for a pair never seen."""
        states, actions = self._indexes
        state, number = states(obs), actions(action)
        if self._dense is not None:
            return self._dense[state, number]
        pair = np.where(number < actions.count, state * actions.count + number, -1)
        place = self._pairs.searchsorted(pair)
        return np.where(self._pairs.take(place, mode="clip") == pair, place, len(self._pairs))

    def rows(self) -> Batch:
        state, action = np.divmod(self.pair, batches.size(self.actions))
        obs, next_obs = batches.take(self.states, state), batches.take(self.states, self.next_state)
        return obs, batches.take(self.actions, action), next_obs, self.reward, self.terminated, self.count

    @cached_property
    def _edges(self) -> np.ndarray:
        return self.count.cumsum()

    @cached_property
    def _pairs(self) -> np.ndarray:
        return np.unique(self.pair)

    @cached_property
    def _spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each pair's counts begin, and their sum. A last, empty span stands for every unseen pair."""
        totals = np.add.reduceat(self.count, self.pair.searchsorted(self._pairs))
        return np.append(totals.cumsum() - totals, 0), np.append(totals, 0)

    @cached_property
    def _dense(self) -> np.ndarray | None:
        """The places as a (state, action) array, where that is small."""
        shape = tuple(index.count + 1 for index in self._indexes)
        if shape[0] * shape[1] > _MOST_DENSE:
            return None
        places = np.full(shape, len(self._pairs))
        places[np.divmod(self._pairs, shape[1] - 1)] = np.arange(len(self._pairs))
        return places

    @cached_property
    def _indexes(self) -> tuple[RowIndex, RowIndex]:
        return RowIndex(self.states), RowIndex(self.actions)


class RowIndex:
    """Finds rows among distinct `values`; `count` stands for a row that is not there."""

    def __init__(self, values: Batch) -> None:
        self.count = batches.size(values)
        self.by_key = {key: number for number, key in enumerate(batches.row_keys(values))}
        self.by_value = None
        is_small = isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype == np.int64
        if is_small and 0 <= values.min() <= values.max() < _MOST_DENSE:
            self.by_value = np.full(values.max() + 2, self.count)
            self.by_value[values] = np.arange(self.count)

    def __call__(self, batch: Batch) -> np.ndarray:
        if self.by_value is not None:  # seen as unsigned, a negative value is too large and lands on the last entry
            return self.by_value[np.minimum(batch.view(np.uint64), len(self.by_value) - 1)]
        first, inverse = batches.distinct(batch)
        numbers = [self.by_key.get(key, self.count) for key in batches.row_keys(batches.take(batch, first))]
        return np.array(numbers)[inverse]
