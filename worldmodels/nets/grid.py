"""The layers that read a grid around each site, and choose the moves made there."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodels.nets.config import GeneratorConfig
from worldmodels.nets.layers import (
    FORBIDDEN,
    MIDDLE_PENALTY,
    NEAR_PENALTY,
    GroupLassoEmbedding,
    Linear,
    embedding,
    mlp,
    one_hot,
)
from worldmodels.nets.samplers import ALL_ROWS, Rows, Sampler
from worldmodels.nets.signature import Condition, GridSignature


class Sites(NamedTuple):
    """The cells at which a move may be anchored, in reading order."""

    cells: Tensor  # [B, S]
    window: Tensor  # [B, S, offsets * (tiles + 1)], the one-hot surroundings
    allowed: Tensor  # [B, S, moves]: whether the cells that a move rewrites hold what it expects


class SiteWindows(nn.Module):
    """Cuts out the surroundings of each site. With one agent there is one site, so a larger grid costs no more."""

    neighbours: Tensor
    expected: Tensor
    effects: Tensor  # each move as the change that it makes to the one-hot cells: the space that critics work in

    def __init__(self, grid: GridSignature, window_cells: int) -> None:
        super().__init__()
        self.values = grid.tiles + 1  # 0 is "outside the grid", so that new tiles only add values at the end
        touched = list(dict.fromkeys(map(tuple, grid.edits[:, 1:3].tolist())))
        self.offsets = list(dict.fromkeys([*_square(grid.shape, window_cells), *touched]))
        # One move depends on the cells beside it. On a busy grid, whose window is small, any cell in it may matter.
        self.near = {*touched, (0, 1), (1, 0), (0, -1), (-1, 0)} if grid.single else set(self.offsets)
        expected = np.zeros((len(self.offsets), self.values, grid.moves), np.float32)
        effects = np.zeros((grid.moves, max(1, len(touched)), grid.tiles), np.float32)
        for move, down, right, old, new in grid.edits.tolist():
            expected[self.offsets.index((down, right)), old + 1, move] = 1
            effects[move, touched.index((down, right)), [old, new]] = -1, 1
        height, width = grid.shape
        rows, columns = np.indices(grid.shape).reshape(2, -1, 1) + np.array(self.offsets).T[:, None]
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        changes = effects.reshape(grid.moves, -1)
        tables = {
            "neighbours": np.where(inside, rows * width + columns, height * width),
            "expected": expected.reshape(-1, grid.moves),
            "effects": changes[:, changes.any(axis=0) | (grid.moves == 1)],
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table), persistent=False)

    def forward(self, condition: Condition) -> Sites:
        window = self.around(condition.cells.long() + 1, condition.sites)
        return Sites(condition.sites, window, window @ self.expected == self.expected.sum(dim=0))

    def around(self, cells: Tensor, sites: Tensor, offsets: int | None = None) -> Tensor:
        """The one-hot values of `cells` at each site's first `offsets`, with 0 outside the grid."""
        index = self.neighbours[:, :offsets][sites]
        return one_hot(F.pad(cells, (0, 1)).gather(1, index.flatten(1)).view_as(index), self.values)


class SiteEncoder(nn.Module):
    """Each site as one vector: its window and position, on top of the encoded condition."""

    def __init__(self, windows: SiteWindows, width: int) -> None:
        super().__init__()
        penalty = [NEAR_PENALTY if offset in windows.near else MIDDLE_PENALTY for offset in windows.offsets]
        self.window = GroupLassoEmbedding(len(windows.offsets), windows.values, width, penalty)
        self.position = GroupLassoEmbedding(1, len(windows.neighbours), width)

    def forward(self, sites: Sites, encoded: Tensor) -> Tensor:
        hidden: Tensor = self.window(sites.window) + self.position.lookup(sites.cells) + encoded[:, None]
        return hidden


