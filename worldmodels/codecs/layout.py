"""Any observation as a grid of cells plus columns, and back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np

from worldmodels.codecs.camera import AutoencoderFitConfig, CameraCodec, looks_like_camera
from worldmodels.codecs.domain import ColumnDomain
from worldmodels.codecs.moves import GridMoveCodec
from worldmodels.codecs.tiles import TileTokenizer
from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import assemble, bounds, leaf_spaces
from worldmodels.data.transitions import Transitions
from worldmodels.storage.manifest import stored

_MOST_TOKENS_IN_A_VECTOR = 3
_LEAST_CELLS, _MOST_CELLS = 3, 2048
_MOST_REWRITES = 256
_BYTES_A_PASS = 1 << 18  # of pictures, whose temporaries are several times as large


class ParsedObs(NamedTuple):
    cells: np.ndarray  # (n, cells) tokens; no cells where there is no grid
    columns: np.ndarray  # (n, columns) float64, to be predicted
    history: np.ndarray  # (n, values) float64, read but not predicted: the older frames of a stack
    familiar: np.ndarray  # (n,) whether every tile was seen in the data


@stored("layout")
@dataclass(frozen=True)
class ObservationLayout:
    """How each array of an observation is read: as the grid, as camera frames, or (None) as plain columns."""

    space: gym.Space
    parts: list[TileTokenizer | CameraCodec | None]

    @classmethod
    def fit(cls, data: Transitions, previous: ObservationLayout | None, camera: AutoencoderFitConfig) -> Self:
        spaces = list(leaf_spaces(data.observation_space).values())
        arrays = list(zip(batches.leaves(data.obs), batches.leaves(data.next_obs), strict=True))
        parts: list[TileTokenizer | CameraCodec | None] = [None] * len(spaces)
        for index in sorted(range(len(spaces)), key=lambda i: -arrays[i][0][0].size):  # the largest may be the grid
            old = previous.parts[index] if previous else None
            if (not previous or isinstance(old, TileTokenizer)) and not any(
                isinstance(p, TileTokenizer) for p in parts
            ):
                tiles = _fit_tiles(spaces[index], list(arrays[index]), old if isinstance(old, TileTokenizer) else None)
                parts[index] = tiles if tiles and _fit_anywhere(tiles, spaces[index]) else None
            if parts[index] is None and looks_like_camera(spaces[index]):
                old = old if isinstance(old, CameraCodec) else None
                parts[index] = CameraCodec.fit(*arrays[index], spaces[index], camera, old, f"autoencoder {index}")
        return cls(data.observation_space, parts)

    @cached_property
    def tiles(self) -> TileTokenizer | None:
        return next((part for part in self.parts if isinstance(part, TileTokenizer)), None)

    @property
    def lossless(self) -> bool:
        return not any(isinstance(part, CameraCodec) for part in self.parts)

    def matches(self, other: ObservationLayout) -> bool:
        """Whether cells and columns mean the same in both, so that what was learned on one holds for the other."""
        kinds = ([(type(p), len(d.low)) for p, d in zip(x.parts, x.domains, strict=True)] for x in (self, other))
        return next(kinds) == next(kinds)

    @cached_property
    def domains(self) -> list[ColumnDomain]:
        """The columns that each array contributes."""
        return [
            ColumnDomain.of(space)
            if part is None
            else ColumnDomain.joined([part.domain] if isinstance(part, CameraCodec) else [])
            for part, space in zip(self.parts, self._spaces, strict=True)
        ]

    def parse(self, obs: Batch) -> ParsedObs:
        pieces = [self._parse(batches.take(obs, part)) for part in batches.chunks(obs, _BYTES_A_PASS)]
        return pieces[0] if len(pieces) == 1 else ParsedObs(*map(np.concatenate, zip(*pieces, strict=True)))

    def parse_distinct(self, obs: Batch) -> ParsedObs:
        """`parse`, for camera frames that are dear enough to read only once each."""
        first, inverse = batches.distinct(obs)
        return batches.take(self.parse(batches.take(obs, first)), inverse)

    def jittered(self, state: ParsedObs, rng: np.random.Generator) -> ParsedObs:
        """`state` with noise on its camera latents."""
        count = len(state.columns)
        noise = [
            part.noise(count, rng)
            if isinstance(part, CameraCodec)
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
                    part.write(cells)
                    if isinstance(part, TileTokenizer)
                    else part.write(own, batches.leaves(obs)[index], rows)
                )
        return assemble(self.space, iter(arrays))

    def _parse(self, obs: Batch) -> ParsedObs:
        count = batches.size(obs)
        cells, familiar = np.empty((count, 0), np.uint8), np.ones(count, bool)
        columns, history = [np.empty((count, 0))], [np.empty((count, 0))]
        for part, array in zip(self.parts, batches.leaves(obs), strict=True):
            if part is None:
                columns.append(batches.flat(array))
            elif isinstance(part, TileTokenizer):
                cells, exact = part.parse(array)
                familiar = exact.min(axis=1)
            else:
                newest, older = part.parse(array)
                columns.append(newest)
                history.append(older)
        return ParsedObs(cells, np.concatenate(columns, axis=1), np.concatenate(history, axis=1), familiar)

    @cached_property
    def _is_plain_vector(self) -> bool:
        return self.parts == [None] and isinstance(self.space, gym.spaces.Box) and len(self.space.shape) == 1

    @cached_property
    def _spaces(self) -> list[Any]:
        return list(leaf_spaces(self.space).values())


def _fit_anywhere(tiles: TileTokenizer, space: Any) -> bool:
    """A move can put any tile in any cell, which bounds that differ from cell to cell may forbid."""
    filled = tiles.write(np.arange(len(tiles.tiles))[:, None].repeat(tiles.grid[0] * tiles.grid[1], axis=1))
    low, high = bounds(space)
    return bool(((filled >= low) & (filled <= high)).all())


def _fit_tiles(space: Any, arrays: list[np.ndarray], previous: TileTokenizer | None) -> TileTokenizer | None:
    if not 1 <= len(space.shape) <= 4 or arrays[0][0].size < _LEAST_CELLS:
        return None
    if len(space.shape) > 1 or previous:
        tiles = TileTokenizer.fit(arrays, previous)
        if tiles is None or (tiles.grid[0] * tiles.grid[1] > _MOST_CELLS and looks_like_camera(space)):
            return None
        # Sensor noise or counts in a narrow range also make few tiles, but then any tile turns into any other.
        cells, after = (tiles.parse(array[:: len(array) // 500 + 1])[0].astype(np.int64) for array in arrays)
        rewrites = np.unique((cells * len(tiles.tiles) + after)[cells != after])
        return tiles if len(rewrites) <= _MOST_REWRITES else None
    # A flat vector is a row of cells only if it behaves like one, as a one-hot position does.
    values = np.unique(arrays[0][:1000])
    if isinstance(space, gym.spaces.MultiDiscrete) or len(values) > _MOST_TOKENS_IN_A_VECTOR:
        return None
    tiles = TileTokenizer.fit(arrays, TileTokenizer(space.shape, values.reshape(-1, 1, 1, 1)))
    if tiles is None or len(tiles.tiles) > _MOST_TOKENS_IN_A_VECTOR:
        return None
    cells, after = (tiles.parse(array[:20_000])[0] for array in arrays)
    moves = GridMoveCodec.fit(cells, after, tiles.grid, len(tiles.tiles), None)
    return tiles if moves.single and moves.signature.moves <= 16 else None
