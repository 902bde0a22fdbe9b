"""Choosing among a run's weights by their held-out score."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from worldmodels.training.examples import Examples, take, to_device

_SCORED_ROWS = 4096
# In nats or standard deviations: a larger loss is never put down to chance, and a smaller gain is not worth the wait.
_LARGEST_TIE, _LEAST_GAIN = 0.05, 2e-4


def snapshot(network: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}


class Selection:
    """Keeps the latest weights that are not measurably worse than the best, since late ones are the least noisy."""

    def __init__(
        self, network: nn.Module, examples: Examples, batch_size: int, rng: torch.Generator, device: torch.device
    ) -> None:
        rows = examples.held_out.nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows), generator=rng)[: min(_SCORED_ROWS, 16 * batch_size)]]
        self._parts = [to_device(take(examples.rows, part), device) for part in rows.split(batch_size) if len(part)]
        self._counts = examples.held_out[rows]
        self.kept = snapshot(network)
        self.losses: dict[str, Tensor] = {}  # of each row: at the "best" check, and at the last clear "gain"

    def consider(self, network: nn.Module, score: Callable[[Any, Any], Tensor]) -> bool:
        """Returns whether `network` is a clear gain. Raises FloatingPointError if it is no longer finite."""
        if not all(parameter.isfinite().all() for parameter in network.parameters()):
            raise FloatingPointError
        with torch.no_grad():
            losses = torch.cat([torch.empty(0), *(score(network, part).cpu() for part in self._parts)]).double()
        if not losses.isfinite().all():
            raise FloatingPointError
        if not self.losses or not self._parts:
            self.kept, self.losses = snapshot(network), {"best": losses, "gain": losses}
            return True
        excess, error = self._compare(losses, self.losses["best"])
        if excess <= min(3 * error, _LARGEST_TIE):
            self.kept = snapshot(network)
        if excess <= 0:
            self.losses["best"] = losses
        excess, error = self._compare(losses, self.losses["gain"])
        if gained := excess < -max(error, _LEAST_GAIN):
            self.losses["gain"] = losses
        return gained

    def _compare(self, losses: Tensor, earlier: Tensor) -> tuple[float, float]:
        """The mean difference and its standard error, compressed so that one far-off row cannot outvote the rest."""
        excess, total = 10 * torch.asinh((losses - earlier) / 10), self._counts.sum()
        mean = (excess * self._counts).sum() / total
        return float(mean), float(((excess - mean).square() * self._counts).sum().sqrt() / total)
