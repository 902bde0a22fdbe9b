"""Weighted training rows, and batches of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor


def take(tree: Any, rows: Any) -> Any:
    """The given rows of every tensor in nested lists and tuples."""
    return optree.tree_map(lambda tensor: tensor[rows], tree)


def to_device(tree: Any, device: torch.device) -> Any:
    return tree if device.type == "cpu" else optree.tree_map(lambda tensor: tensor.to(device), tree)


@dataclass(frozen=True)
class Examples:
    """Distinct rows, and how much each counts in training and in the held-out score.

    They stay on the CPU, where batches are drawn, so that every device sees the same ones.
    """

    rows: Any
    train: Tensor
    held_out: Tensor
    count: int  # the transitions behind these rows
    all_at_once: bool = True  # whether to use every row in each batch, where they fit

    def batches(self, size: int, rng: torch.Generator) -> Iterator[tuple[Any, Tensor]]:
        """Rows, and weights that sum to 1."""
        used = self.train.nonzero()[:, 0]
        if len(used) <= size and self.all_at_once:  # which leaves no sampling noise
            everything = take(self.rows, used), (self.train[used] / self.train.sum()).float()
            while True:
                yield everything
        edges, even, strata = self.train.double().cumsum(dim=0), torch.full((size,), 1 / size), torch.arange(size)
        while True:
            points = (strata + torch.rand(size, generator=rng, dtype=torch.float64)) * edges[-1] / size
            yield take(self.rows, torch.searchsorted(edges, points, right=True).clamp_(max=len(edges) - 1)), even
