"""The ways to get through a generator's sequence of choices.

A generator keeps a set of partial outcomes, its nodes. At each choice it shows a sampler the logits of every
node's options, and is told which (node, option) pairs live on.
"""

import math
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from worldmodels.nets.mixture import Mixture
from worldmodels.training.examples import take

Rows = Any  # a tensor of indices, or ALL_ROWS
ALL_ROWS = slice(None)
_LEAST_WAIT = 1e-10  # a wait of exactly 0 would let an impossible option win its race


class Sampler(Protocol):
    def pick(self, logits: Tensor) -> tuple[Rows, Tensor]:
        """From logits [nodes, options] to the parent and the option of each new node."""

    def reals(self, mixture: Mixture) -> tuple[Rows, Tensor, Tensor, Tensor]:
        """Each new node's parent, mean, spread and noise. Left to itself, a sampler takes the mixture's mean."""
        return ALL_ROWS, mixture.overall_mean, (zeros := torch.zeros_like(mixture.linear)), zeros


class DeduplicatingSampler(Sampler):
    """Random draws. Those that have chosen alike so far share a node, so repeated inputs cost one network pass."""

    def __init__(self, node_of_draw: np.ndarray, rng: np.random.Generator) -> None:
        self.node_of_draw, self.rng = node_of_draw, rng

    def pick(self, logits: Tensor) -> tuple[Rows, Tensor]:
        children = self.node_of_draw * logits.shape[1] + self._draw(logits)
        children, self.node_of_draw = np.unique(children, return_inverse=True)
        parents, options = np.divmod(children, logits.shape[1])
        return torch.from_numpy(parents), torch.from_numpy(options)

    def reals(self, mixture: Mixture) -> tuple[Rows, Tensor, Tensor, Tensor]:
        nodes, component = torch.from_numpy(self.node_of_draw), torch.from_numpy(self._draw(mixture.logits))
        self.node_of_draw = np.arange(len(nodes))
        noise = torch.from_numpy(self.rng.standard_normal((len(nodes), mixture.linear.shape[1]), np.float32))
        mean, std = take(mixture, nodes).component(component)
        return nodes, mean, std, noise

    def _draw(self, logits: Tensor) -> np.ndarray:
        """One option for each draw, by a single search through all nodes' probabilities laid end to end."""
        edges = np.append(0.0, logits.softmax(dim=1).numpy().cumsum(dtype=np.float64))
        first = self.node_of_draw * logits.shape[1]
        low, high = edges[first], edges[first + logits.shape[1]]
        point = np.minimum(low + (high - low) * self.rng.random(len(first)), np.nextafter(high, 0))
        picked: np.ndarray = edges.searchsorted(point, side="right") - 1 - first
        return picked


class FixedNoiseSampler(Sampler):
    """One draw a row, as a pure function of standard exponential and standard normal noise, [rows, enough]."""

    def __init__(self, exponential: Tensor, normal: Tensor) -> None:
        self.log_waits, self.normal = (exponential + _LEAST_WAIT).log(), normal
        self.exponentials_used = self.normals_used = 0

    def pick(self, logits: Tensor) -> tuple[Rows, Tensor]:
        # In a race of exponential clocks with the probabilities as rates, each option wins with its own probability.
        start, self.exponentials_used = self.exponentials_used, self.exponentials_used + logits.shape[1]
        return ALL_ROWS, (logits - self.log_waits[:, start : self.exponentials_used]).argmax(dim=1)

    def reals(self, mixture: Mixture) -> tuple[Rows, Tensor, Tensor, Tensor]:
        start, self.normals_used = self.normals_used, self.normals_used + mixture.linear.shape[1]
        return ALL_ROWS, *mixture.component(self.pick(mixture.logits)[1]), self.normal[:, start : self.normals_used]


class TooManyOutcomes(Exception):
    pass


class Enumeration(Sampler):
    """Every discrete outcome whose probability is above `least`, with that probability."""

    def __init__(self, rows: int, limit: int, least: float) -> None:
        self.probabilities, self.limit, self.least = torch.ones(rows, dtype=torch.float64), limit, least

    def pick(self, logits: Tensor) -> tuple[Rows, Tensor]:
        probabilities = self.probabilities[:, None] * logits.softmax(dim=1)
        parents, options = (probabilities > self.least).nonzero().T
        if len(parents) > self.limit:
            raise TooManyOutcomes
        self.probabilities = probabilities[parents, options]
        return parents, options


class Greedy(Sampler):
    """Offers `inner` only the most probable option."""

    def __init__(self, inner: Sampler) -> None:
        self.inner = inner

    def pick(self, logits: Tensor) -> tuple[Rows, Tensor]:
        best = torch.arange(logits.shape[1]) == logits.argmax(dim=1, keepdim=True)
        return self.inner.pick(torch.where(best, 0.0, -math.inf))


class WithoutReplacementSampler(Sampler):
    """Up to `limit` distinct outcomes a row, with weights [rows, branches] that keep every expectation unbiased."""

    def __init__(self, rows: int, limit: int, rng: torch.Generator, device: torch.device | None = None) -> None:
        self.weights, self.limit, self.rng = torch.ones(rows, 1, device=device), limit, rng

    def pick(self, logits: Tensor) -> tuple[Rows, Tensor]:
        rows, nodes = self.weights.shape
        weights = (self.weights.reshape(-1, 1) * logits.softmax(dim=1)).reshape(rows, -1)
        kept, self.weights = priority_sample(weights, self.limit, self.rng)
        parents = kept // logits.shape[1] + nodes * torch.arange(rows, device=kept.device)[:, None]
        return parents.flatten(), (kept % logits.shape[1]).flatten()


def priority_sample(weights: Tensor, limit: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Keep at most `limit` entries of each row of `weights`, reweighted so that weighted sums stay unbiased.

    This follows Duffield, Lund and Thorup (2007). It is exact for a row with no more than `limit` positive weights;
    that row's spare places repeat an entry, with weight 0.
    """
    # Reading a count off an accelerator would stall it, so there the spare places are kept.
    positive = int((weights > 0).sum(dim=1).max().clamp_min(1)) if weights.is_cpu else weights.shape[1]
    if positive <= limit:
        kept_weights, kept = weights.topk(positive, dim=1)
    else:
        uniform = 1 - torch.rand(weights.shape, generator=rng).to(weights.device)
        priorities, order = (weights / uniform).topk(limit + 1, dim=1)
        kept = order[:, :limit]
        kept_weights = torch.maximum(weights.gather(1, kept), priorities[:, limit:])
    return torch.where(kept_weights > 0, kept, kept[:, :1]), kept_weights
