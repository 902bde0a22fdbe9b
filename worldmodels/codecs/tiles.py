"""Pictures made of few distinct tiles, as a grid of tokens and back without loss."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Self

import numpy as np

from worldmodels.data import batches
from worldmodels.storage.manifest import stored

MAX_TILES = 64
_SAMPLE = 200  # pictures on which tile sizes are compared


def is_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] < min(shape[1:]) and shape[2] > 4 and (shape[0] <= 4 or shape[1] == shape[2])


def as_pictures(array: np.ndarray) -> np.ndarray:
    """A view of a batch of vectors, planes or pictures as (n, height, width, channels).

    Stacked pictures stand one above the other.
    """
    if array.ndim == 5:
        return array.reshape(len(array), array.shape[1] * array.shape[2], *array.shape[3:])
    if array.ndim == 2:
        return array[:, None, :, None]
    if array.ndim == 3:
        return array[..., None]
    return np.moveaxis(array, 1, -1) if is_channels_first(array.shape[1:]) else array


@stored("tiles")
@dataclass(frozen=True)
class TileTokenizer:
    shape: tuple[int, ...]  # of one observation
    tiles: np.ndarray  # (tokens, tile height, tile width, channels)

    @classmethod
    def fit(cls, arrays: list[np.ndarray], previous: TileTokenizer | None) -> Self | None:
        """The tiling of these batches, or None where they have too many distinct tiles."""
        sample = np.concatenate([array[:: max(1, 2 * len(array) // _SAMPLE)] for array in arrays])
        size = previous.tiles.shape[1:3] if previous else _best_size(as_pictures(sample))
        if size is None:
            return None
        known = previous.tiles if previous else _cut(as_pictures(sample), size)[:1]
        for array in arrays:
            for part in batches.chunks(array):
                pictures = array[part][batches.distinct(array[part])[0]]
                new = _cut(as_pictures(pictures), size)[~cls(array.shape[1:], known).parse(pictures)[1].ravel()]
                known = np.concatenate([known, new[batches.distinct(new)[0]]])
                if len(known) > MAX_TILES:
                    return None
        return cls(sample.shape[1:], known)

    @cached_property
    def grid(self) -> tuple[int, int]:
        height, width = as_pictures(np.empty((0, *self.shape))).shape[1:3]
        return height // self.tiles.shape[1], width // self.tiles.shape[2]

    def parse(self, array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(n, cells) twice: each cell's nearest token, and whether it is exactly that tile."""
        cut = batches.flat(_cut(as_pictures(array), self.tiles.shape[1:3]))
        tiles = batches.flat(self.tiles)
        tokens = _nearest(cut[:, self._probes], tiles[:, self._probes])
        exact = np.ones(len(cut), bool)
        exact[np.flatnonzero(cut != tiles.take(tokens, axis=0)) // cut.shape[1]] = False
        if not exact.all():
            tokens[~exact] = _nearest(cut[~exact], tiles)
        return tokens.reshape(len(array), -1).astype(np.uint8), exact.reshape(len(array), -1)

    def write(self, cells: np.ndarray) -> np.ndarray:
        height, width, channels = self.tiles.shape[1:]
        strips = cells.reshape(-1, self.grid[0], 1, self.grid[1]).astype(np.intp) * height + np.arange(height)[:, None]
        pictures: np.ndarray = self.tiles.reshape(-1, width, channels).take(strips, axis=0)
        if is_channels_first(self.shape):
            pictures = np.moveaxis(pictures.reshape(len(cells), *self.shape[1:], channels), -1, 1).copy()
        return pictures.reshape(len(cells), *self.shape)

    @cached_property
    def _probes(self) -> list[int]:
        """A few places within a tile whose values are enough to tell all tiles apart."""
        tiles, probes = batches.flat(self.tiles), [0]
        for first, second in combinations(tiles, 2):
            if (first[probes] == second[probes]).all():
                probes.append(int((first != second).argmax()))
        return probes


def _nearest(values: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    origin = tiles[0].astype(np.float64)  # subtracted so that tiles far from zero still differ after rounding
    closeness = (tiles - origin) @ (values - origin).T - 0.5 * np.square(tiles - origin).sum(axis=1, keepdims=True)
    nearest: np.ndarray = closeness.argmax(axis=0)
    return nearest


def _cut(pictures: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Every tile of every picture, in reading order: (n * cells, *size, channels)."""
    count, height, width, channels = pictures.shape
    # Each row of a tile is moved as one item, which is several times quicker than number by number.
    strips = np.ascontiguousarray(pictures).reshape(-1).view(f"V{size[1] * channels * pictures.itemsize}")
    blocks = strips.reshape(count * height // size[0], size[0], width // size[1]).swapaxes(1, 2)
    return blocks.ravel().view(pictures.dtype).reshape(-1, *size, channels)


def _best_size(pictures: np.ndarray) -> tuple[int, int] | None:
    """The tile size with the least tokens² × cells: too large a tile multiplies tokens, too small a one cells."""
    pictures = pictures[batches.distinct(pictures)[0]]
    height, width = pictures.shape[1:3]
    sizes = [(h, w) for h in _divisors(height) for w in _divisors(width) if (h, w) != (height, width)]
    best, least = None, np.inf
    for size in sorted(sizes, key=np.prod, reverse=True):
        cells = height * width // (size[0] * size[1])
        if 4 * cells > least:
            break
        # A few pictures are enough to rule most sizes out.
        for subset in (pictures[:4], pictures):
            tokens = len(batches.distinct(_cut(subset, size))[0])
            if tokens > MAX_TILES or tokens**2 * cells > least:
                break
        else:
            # Where nearly every tile is new, or the cells are a few large patches, tokens would only index pictures.
            if tokens <= max(4, len(pictures) * cells / 8):
                best, least = size, tokens**2 * cells
    return best


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
