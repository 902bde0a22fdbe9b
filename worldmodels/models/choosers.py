"""The ways to get through a generator's sequence of choices.

A generator keeps a set of partial outcomes, its nodes. At each choice it shows a chooser the odds of every
node's options, and is told which (node, option) pairs live on.
"""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor


class Chooser(Protocol):
    def __call__(self, odds: Tensor) -> tuple[Tensor, Tensor]:
        """From odds [nodes, options] to the parent and the option of each new node."""


class Draws:
    """Random draws. Those that have chosen alike so far share a node, so repeated inputs cost one network pass."""

    def __init__(self, node_of_draw: np.ndarray, rng: np.random.Generator) -> None:
        self.node_of_draw, self.rng = node_of_draw, rng

    def __call__(self, odds: Tensor) -> tuple[Tensor, Tensor]:
        options = self.pick(odds.numpy())
        children, self.node_of_draw = np.unique(self.node_of_draw * odds.shape[1] + options, return_inverse=True)
        parents, options = np.divmod(children, odds.shape[1])
        return torch.from_numpy(parents), torch.from_numpy(options)

    def pick(self, odds: np.ndarray) -> np.ndarray:
        """One option for each draw, by a single search through all nodes' odds laid end to end."""
        edges = np.r_[0.0, odds.cumsum(dtype=np.float64)]
        first = self.node_of_draw * odds.shape[1]
        low, high = edges[first], edges[first + odds.shape[1]]
        point = np.minimum(low + (high - low) * self.rng.random(len(first)), np.nextafter(high, 0))
        picked: np.ndarray = edges.searchsorted(point, side="right") - 1 - first
        return picked


class Likeliest(Draws):
    """The most probable option, every time."""

    def pick(self, odds: np.ndarray) -> np.ndarray:
        picked: np.ndarray = odds.argmax(axis=1)[self.node_of_draw]
        return picked


class Branches:
    """Up to `limit` distinct outcomes a row, with weights [rows, branches] that keep every expectation unbiased."""

    def __init__(self, rows: int, limit: int, rng: torch.Generator) -> None:
        self.weights, self.limit, self.rng = torch.ones(rows, 1, device=rng.device), limit, rng

    def __call__(self, odds: Tensor) -> tuple[Tensor, Tensor]:
        rows, nodes = self.weights.shape
        kept, self.weights = thin((self.weights.reshape(-1, 1) * odds).reshape(rows, -1), self.limit, self.rng)
        parents = kept // odds.shape[1] + nodes * torch.arange(rows, device=kept.device)[:, None]
        return parents.flatten(), (kept % odds.shape[1]).flatten()


def thin(weights: Tensor, limit: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Keep at most `limit` entries of each row of `weights`, reweighted so that weighted sums stay unbiased.

    This is priority sampling (Duffield, Lund and Thorup 2007). It is exact for a row with no more than
    `limit` positive weights; that row's spare places repeat an entry, with weight 0.
    """
    positive = int((weights > 0).sum(dim=1).max().clamp_min(1))
    if positive <= limit:
        kept_weights, kept = weights.topk(positive, dim=1)
    else:
        uniform = 1 - torch.rand(weights.shape, generator=rng, device=weights.device)
        priorities, order = (weights / uniform).topk(limit + 1, dim=1)
        kept = order[:, :limit]
        kept_weights = torch.maximum(weights.gather(1, kept), priorities[:, limit:])
    return torch.where(kept_weights > 0, kept, kept[:, :1]), kept_weights
