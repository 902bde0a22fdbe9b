"""Observations as points between which distance means the same whatever the units."""

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import leaf_spaces
from worldmodels.data.transitions import Transitions
from worldmodels.model.world_model import WorldModel

_MOST_NAMED = 12
_MOST_CATEGORIES = 1000


class Features:
    """Categories are one-hot, columns are divided by their spread in the data, and pictures by their range."""

    def __init__(self, data: Transitions) -> None:
        self.categories: list[list[np.ndarray] | None] = []
        self.scales: list[np.ndarray] = []
        self.given = data.description.given  # columns that a model is told, and gets no credit for
        arrays = batches.leaves(batches.concatenate([data.obs, data.next_obs]))
        for space, array in zip(leaf_spaces(data.observation_space).values(), arrays, strict=True):
            flat = self._own(array)
            nominal = isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
            values = [np.unique(column) for column in flat.T] if nominal else None
            self.categories.append(values if values and sum(map(len, values)) <= _MOST_CATEGORIES else None)
            scale = np.array(float(flat.max()) - float(flat.min())) if array.ndim > 2 else flat.std(axis=0, dtype=float)
            self.scales.append(np.where(scale > 0, scale, 1.0))
        self.size: int = self(batches.take(data.obs, slice(1))).shape[1]

    def __call__(self, obs: Batch) -> np.ndarray:
        parts = []
        for array, categories, scale in zip(batches.leaves(obs), self.categories, self.scales, strict=True):
            flat = self._own(array)
            if categories is None:
                parts.append(flat / scale)
            else:  # any two categories are 1 apart
                parts += [(c[:, None] == values) / np.sqrt(2) for c, values in zip(flat.T, categories, strict=True)]
        return np.concatenate(parts, axis=1)

    def _own(self, array: np.ndarray) -> np.ndarray:
        return batches.flat(array)[:, : -self.given or None]


def column_names(source: Transitions | WorldModel) -> list[str]:
    """A name for each number in an observation, or none where they are too many to list."""
    if source.description.obs_names:
        return list(source.description.obs_names[:_MOST_NAMED])
    spaces = leaf_spaces(source.observation_space)
    if sum(int(np.prod(space.shape)) for space in spaces.values()) > _MOST_NAMED:
        return []
    return [path + "".join(f"[{i}]" for i in index) for path, s in spaces.items() for index in np.ndindex(s.shape)]
