"""A step as a few named numbers, in which real and imagined ones can be compared."""

import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import leaf_spaces
from worldmodels.model.world_model import WorldModel

_MOST_COLUMNS = 48  # a larger array is summed up as a picture
_VISIBLE = 0.2  # of a picture's range; sensor noise is less


class Signals:
    """The change of each column. A picture gives the growth of what stands out from its background, and its motion."""

    def __init__(self, model: WorldModel, sample: Batch) -> None:
        self.names: list[str] = []
        self._pictures: list[tuple[np.ndarray, float] | None] = []
        named = iter(model.description.obs_names)
        for (path, space), array in zip(
            leaf_spaces(model.observation_space).items(), batches.leaves(sample), strict=True
        ):
            if array[0].size > _MOST_COLUMNS and array.ndim > 2:
                some = batches.flat(array[:: len(array) // 100 + 1]).astype(np.float32)
                self._pictures.append((np.median(some, axis=0), _VISIBLE * float(np.ptp(some))))
                self.names += [f"the amount of things in {path}", f"the motion in {path}"]
            else:
                self._pictures.append(None)
                names = [next(named, path + "".join(f"[{i}]" for i in index)) for index in np.ndindex(space.shape)]
                self.names += names[:_MOST_COLUMNS]

    def levels(self, obs: Batch) -> np.ndarray:
        """What a step starts from, as (n, values)."""
        parts = zip(map(batches.flat, batches.leaves(obs)), self._pictures, strict=True)
        return np.hstack(
            [_area(flat, *picture) if picture else flat[:, :_MOST_COLUMNS] for flat, picture in parts], dtype=float
        )

    def changes(self, obs: Batch, next_obs: Batch) -> np.ndarray:
        """(n, names)."""
        parts = []
        for *arrays, picture in zip(batches.leaves(obs), batches.leaves(next_obs), self._pictures, strict=True):
            now, after = map(batches.flat, arrays)
            if picture:
                parts += [_area(after, *picture) - _area(now, *picture), _area(after, now, picture[1])]
            else:
                parts.append(after[:, :_MOST_COLUMNS].astype(float) - now[:, :_MOST_COLUMNS])
        return np.hstack(parts)


def _area(pictures: np.ndarray, reference: np.ndarray, level: float) -> np.ndarray:
    """(n, 1): the root of how many pixels differ, so that one thing among few counts as much as several among many."""
    area: np.ndarray = np.sqrt((np.abs(pictures.astype(np.float32) - reference) > level).sum(axis=1, keepdims=True))
    return area
