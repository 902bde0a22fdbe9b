"""A mixture of Gaussians over a step's real values."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldmodels.nets.config import GeneratorConfig
from worldmodels.nets.layers import Linear


class Mixture(NamedTuple):
    logits: Tensor  # [N, components]
    offsets: Tensor  # [N, components, reals]
    log_std: Tensor  # [N, components, reals]
    linear: Tensor  # [N, reals]: the part of every component's mean that is linear in the inputs

    @property
    def mean(self) -> Tensor:
        return self.offsets + self.linear[:, None]

    @property
    def overall_mean(self) -> Tensor:
        return (self.log_weights.exp()[..., None] * self.offsets).sum(dim=1) + self.linear

    @property
    def log_weights(self) -> Tensor:
        return self.logits.log_softmax(dim=1)

    def draw(self, component: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of a component [N], and independent innovations about it from standard normal noise [N, reals]."""
        picked = torch.arange(len(component)) * self.logits.shape[1] + component
        offset, log_std = (values.flatten(0, 1)[picked] for values in (self.offsets, self.log_std))
        return self.linear + offset, log_std.exp() * noise


class MixtureHead(nn.Module):
    """A real deviates from its mean by its own innovation, plus `coupling` times the deviations of those before it."""

    def __init__(self, numbers: int, reals: int, config: GeneratorConfig, rng: torch.Generator) -> None:
        super().__init__()
        self.config, count = config, config.components
        self.logits = Linear(config.width, count, rng, gain=0.1)
        self.offsets, self.log_std = (Linear(config.width, count * reals, rng, gain=0.1) for _ in range(2))
        self.linear = Linear(numbers, reals, rng, bias=False, gain=0)
        self.coupling = nn.Parameter(torch.zeros(reals, reals))
        with torch.no_grad():  # components that start apart and narrow can settle on different modes
            ranks = torch.rand(count, reals, generator=rng).argsort(dim=0)
            self.offsets.bias[:] = ((ranks - (count - 1) / 2) * 3.5 / count).flatten()
            self.log_std.bias[:] = 1.75

    def forward(self, features: Tensor, numbers: Tensor) -> Mixture:
        config, shape = self.config, (len(features), self.config.components, -1)
        least, most = config.log_std_range
        log_std = least + (most - least) * (config.log_std_gain * self.log_std(features)).sigmoid()
        logits = config.logit_gain * self.logits(features)
        return Mixture(logits, self.offsets(features).view(shape), log_std.view(shape), self.linear(numbers))

    def innovations(self, deviations: Tensor, mask: Tensor) -> Tensor:
        """`mask` is 0 where a column takes no real value."""
        deviations = deviations * mask
        return deviations - deviations @ self.coupling.tril(-1).T

    def deviations(self, innovations: Tensor, mask: Tensor | None) -> Tensor:
        """The inverse of `innovations`. `mask` is None where every column always takes a real value."""
        coupling = self.coupling.tril(-1).T
        if mask is None:
            identity = torch.eye(len(coupling), device=coupling.device)
            return innovations @ torch.linalg.solve_triangular(identity - coupling, identity, upper=True)
        deviations = innovations * mask
        for _ in range(len(coupling) - 1):  # each pass settles one more column
            deviations = torch.addmm(innovations, deviations, coupling) * mask
        return deviations
