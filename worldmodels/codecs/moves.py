"""A grid's changes as local rewrites that apply at any position."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from worldmodels.data import batches
from worldmodels.nets.signature import GridSignature
from worldmodels.storage.manifest import stored

MAX_WHOLE_MOVES = 256
Move = tuple[tuple[int, int, int, int], ...]  # (rows down, columns right, old token, new token) from the anchor cell


@stored("moves")
@dataclass(frozen=True)
class GridMoveCodec:
    """The rewrites seen in the data, numbered from 1; 0 leaves a cell alone.

    Where whole steps come in few shapes, such as "the agent trades places with the floor to its north", each
    shape is one move and a step makes at most one (`single`). Otherwise a move rewrites one cell, and a step
    makes any number of them.
    """

    grid: tuple[int, int]
    tiles: int
    single: bool
    edits: np.ndarray  # rows of (move, rows down, columns right, old token, new token)
    rarity: np.ndarray  # a whole move is anchored at its first cell whose old token ranks lowest here
    conserved: np.ndarray  # (tokens, laws): weighted counts of tiles that no step in the data changed

    @classmethod
    def fit(
        cls, cells: np.ndarray, after: np.ndarray, grid: tuple[int, int], tokens: int, previous: GridMoveCodec | None
    ) -> Self:
        rarity = np.argsort(np.argsort(np.bincount(cells.ravel(), minlength=tokens), kind="stable"))
        if previous:
            rarity = np.r_[previous.rarity, np.arange(previous.tiles, tokens)]
        found = None if previous and not previous.single else _whole_moves(cells, after, grid[1], rarity)
        single = found is not None
        if found is None:
            changed = cells != after
            pairs = np.unique(cells[changed].astype(np.int64) * tokens + after[changed])
            found = [((0, 0, pair // tokens, pair % tokens),) for pair in pairs.tolist()]
        moves = dict.fromkeys([*(previous._numbers if previous and previous.single == single else ()), *found])
        edits = [(number, *edit) for number, move in enumerate(moves, 1) for edit in move]
        gained = tiles_gained(torch.from_numpy(cells), torch.from_numpy(after), tokens).double().numpy()
        spreads, directions = np.linalg.eigh(gained.T @ gained)
        return cls(
            grid, tokens, single, np.array(edits, np.int64).reshape(-1, 5), rarity, directions[:, spreads < 1e-6]
        )

    @cached_property
    def signature(self) -> GridSignature:
        return GridSignature(self.grid, self.tiles, self.single, self.edits)

    @cached_property
    def anchors(self) -> np.ndarray:
        """Which tokens a move can be anchored at."""
        return np.isin(np.arange(self.tiles), self.edits[~self.edits[:, 1:3].any(axis=1), 3])

    def sites(self, cells: Tensor, count: int | None) -> Tensor:
        """(n, count): the cells that hold an anchor in reading order, and then others."""
        is_anchor, order = torch.from_numpy(self.anchors)[cells.long()], torch.arange(cells.shape[1], dtype=torch.int32)
        count = count or max(1, int(is_anchor.sum(dim=1).max()))
        return torch.where(is_anchor, order, order + len(order)).topk(count, largest=False).indices

    def encode(self, cells: np.ndarray, after: np.ndarray) -> np.ndarray:
        """The move anchored at each cell, (n, cells); none where the change is not one of those seen."""
        if not self.single:
            table = np.zeros((self.tiles, self.tiles), np.int16)
            table[self.edits[:, 3], self.edits[:, 4]] = self.edits[:, 0]
            return table[cells, after]
        moves = np.zeros(cells.shape, np.int16)
        for row in np.flatnonzero((cells != after).any(axis=1)):
            anchor, move = _whole_move(cells[row], after[row], self.grid[1], self.rarity)
            moves[row, anchor] = self._numbers.get(move, 0)
        return moves

    def conserves(self, cells: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Whether each step conserves what every step in the data did, such as the number of balls."""
        gained = tiles_gained(torch.from_numpy(cells), torch.from_numpy(after), self.tiles).numpy()
        return np.asarray(np.abs(gained @ self.conserved).max(axis=1, initial=0) < 1e-6)

    def apply(self, cells: Tensor, sites: Tensor, moves: Tensor) -> Tensor:
        """`cells` after the given move at each site."""
        (shifts, new_tokens), moves = self._rewrites, moves.long()
        # A site that passes writes to a spare cell.
        places = torch.where(moves[..., None] > 0, sites[..., None] + shifts[moves], cells.shape[1])
        return F.pad(cells, (0, 1)).scatter(1, places.flatten(1), new_tokens[moves].flatten(1))[:, :-1]

    @cached_property
    def _numbers(self) -> dict[Move, int]:
        rows = self.edits.tolist()
        return {
            tuple((r, c, old, new) for m, r, c, old, new in rows if m == n): n for n in range(1, self.signature.moves)
        }

    @cached_property
    def _rewrites(self) -> tuple[Tensor, Tensor]:
        """Each move's flat offsets and new tokens, (moves, longest). Shorter moves repeat their edits."""
        table = np.zeros((self.signature.moves, max(map(len, self._numbers), default=1), 4), np.int64)
        for move, number in self._numbers.items():
            table[number] = np.resize(move, table.shape[1:])
        return torch.tensor(table[..., 0] * self.grid[1] + table[..., 1]), torch.tensor(table[..., 3]).byte()


def count_tiles(cells: Tensor, tokens: int) -> Tensor:
    """(n, tokens): how many cells hold each, as floats."""
    return torch.zeros(cells.shape[0], tokens).scatter_add(1, cells.long(), torch.ones(cells.shape))


def tiles_gained(cells: Tensor, after: Tensor, tokens: int) -> Tensor:
    return count_tiles(after, tokens) - count_tiles(cells, tokens)


def _whole_moves(cells: np.ndarray, after: np.ndarray, width: int, rarity: np.ndarray) -> list[Move] | None:
    """Every shape of step, or None where new shapes keep turning up."""
    first, inverse = batches.distinct((cells, after))
    seen: Counter[Move] = Counter()
    for row, count in zip(first.tolist(), np.bincount(inverse).tolist(), strict=True):
        if (cells[row] != after[row]).any():
            seen[_whole_move(cells[row], after[row], width, rarity)[1]] += count
            if len(seen) > MAX_WHOLE_MOVES:
                return None
    # Good-Turing: the share of shapes seen once estimates the chance that the next step has a new shape.
    seen_once = sum(count == 1 for count in seen.values())
    return list(seen) if seen_once <= max(4, len(cells) / 1000) else None


def _whole_move(cells: np.ndarray, after: np.ndarray, width: int, rarity: np.ndarray) -> tuple[int, Move]:
    changed = np.flatnonzero(cells != after)
    anchor = int(changed[rarity[cells[changed]].argmin()])
    edits = zip(changed.tolist(), cells[changed].tolist(), after[changed].tolist(), strict=True)
    return anchor, tuple(
        (at // width - anchor // width, at % width - anchor % width, old, new) for at, old, new in edits
    )