class GridMoveHead(nn.Module):
    """Visits sites in reading order; each one makes a move or passes, knowing the moves before it."""

    new_tokens: Tensor

    def __init__(self, grid: GridSignature, config: GeneratorConfig, rng: torch.Generator) -> None:
        super().__init__()
        width, self.single, self.kinds = config.width, grid.single, grid.moves - 1
        self.windows = SiteWindows(grid, config.window_cells)
        self.encoder = SiteEncoder(self.windows, width)
        self.body, self.logits = mlp(width, 1 if grid.single else 2, rng), Linear(width, grid.moves, rng)
        self.embedding = embedding(grid.moves, width, rng, std=0.3, padding=True)
        if not grid.single:
            self.earlier_offsets = self.windows.offsets.index((0, 0))
            self.earlier_moves = GroupLassoEmbedding(self.earlier_offsets, grid.tiles + 1, width)
            new_tokens = torch.zeros(grid.moves, dtype=torch.long)
            new_tokens[grid.edits[:, 0]] = torch.from_numpy(grid.edits[:, 4] + 1)
            self.register_buffer("new_tokens", new_tokens, persistent=False)
            with torch.no_grad():  # most of a busy grid's cells pass
                self.logits.bias[0] += math.log(math.prod(grid.shape))

    def embed(self, features: Tensor, moves: Tensor) -> Tensor:
        """What each move tells later choices: which move it was, and where."""
        embedded: Tensor = self.embedding(moves) * (1 + features)
        return embedded

    def log_prob(self, sites: Sites, features: Tensor, rows: Rows, moves: Tensor) -> Tensor:
        """[N]: the log-probability of `moves` [N, S], whose conditions are `rows`."""
        terms = self._log_probs(sites, features, rows, moves).gather(2, moves[..., None])[..., 0]
        if self.single:
            made = moves > 0
            terms = terms * (made.cumsum(dim=1) == made)  # nothing is decided after the one move
        return terms.sum(dim=1)

    def sample(self, sites: Sites, features: Tensor, sampler: Sampler) -> tuple[Rows, Tensor]:
        """Each node's condition and moves. It skips from move to move, so the cost follows the number of changes."""
        rows: Rows = ALL_ROWS
        count, moves = sites.cells.shape[1], torch.zeros_like(sites.cells)
        order = torch.arange(count, device=moves.device)
        logits = _next_move(self._log_probs(sites, features, rows, moves))
        while self.kinds:
            parents, options = sampler.pick(logits)
            rows, site = parents if rows is ALL_ROWS else rows[parents], options // self.kinds
            moves = torch.where(order == site[:, None], (options - site * self.kinds + 1)[:, None], moves[parents])
            if self.single or not len(active := (site + 1 < count).nonzero()[:, 0]):
                break
            logits = F.pad(logits.new_full((len(site), count * self.kinds), -math.inf), (0, 1))  # the others stop
            log_probs = self._log_probs(sites, features, active if rows is ALL_ROWS else rows[active], moves[active])
            logits[active] = _next_move(log_probs, order > site[active, None])
        return rows, moves

    def _log_probs(self, sites: Sites, features: Tensor, rows: Rows, moves: Tensor) -> Tensor:
        """[N, S, moves]: each site's distribution, given the moves at the sites before it."""
        if self.single:  # no move can have come before, so all of a condition's nodes share these
            return torch.where(sites.allowed, self.logits(self.body(features)), FORBIDDEN).log_softmax(dim=2)[rows]
        features, cells = features[rows], sites.cells[rows]
        written = moves.new_zeros(len(moves), len(self.windows.neighbours)).scatter_(1, cells, self.new_tokens[moves])
        nearby = self.earlier_moves(self.windows.around(written, cells, self.earlier_offsets))
        embedded = self.embed(features, moves)
        hidden = features + nearby + embedded.cumsum(dim=1) - embedded
        return torch.where(sites.allowed[rows], self.logits(self.body(hidden)), FORBIDDEN).log_softmax(dim=2)


def _next_move(log_probs: Tensor, ahead: Tensor | None = None) -> Tensor:
    """[N, S * (moves - 1) + 1]: the log-probability of each move being the first among the sites `ahead`, or none."""
    passes = log_probs[..., 0] if ahead is None else log_probs[..., 0] * ahead
    first = log_probs[..., 1:] + (passes.cumsum(dim=1) - passes)[..., None]
    first = first if ahead is None else torch.where(ahead[..., None], first, -math.inf)
    return torch.cat([first.flatten(1), passes.sum(dim=1, keepdim=True)], dim=1)


def _square(shape: tuple[int, int], most_cells: int) -> list[tuple[int, int]]:
    """The largest square of offsets, cut to the grid, with at most `most_cells`; in reading order."""
    for radius in range(max(shape) - 1, 0, -1):
        down, right = (min(radius, side - 1) for side in shape)
        if (2 * down + 1) * (2 * right + 1) <= most_cells:
            return [(row, column) for row in range(-down, down + 1) for column in range(-right, right + 1)]
    return [(0, 0)]
