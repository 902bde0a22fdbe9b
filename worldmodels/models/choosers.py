"""The ways to get through a generator's sequence of choices.

A generator keeps a set of partial outcomes, its nodes. At each choice it shows a chooser the logits of every
node's options, and is told which (node, option) pairs live on.
"""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

Rows = Any  # a tensor of indices, or SAME
_LEAST_LOG_SCALE, _MOST_LOG_SCALE = math.log(1e-4), math.log(5.0)
_LEAST_WAIT = 1e-10  # a wait of exactly 0 would let an option with no odds at all win its race
SAME = slice(None)  # every node stays where it is; indexing by this costs nothing, also in an exported graph


class Mixture(NamedTuple):
    """Diagonal Gaussians, kept as the network's raw outputs so that a draw works out only the component it picks."""

    logits: Tensor  # [N, components]
    shapes: Tensor  # [N, components * 2 * reals]: each component's offsets, then the logits of its spreads
    drift: Tensor  # [N, reals], shared by all components

    @property
    def log_odds(self) -> Tensor:
        return self.logits.log_softmax(dim=1)

    def gaussians(self) -> tuple[Tensor, Tensor]:
        """The means and log-spreads, [N, components, reals] each."""
        return _gaussian(self.shapes.reshape(-1, *self._sizes), self.drift[:, None])

    def draw(self, component: Tensor, noise: Tensor) -> Tensor:
        places = torch.tensor(np.arange(math.prod(self._sizes)).reshape(self._sizes), device=component.device)
        mean, log_scale = _gaussian(self.shapes.gather(1, places[component]), self.drift)
        return mean + log_scale.exp() * noise

    @property
    def _sizes(self) -> tuple[int, int]:
        return int(self.logits.shape[1]), 2 * int(self.drift.shape[1])


def _gaussian(shapes: Tensor, drift: Tensor) -> tuple[Tensor, Tensor]:
    offset, spread = shapes.split([int(drift.shape[-1])] * 2, dim=-1)
    return offset + drift, _LEAST_LOG_SCALE + (_MOST_LOG_SCALE - _LEAST_LOG_SCALE) * spread.sigmoid()


class Chooser(Protocol):
    def __call__(self, logits: Tensor) -> tuple[Rows, Tensor]:
        """From logits [nodes, options] to the parent and the option of each new node."""


class Sampler(Chooser, Protocol):
    def reals(self, mixture: Mixture) -> tuple[Rows, Tensor]:
        """The parent and the real values of each new node."""


class Draws:
    """Random draws. Those that have chosen alike so far share a node, so repeated inputs cost one network pass."""

    def __init__(self, node_of_draw: np.ndarray, rng: np.random.Generator) -> None:
        self.node_of_draw, self.rng = node_of_draw, rng

    def __call__(self, logits: Tensor) -> tuple[Rows, Tensor]:
        children = self.node_of_draw * logits.shape[1] + self._pick(logits)
        children, self.node_of_draw = np.unique(children, return_inverse=True)
        parents, options = np.divmod(children, logits.shape[1])
        return torch.from_numpy(parents), torch.from_numpy(options)

    def reals(self, mixture: Mixture) -> tuple[Rows, Tensor]:
        nodes, component = torch.from_numpy(self.node_of_draw), torch.from_numpy(self._pick(mixture.logits))
        self.node_of_draw = np.arange(len(nodes))
        noise = torch.from_numpy(self.rng.standard_normal((len(nodes), mixture.drift.shape[1]), np.float32))
        return nodes, Mixture(*(part[nodes] for part in mixture)).draw(component, noise)

    def _pick(self, logits: Tensor) -> np.ndarray:
        """One option for each draw, by a single search through all nodes' odds laid end to end."""
        edges = np.append(0.0, logits.softmax(dim=1).numpy().cumsum(dtype=np.float64))
        first = self.node_of_draw * logits.shape[1]
        low, high = edges[first], edges[first + logits.shape[1]]
        point = np.minimum(low + (high - low) * self.rng.random(len(first)), np.nextafter(high, 0))
        picked: np.ndarray = edges.searchsorted(point, side="right") - 1 - first
        return picked


