"""The logged values of a model's given columns, such as the weather, which its envs play back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from worldmodels.codecs.domain import spread
from worldmodels.data import batches
from worldmodels.data.transitions import Transitions
from worldmodels.storage.manifest import stored

_MOST_ROWS = 500_000
_NEIGHBOURS = 8


@stored("replay")
@dataclass(frozen=True, eq=False)
class Replay:
    """A place is a row of `values`. Where a logged stretch ends, play goes on from the most similar place."""

    values: np.ndarray
    successor: np.ndarray

    @classmethod
    def of(cls, data: Transitions) -> Self:
        rows, given = slice(-_MOST_ROWS, None), data.description.given
        now = batches.flat(data.obs)[rows, -given:]
        after = batches.flat(data.next_obs)[rows, -given:]
        chain = data.episode[rows]
        ahead, count = np.searchsorted(chain, chain, "right") - np.arange(len(chain)), len(chain)
        last, successor = np.flatnonzero(ahead == 1), np.arange(1, count + 1)
        successor[last] = count + np.arange(len(last))
        # A place near an end would soon need another jump, and the play would circle there.
        roomy, unit = np.flatnonzero(ahead >= np.quantile(ahead, 0.25)), spread(now)
        nearest = roomy[KDTree(now[roomy] / unit).query(after[last] / unit)[1]]
        return cls(np.r_[now, after[last]].astype(np.float64), np.r_[successor, successor[nearest]])

    def find(self, given: np.ndarray, rng: np.random.Generator, *, vaguely: bool = False) -> np.ndarray:
        """For each row, one of the closest places. `vaguely` takes any of the nearest few, as one must who cannot know
        that the log will repeat itself."""
        tree, unit, order, edges = self._index
        count = min(_NEIGHBOURS if vaguely else 1, tree.n)
        nearest = np.reshape(tree.query(given / unit, count)[1], (len(given), count))
        weights = np.diff(edges)[nearest].cumsum(axis=1)
        ticket = rng.integers(np.minimum(weights[:, -1], np.maximum(weights[:, 0], _NEIGHBOURS)))
        value = nearest[np.arange(len(given)), (weights <= ticket[:, None]).sum(axis=1)]
        return order[rng.integers(edges[value], edges[value + 1])]

    @cached_property
    def _index(self) -> tuple[KDTree, np.ndarray, np.ndarray, np.ndarray]:
        """The distinct values, their unit, and the places of each as a span of one list."""
        distinct, inverse, counts = np.unique(self.values, axis=0, return_inverse=True, return_counts=True)
        unit = spread(self.values)
        return KDTree(distinct / unit), unit, np.argsort(inverse.ravel(), kind="stable"), np.r_[0, counts.cumsum()]
