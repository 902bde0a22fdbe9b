"""The one training loop: schedule, weight averaging, held-out selection, progress and interruption."""

import contextlib
import copy
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from worldmodels.models.choosers import SAME, Rows
from worldmodels.models.layers import Table

_CHECKS = (0.02, 0.05, 0.1, 0.17, 0.25, 0.35, 0.5, 0.65, 0.8, 0.9, 1.0)  # dense early on, when small data overfits
_SCORED_ROWS = 4096
_LARGEST_TIE = 0.05  # in nats or standard deviations; a larger loss is never put down to chance
_STRONGEST_PULL = 0.5  # Adam's steps never exceed about 1, so a stronger pull would silence real inputs too


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Small networks gain nothing from more threads, and run many times slower if one must wait for a busy core."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def _without_denormals() -> Iterator[None]:
    """The odds of dead branches sink into denormal numbers, on which a CPU is many times slower."""
    was_flushing = (torch.tensor(1e-40) * 1).item() == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def map_tensors(function: Any, tree: Any) -> Any:
    """Apply `function` to every tensor in nested lists and (named) tuples."""
    if isinstance(tree, Tensor):
        return function(tree)
    parts = [map_tensors(function, part) for part in tree]
    return tree._make(parts) if hasattr(tree, "_make") else type(tree)(parts)


def take(tree: Any, rows: Rows) -> Any:
    return tree if rows is SAME else map_tensors(lambda tensor: tensor[rows], tree)


@dataclass(frozen=True)
class Examples:
    """Distinct rows, and how much each counts in training and in the held-out score."""

    rows: Any
    train: Tensor
    held_out: Tensor
    count: int  # the transitions behind these rows
    all_at_once: bool = True  # whether to use every row in each batch, where they fit

    def to(self, device: torch.device) -> "Examples":
        rows, train, held_out = map_tensors(lambda tensor: tensor.to(device), (self.rows, self.train, self.held_out))
        return Examples(rows, train, held_out, self.count, self.all_at_once)


class Descent:
    """Adam on a cosine schedule, which also shrinks each vector of every `Table` towards zero.

    Adam's steps have a size near 1 where gradients agree and near sqrt(batch / rows) where they are only the
    data's own noise. A pull of a few times that size is a running significance test of each input.
    """

    def __init__(
        self, module: nn.Module, rate: float, betas: tuple[float, float], *, pull: float = 0.0, decay: bool = True
    ) -> None:
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.optimiser = torch.optim.Adam(self.parameters, rate, betas, fused=True)
        self.tables = [table for table in module.modules() if isinstance(table, Table)]
        self.rate, self.pull, self.decay = rate, pull, decay

    def step(self, loss: Tensor, progress: float) -> None:
        rate = self.rate
        if self.decay:
            rate *= min(1.0, 0.1 + progress / 0.02) * (1 + math.cos(math.pi * progress)) / 2
        self.optimiser.param_groups[0]["lr"] = rate
        self.optimiser.zero_grad()
        loss.backward(inputs=self.parameters)
        self.optimiser.step()
        with torch.no_grad():
            for table in self.tables if self.pull else ():
                size = table.weight.norm(dim=2, keepdim=True) / math.sqrt(table.weight.shape[2])
                pull = (self.pull * table.doubt).clamp_max(_STRONGEST_PULL)
                table.weight.mul_((1 - rate * pull / size.clamp_min(1e-12)).clamp_min(0))


class Objective(Protocol):
    def step(self, rows: Any, weight: Tensor, progress: float) -> None:
        """Improve the network on a batch whose weights sum to 1. `progress` runs from 0 to 1."""

    def score(self, network: Any, rows: Any) -> Tensor:
        """A loss for each row, by which checkpoints are compared."""


@_without_denormals()
def train(
    network: nn.Module,
    objective: Objective,
    examples: Examples,
    *,
    steps: int,
    batch_size: int,
    rng: torch.Generator,
    label: str | None,
) -> None:
    """Leave `network` holding its best averaged weights, also when training is interrupted or diverges."""
    average = copy.deepcopy(network).requires_grad_(False)
    averaged, current = ([parameter.detach() for parameter in module.parameters()] for module in (average, network))
    selection = _Selection(objective, examples, batch_size, rng, copy.deepcopy(network.state_dict()))
    batches = _batches(examples, batch_size, rng)
    checks = {math.ceil(steps * share) for share in _CHECKS}
    try:
        for step in tqdm(range(1, steps + 1), desc=label, unit="step", disable=label is None, leave=False):
            objective.step(*next(batches), (step - 1) / steps)
            torch._foreach_lerp_(averaged, current, min(1.0, 20 / step))  # the last twentieth of the run so far
            if step in checks and not selection.consider(average):
                _report_divergence(step, selection.best is not None)
                break
    except KeyboardInterrupt:
        selection.consider(average)
        raise
    finally:
        network.load_state_dict(selection.weights)


def _batches(examples: Examples, size: int, rng: torch.Generator) -> Iterator[tuple[Any, Tensor]]:
    used = examples.train.nonzero()[:, 0]
    if len(used) <= size and examples.all_at_once:  # the whole data at once, which leaves no sampling noise
        everything = take(examples.rows, used), (examples.train[used] / examples.train.sum()).float()
        while True:
            yield everything
    edges = examples.train.double().cumsum(dim=0)
    even = torch.full((size,), 1 / size, device=rng.device)
    strata = torch.arange(size, device=rng.device)
    while True:
        points = (strata + torch.rand(size, generator=rng, device=rng.device, dtype=torch.float64)) * edges[-1] / size
        yield take(examples.rows, torch.searchsorted(edges, points, right=True).clamp_(max=len(edges) - 1)), even


class _Selection:
    """Keeps the latest checkpoint that is not measurably worse than the best, since late ones are the least noisy."""

    def __init__(
        self, objective: Objective, examples: Examples, batch_size: int, rng: torch.Generator, weights: dict[str, Any]
    ) -> None:
        rows = examples.held_out.nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows), generator=rng, device=rng.device)[: min(_SCORED_ROWS, 16 * batch_size)]]
        self.parts = [take(examples.rows, part) for part in rows.split(batch_size)]
        self.counts = examples.held_out[rows]
        self.objective, self.weights = objective, weights
        self.best: Tensor | None = None

    def consider(self, network: nn.Module) -> bool:
        """Returns whether the network is still finite."""
        if not all(parameter.isfinite().all() for parameter in network.parameters()):
            return False
        with torch.no_grad():
            losses = torch.cat([self.objective.score(network, part) for part in self.parts]).double()
        if not losses.isfinite().all():
            return False
        # Compressed, so that one far-off row cannot outvote a better fit to all the others.
        excess = 10 * torch.asinh((losses - (losses if self.best is None else self.best)) / 10)
        mean = (excess * self.counts).sum() / self.counts.sum()
        error = ((excess - mean).square() * self.counts).sum().sqrt() / self.counts.sum()
        if mean <= min(3 * float(error), _LARGEST_TIE):
            self.weights = copy.deepcopy(network.state_dict())
        if mean <= 0:
            self.best = losses
        return True


def _report_divergence(step: int, has_checkpoint: bool) -> None:
    cause = f"Training diverged by step {step:,}"
    if not has_checkpoint:
        raise FloatingPointError(f"{cause}, before its first checkpoint. Pass a lower learning_rate.")
    warnings.warn(f"{cause}; keeping its best held-out checkpoint. A lower learning_rate may do better.", stacklevel=2)
