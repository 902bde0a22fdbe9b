"""The layers that read a `Condition`, shared by generators and critics."""

from functools import reduce
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodels.encoding.encoding import Condition, Signature
from worldmodels.encoding.moves import Moves

# How much evidence an input needs: little for a cell's neighbours and for the action, more the further off it is.
_NEAR, _MIDDLE, _FAR = 0.1, 2.0, 3.0
_FEW_VALUES = 10
_WINDOW_CELLS = {True: 100, False: 25}  # by `Moves.single`: a single move has few sites, so each can see further


class Table(nn.Module):
    """A vector for each value of each discrete input, [inputs, values, width].

    It starts at zero and training shrinks its vectors, so an input has an effect only where the data shows one.
    `doubt`, for all inputs or for each, scales how much evidence that takes.
    """

    doubt: Tensor

    def __init__(self, inputs: int, values: int, width: int, doubt: float | list[float] = 1.0) -> None:
        super().__init__()
        self.register_buffer("doubt", torch.tensor(doubt).reshape(-1, 1, 1), persistent=False)
        self.weight = nn.Parameter(torch.zeros(inputs, values, width))

    def forward(self, one_hot: Tensor) -> Tensor:
        """[..., inputs * values] to the sum of the marked vectors."""
        return one_hot @ self.weight.flatten(0, 1)

    def lookup(self, tokens: Tensor) -> Tensor:
        """The same for a table of one input, given as indices."""
        return F.embedding(tokens, self.weight[0])


def one_hot(tokens: Tensor, values: int) -> Tensor:
    """[..., inputs] to float [..., inputs * values]."""
    return F.embedding(tokens, torch.eye(values, device=tokens.device)).flatten(-2)


def mlp(width: int, depth: int) -> nn.Sequential:
    """`depth` hidden layers after a first one that the caller has summed up. SiLU, since critics are differentiated."""
    return nn.Sequential(nn.SiLU(), *(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.SiLU())))


class Reader(nn.Module):
    """A whole condition as one vector."""

    def __init__(self, signature: Signature, width: int) -> None:
        super().__init__()
        self.tiles = signature.tiles
        self.numbers = nn.Linear(signature.numbers, width)
        self.tokens = nn.ModuleList(
            Table(1, values, width, _NEAR if values <= _FEW_VALUES else 1.0) for values in signature.vocabularies
        )
        doubt = _FAR if signature.moves else 1.0  # with moves, sites read the grid and this is only a last resort
        self.cells = Table(signature.cells, signature.tiles, width, doubt) if signature.cells else None

    def forward(self, condition: Condition) -> Tensor:
        # The bias rides on the first table, and their sum on the product, which spares an exported step two additions.
        vectors = [table.weight[0] for table in cast(list[Table], self.tokens)]
        vectors[:1] = [first + self.numbers.bias for first in vectors[:1]]
        found = list(map(F.embedding, condition.tokens, vectors)) or [self.numbers.bias]
        hidden = torch.addmm(reduce(torch.add, found), condition.numbers, self.numbers.weight.T)
        return hidden if self.cells is None else hidden + self.cells(one_hot(condition.cells.long(), self.tiles))


class Sites(NamedTuple):
    """The cells at which a move may be anchored, in reading order, padded with cells that allow none."""

    cells: Tensor  # [B, S]
    window: Tensor  # [B, S, window * (tiles + 1)], the one-hot surroundings
    allowed: Tensor  # [B, S, moves]


class SiteFinder(nn.Module):
    """Finds where moves apply. With one agent that is one cell, so the cost does not grow with the grid."""

    neighbours: Tensor
    anchors: Tensor
    needs: Tensor
    effects: Tensor

    def __init__(self, moves: Moves) -> None:
        super().__init__()
        self.values = moves.tokens + 1  # 0 is "outside the grid", so that new tiles only add values at the end
        touched = list(dict.fromkeys(map(tuple, moves.edits[:, 1:3].tolist())))
        self.offsets = list(dict.fromkeys([*_window(moves), *touched]))
        self.near = {*touched, (0, 1), (1, 0), (0, -1), (-1, 0)}
        needs = np.zeros((len(self.offsets), self.values, len(moves)), np.float32)
        effects = np.zeros((len(moves), max(1, len(touched)), moves.tokens), np.float32)
        anchors = np.zeros(moves.tokens, bool)
        for move, down, right, old, new in moves.edits.tolist():
            needs[self.offsets.index((down, right)), old + 1, move] = 1
            effects[move, touched.index((down, right)), [old, new]] = -1, 1
            anchors[old] |= down == right == 0
        height, width = moves.grid
        rows, columns = np.indices(moves.grid).reshape(2, -1, 1) + np.array(self.offsets).T[:, None]
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        neighbours = np.where(inside, rows * width + columns, height * width)
        # Each move as the change it makes to the one-hot cells around its anchor: the space that critics work in.
        changes = effects.reshape(len(moves), -1)
        changes = changes[:, changes.any(axis=0) | (len(moves) == 1)]
        tables = {
            "neighbours": neighbours,
            "anchors": anchors,
            "needs": needs.reshape(-1, len(moves)),
            "effects": changes,
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table), persistent=False)
        self.single = moves.single

    def forward(self, cells: Tensor) -> Sites:
        cells = cells.long()
        can_anchor = self.anchors[cells]
        # Reading a count off an accelerator would stall it, and there the padding costs little.
        count = int(can_anchor.sum(dim=1).max().clamp_min(1)) if cells.is_cpu else cells.shape[1]
        order = torch.arange(int(cells.shape[1]), device=cells.device)
        sites = torch.where(can_anchor, order, order + len(self.neighbours)).topk(count, largest=False).indices
        window = one_hot(self.around(cells + 1, sites), self.values)
        return Sites(sites, window, window @ self.needs == self.needs.sum(dim=0))

    def around(self, cells: Tensor, sites: Tensor, offsets: int | None = None) -> Tensor:
        """[B, S, offsets]: the values of `cells` in each site's window, and 0 outside the grid."""
        index = self.neighbours[:, :offsets][sites]
        return F.pad(cells, (0, 1)).gather(1, index.flatten(1)).view_as(index)


class SiteReader(nn.Module):
    """Each site as one vector: its window and position, on top of the whole condition."""

    def __init__(self, finder: SiteFinder, width: int) -> None:
        super().__init__()
        doubt = [_NEAR if offset in finder.near else _MIDDLE for offset in finder.offsets]
        self.window = Table(len(finder.offsets), finder.values, width, doubt)
        self.position = Table(1, len(finder.neighbours), width)

    def forward(self, sites: Sites, whole: Tensor) -> Tensor:
        hidden: Tensor = self.window(sites.window) + self.position.lookup(sites.cells) + whole[:, None]
        return hidden


def _window(moves: Moves) -> list[tuple[int, int]]:
    """The largest square of offsets, cut to the grid, within the budget; in reading order."""
    height, width = moves.grid
    for radius in range(max(height, width) - 1, 0, -1):
        down, right = min(radius, height - 1), min(radius, width - 1)
        if (2 * down + 1) * (2 * right + 1) <= _WINDOW_CELLS[moves.single]:
            return [(row, column) for row in range(-down, down + 1) for column in range(-right, right + 1)]
    return [(0, 0)]
