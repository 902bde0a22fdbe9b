"""A planner's memory of the episode so far, which travels as the `state` of SB3's `predict`."""

from typing import Any

import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.model.memory import Filter


class Tracker:
    """Runs every member of a model's filter on real observations.

    Many callers drop the state that `predict` returns. So the last one is kept, and stands in while the observations
    are ones that it could have led to.
    """

    def __init__(self, filter_: Filter) -> None:
        self.filter = filter_
        self._last: Any = None

    def present(self, obs: Batch, state: Any, episode_start: Any) -> np.ndarray:
        """The filter's state for each row of `obs` and each member: (rows, members, values)."""
        filter_, members, count = self.filter, self.filter.model.members, batches.size(obs)
        now = batches.as_matrix(obs).repeat(members, axis=0)
        fresh = filter_.begin(now, np.ones(len(now), bool), np.tile(np.arange(members), count)).reshape(
            count, members, -1
        )
        before = self._last if state is None else state
        if before is None or (state is None and len(before[0]) != len(now)):
            return fresh
        if len(before[0]) != len(now):
            raise ValueError(
                f"state is not that of these {count} observations. Pass what the last call returned, or None."
            )
        memory = filter_.advance(before[0], before[1], before[2], filter_.given_of(now))
        if episode_start is None:
            episode_start = filter_.is_surprised(memory, now).reshape(count, members).all(axis=1)
        return np.where(np.reshape(episode_start, (-1, 1, 1)), fresh, memory.reshape(fresh.shape))

    def after(self, memory: np.ndarray, obs: Batch, action: Batch) -> tuple[np.ndarray, ...]:
        """The state to hand out. The filter steps only when the next given values have been seen."""
        step = (batches.as_matrix(part).repeat(memory.shape[1], axis=0) for part in (obs, action))
        self._last = memory.reshape(-1, memory.shape[2]), *step
        return self._last