class GivenNoise:
    """One draw a row from noise that is passed in, with no branching on values, so that it can be exported."""

    def __init__(self, waits: Tensor, normal: Tensor) -> None:
        """Standard exponential and standard normal noise, [rows, enough]."""
        self.log_waits, self.normal = (waits + _LEAST_WAIT).log(), normal
        self.waits_used = self.normals_used = 0

    def __call__(self, logits: Tensor) -> tuple[Rows, Tensor]:
        # In a race of exponential clocks with the odds as rates, each option rings first with exactly its own odds.
        start, self.waits_used = self.waits_used, self.waits_used + int(logits.shape[1])
        return SAME, (logits - _part(self.log_waits, start, self.waits_used)).argmax(dim=1)

    def reals(self, mixture: Mixture) -> tuple[Rows, Tensor]:
        start, self.normals_used = self.normals_used, self.normals_used + int(mixture.drift.shape[1])
        return SAME, mixture.draw(self(mixture.logits)[1], _part(self.normal, start, self.normals_used))


def _part(noise: Tensor, start: int, stop: int) -> Tensor:
    return noise if stop - start == int(noise.shape[1]) else noise[:, start:stop]


class TooManyOutcomes(Exception):
    pass


class Every:
    """Every outcome that has any real chance, with its probability in `weights`."""

    def __init__(self, rows: int, limit: int) -> None:
        self.weights, self.limit = torch.ones(rows, dtype=torch.float64), limit

    def __call__(self, logits: Tensor) -> tuple[Rows, Tensor]:
        weights = self.weights[:, None] * logits.softmax(dim=1)
        parents, options = (weights > 1e-8).nonzero().T
        if len(parents) > self.limit:
            raise TooManyOutcomes
        self.weights = weights[parents, options]
        return parents, options

    def reals(self, mixture: Mixture) -> tuple[Rows, Tensor]:
        raise TooManyOutcomes


class Likeliest:
    """Offers `inner` only the most probable option, and takes the mean of real values."""

    def __init__(self, inner: Chooser) -> None:
        self.inner = inner

    def __call__(self, logits: Tensor) -> tuple[Rows, Tensor]:
        return self.inner(
            torch.where(torch.arange(int(logits.shape[1])) == logits.argmax(dim=1, keepdim=True), 0.0, -math.inf)
        )

    def reals(self, mixture: Mixture) -> tuple[Rows, Tensor]:
        return SAME, mixture.gaussians()[0][:, 0]


class Branches:
    """Up to `limit` distinct outcomes a row, with weights [rows, branches] that keep every expectation unbiased."""

    def __init__(self, rows: int, limit: int, rng: torch.Generator) -> None:
        self.weights, self.limit, self.rng = torch.ones(rows, 1, device=rng.device), limit, rng

    def __call__(self, logits: Tensor) -> tuple[Rows, Tensor]:
        rows, nodes = self.weights.shape
        kept, self.weights = thin(
            (self.weights.reshape(-1, 1) * logits.softmax(dim=1)).reshape(rows, -1), self.limit, self.rng
        )
        parents = kept // logits.shape[1] + nodes * torch.arange(rows, device=kept.device)[:, None]
        return parents.flatten(), (kept % logits.shape[1]).flatten()


def thin(weights: Tensor, limit: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Keep at most `limit` entries of each row of `weights`, reweighted so that weighted sums stay unbiased.

    This is priority sampling (Duffield, Lund and Thorup 2007). It is exact for a row with no more than
    `limit` positive weights; that row's spare places repeat an entry, with weight 0.
    """
    # Reading a count off an accelerator would stall it, so there every entry is taken to be positive.
    positive = int((weights > 0).sum(dim=1).max().clamp_min(1)) if weights.is_cpu else weights.shape[1]
    if positive <= limit:
        kept_weights, kept = weights.topk(positive, dim=1)
    else:
        uniform = 1 - torch.rand(weights.shape, generator=rng, device=weights.device)
        priorities, order = (weights / uniform).topk(limit + 1, dim=1)
        kept = order[:, :limit]
        kept_weights = torch.maximum(weights.gather(1, kept), priorities[:, limit:])
    return torch.where(kept_weights > 0, kept, kept[:, :1]), kept_weights
