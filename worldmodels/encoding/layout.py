"""Any observation as a grid of cells plus columns, and back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import assemble, bounds, leaf_spaces
from worldmodels.data.transitions import Transitions
from worldmodels.encoding.camera import Camera, CameraConfig, looks_like_camera
from worldmodels.encoding.columns import Domain
from worldmodels.encoding.moves import Moves
from worldmodels.encoding.tiles import Tiles
from worldmodels.storage.container import record

_MOST_TOKENS_IN_A_VECTOR = 3
_LEAST_CELLS, _MOST_CELLS = 3, 2048
_MOST_REWRITES = 256
_BYTES_A_PASS = 1 << 18  # of pictures, whose temporaries are several times as large


class State(NamedTuple):
    cells: np.ndarray  # (n, cells) tokens; no cells where there is no grid
    columns: np.ndarray  # (n, columns) float64, to be predicted
    history: np.ndarray  # (n, values) float64, read but not predicted: the older frames of a stack
    familiar: np.ndarray  # (n,) whether every tile was seen in the data

    def take(self, rows: Any) -> "State":
        return State(*(part[rows] for part in self))


def column_domain(space: Any) -> Domain:
    """The columns of `batches.as_matrix` for one array space."""
    low, high = (bound.astype(np.float64).ravel() for bound in bounds(space))
    if space.dtype.kind == "f":  # an unbounded column must still fit its dtype
        low, high = np.maximum(low, np.finfo(space.dtype).min), np.minimum(high, np.finfo(space.dtype).max)
    elif space.dtype.itemsize == 8:  # the largest int64 rounds up as a float, and would wrap on the way back
        high = np.minimum(high, np.nextafter(float(np.iinfo(space.dtype).max), 0))
    nominal = not isinstance(space, gym.spaces.Box) or space.dtype.kind == "b"
    return Domain(low, high, np.full(len(low), nominal), np.zeros(len(low), bool))


def join_domains(domains: list[Domain]) -> Domain:
    empty = Domain(np.empty(0), np.empty(0), np.empty(0, bool), np.empty(0, bool))
    return Domain(*map(np.concatenate, zip(empty, *domains, strict=True)))


@record
@dataclass(frozen=True)
class Layout:
    """How each array of an observation is read: as the grid, as camera frames, or (None) as plain columns."""

    space: gym.Space
    parts: list[Tiles | Camera | None]

    @classmethod
    def fit(cls, data: Transitions, previous: "Layout | None", camera: CameraConfig) -> Self:
        spaces = list(leaf_spaces(data.observation_space).values())
        arrays = [list(pair) for pair in zip(batches.leaves(data.obs), batches.leaves(data.next_obs), strict=True)]
        parts: list[Tiles | Camera | None] = [None] * len(spaces)
        for index in sorted(range(len(spaces)), key=lambda i: -arrays[i][0][0].size):  # the largest may be the grid
            old = previous.parts[index] if previous else None
            if isinstance(old, Camera) and old.stopped_at:
                parts[index] = Camera.fit(arrays[index][0], arrays[index][1], spaces[index], camera, old)
                continue
            if previous and not isinstance(old, Tiles):
                parts[index] = old
                continue
            if not any(isinstance(part, Tiles) for part in parts):
                tiles = _fit_tiles(spaces[index], arrays[index], old if isinstance(old, Tiles) else None)
                parts[index] = tiles if tiles and _fit_anywhere(tiles, spaces[index]) else None
            if parts[index] is None and looks_like_camera(spaces[index]):
                parts[index] = Camera.fit(arrays[index][0], arrays[index][1], spaces[index], camera, None)
        return cls(data.observation_space, parts)

    @cached_property
    def tiles(self) -> Tiles | None:
        return next((part for part in self.parts if isinstance(part, Tiles)), None)

    @property
    def lossless(self) -> bool:
        return not any(isinstance(part, Camera) for part in self.parts)

    @property
    def was_interrupted(self) -> bool:
        return any(isinstance(part, Camera) and part.stopped_at for part in self.parts)

    @cached_property
    def domains(self) -> list[Domain]:
        """The columns that each array contributes."""
        return [
            column_domain(space) if part is None else join_domains([part.domain] if isinstance(part, Camera) else [])
            for part, space in zip(self.parts, self._spaces, strict=True)
        ]

    def read(self, obs: Batch) -> State:
        pieces = [self._read(batches.take(obs, part)) for part in batches.chunks(obs, _BYTES_A_PASS)]
        return pieces[0] if len(pieces) == 1 else State(*map(np.concatenate, zip(*pieces, strict=True)))

    def jittered(self, state: State, rng: np.random.Generator) -> State:
        """`state` with noise on its camera latents."""
        count = len(state.columns)
        noise = [
            part.noise(count, rng)
            if isinstance(part, Camera)
            else (np.zeros((count, len(d.low))), np.empty((count, 0)))
            for part, d in zip(self.parts, self.domains, strict=True)
        ]
        columns, history = map(np.hstack, zip(*noise, strict=True))
        return state._replace(columns=state.columns + columns, history=state.history + history)

    def write(self, columns: np.ndarray, cells: Any = None, obs: Batch = None, rows: Any = None) -> Batch:
        """Observations from their columns. A grid also needs its `cells`, and a camera the `obs[rows]` before."""
        if self._is_plain_vector:  # the usual case, at every step of an env
            return columns.astype(self.space.dtype)
        arrays, start = [], 0
        for index, (part, space, domain) in enumerate(zip(self.parts, self._spaces, self.domains, strict=True)):
            own, start = columns[:, start : start + len(domain.low)], start + len(domain.low)
            if part is None:
                arrays.append(own.astype(space.dtype).reshape(len(own), *space.shape))
            else:
                arrays.append(
                    part.write(cells) if isinstance(part, Tiles) else part.write(own, batches.leaves(obs)[index], rows)
                )
        return assemble(self.space, iter(arrays))

    def _read(self, obs: Batch) -> State:
        count = batches.size(obs)
        cells, familiar = np.empty((count, 0), np.uint8), np.ones(count, bool)
        columns, history = [np.empty((count, 0))], [np.empty((count, 0))]
        for part, array in zip(self.parts, batches.leaves(obs), strict=True):
            if part is None:
                columns.append(batches.flat(array))
            elif isinstance(part, Tiles):
                cells, exact = part.read(array)
                familiar = exact.min(axis=1)
            else:
                newest, older = part.read(array)
                columns.append(newest)
                history.append(older)
        return State(cells, np.concatenate(columns, axis=1), np.concatenate(history, axis=1), familiar)

    @cached_property
    def _is_plain_vector(self) -> bool:
        return self.parts == [None] and isinstance(self.space, gym.spaces.Box) and len(self.space.shape) == 1

    @cached_property
    def _spaces(self) -> list[Any]:
        return list(leaf_spaces(self.space).values())


def _fit_anywhere(tiles: Tiles, space: Any) -> bool:
    """A move can put any tile in any cell, which bounds that differ from cell to cell may forbid."""
    filled = tiles.write(np.arange(len(tiles.tiles))[:, None].repeat(tiles.grid[0] * tiles.grid[1], axis=1))
    low, high = bounds(space)
    return bool(((filled >= low) & (filled <= high)).all())


def _fit_tiles(space: Any, arrays: list[np.ndarray], previous: Tiles | None) -> Tiles | None:
    if not 1 <= len(space.shape) <= 4 or arrays[0][0].size < _LEAST_CELLS:
        return None
    if len(space.shape) > 1 or previous:
        tiles = Tiles.fit(arrays, previous)
        if tiles is None or (tiles.grid[0] * tiles.grid[1] > _MOST_CELLS and looks_like_camera(space)):
            return None
        # Sensor noise or counts in a narrow range also make few tiles, but then any tile turns into any other.
        cells, after = (tiles.read(array[:: len(array) // 500 + 1])[0].astype(np.int64) for array in arrays)
        rewrites = np.unique((cells * len(tiles.tiles) + after)[cells != after])
        return tiles if len(rewrites) <= _MOST_REWRITES else None
    # A flat vector is a row of cells only if it behaves like one, as a one-hot position does.
    values = np.unique(arrays[0][:1000])
    if isinstance(space, gym.spaces.MultiDiscrete) or len(values) > _MOST_TOKENS_IN_A_VECTOR:
        return None
    tiles = Tiles.fit(arrays, Tiles(space.shape, values.reshape(-1, 1, 1, 1)))
    if tiles is None or len(tiles.tiles) > _MOST_TOKENS_IN_A_VECTOR:
        return None
    cells, after = (tiles.read(array[:20_000])[0] for array in arrays)
    moves = Moves.fit(cells, after, tiles.grid, len(tiles.tiles), None)
    return tiles if moves.single and len(moves) <= 16 else None
