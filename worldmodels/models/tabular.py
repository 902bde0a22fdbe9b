"""The tabular family: it counts what followed each (obs, action)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.container import record
from worldmodels.data.transitions import Transitions
from worldmodels.models.outcome import Outcome

_FEW_VALUES, _LEAST_REPEATS = 16, 4


def is_countable(data: Transitions) -> bool:
    """Whether the floats among the observations and actions take few values, or keep coming back to the same ones."""
    for leaf in batches.leaves((data.obs, data.action, data.next_obs)):
        if leaf.dtype.kind == "f":
            sample = batches.flat(leaf[:: len(leaf) // 20_000 + 1])[:, :: leaf[0].size // 64 + 1]
            values = (np.diff(np.sort(sample, axis=0), axis=0) != 0).sum(axis=0) + 1
            fractional = (sample != np.rint(sample)).any(axis=0)
            if (fractional & (values > max(_FEW_VALUES, len(sample) / _LEAST_REPEATS))).any():
                return False
    return True


@record
@dataclass(frozen=True, eq=False)
class Tabular:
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

    @classmethod
    def fit(cls, data: Transitions, previous: "Tabular | None" = None) -> Self:
        if not is_countable(data):
            raise ValueError(
                "'tabular' counts repeated states, but these observations or actions are continuous. Fit 'density', "
                "or bin them with gymnasium.wrappers.DiscretizeObservation and DiscretizeAction."
            )
        rows = (data.obs, data.action, data.next_obs, data.reward, data.terminated, np.ones(len(data), np.int64))
        if previous:
            rows = batches.concatenate([previous._rows(), rows])
        obs, action, next_obs, reward, terminated, count = rows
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
        start, stop = self._spans(obs, action)
        known = stop > start
        low, high = self._edges[start], self._edges[stop]
        ticket = low + (rng.random(len(low)) * (high - low)).astype(np.int64)
        row = np.minimum(self._edges.searchsorted(ticket, side="right") - 1, len(self.pair) - 1)
        next_obs = batches.take(self.states, self.next_state[row])
        if not known.all():
            batches.put(next_obs, ~known, batches.take(obs, ~known))
        return Outcome(next_obs, np.where(known, self.reward[row], 0.0), self.terminated[row] & known, known)

    def raw(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Batch:
        return self.sample(obs, action, rng).next_obs

    def log_prob(self, obs: Batch, action: Batch, next_obs: Batch) -> np.ndarray:
        start, stop = self._spans(obs, action)
        states = batches.size(self.states)
        seen, inverse = np.unique(self.pair * states + self.next_state, return_inverse=True)
        target = _numbers(next_obs, self._lookups[0])
        wanted = self.pair[np.minimum(start, len(self.pair) - 1)] * states + target
        place = seen.searchsorted(wanted).clip(max=len(seen) - 1)
        found = (stop > start) & (target >= 0) & (seen[place] == wanted)
        share = np.bincount(inverse, self.count)[place] / (self._edges[stop] - self._edges[start]).clip(1)
        return np.where(found, np.log(share), -np.inf)

    def _spans(self, obs: Batch, action: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The range of rows for each (obs, action); empty for a pair never seen."""
        state, number = _numbers(obs, self._lookups[0]), _numbers(action, self._lookups[1])
        pair = np.where((state < 0) | (number < 0), -1, state * len(self._lookups[1]) + number)
        return self.pair.searchsorted(pair), self.pair.searchsorted(pair, side="right")

    def _rows(self) -> Batch:
        state, action = np.divmod(self.pair, batches.size(self.actions))
        obs, next_obs = batches.take(self.states, state), batches.take(self.states, self.next_state)
        return obs, batches.take(self.actions, action), next_obs, self.reward, self.terminated, self.count

    @cached_property
    def _edges(self) -> np.ndarray:
        edges: np.ndarray = np.r_[0, self.count.cumsum()]
        return edges

    @cached_property
    def _lookups(self) -> list[dict[bytes, int]]:
        return [{key: n for n, key in enumerate(batches.row_keys(values))} for values in (self.states, self.actions)]


def _numbers(batch: Batch, lookup: dict[bytes, int]) -> np.ndarray:
    first, inverse = batches.distinct(batch)
    numbers: np.ndarray = np.array([lookup.get(key, -1) for key in batches.row_keys(batches.take(batch, first))])
    return numbers[inverse]  # type: ignore[no-any-return]
