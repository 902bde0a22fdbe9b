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
    def log_weights(self) -> Tensor:
        return self.logits.log_softmax(dim=1)

    def draw(self, component: Tensor, noise: Tensor) -> Tensor:
        """[N, reals] from a component [N] and standard normal noise [N, reals]."""
        picked = torch.arange(len(component)) * self.logits.shape[1] + component
        offset, log_std = (values.flatten(0, 1)[picked] for values in (self.offsets, self.log_std))
        return self.linear + offset + log_std.exp() * noise


class MixtureHead(nn.Module):
    def __init__(self, numbers: int, reals: int, config: GeneratorConfig, rng: torch.Generator) -> None:
        super().__init__()
        self.config, count = config, config.components
        self.logits = Linear(config.width, count, rng, gain=0.1)
        self.offsets, self.log_std = (Linear(config.width, count * reals, rng, gain=0.1) for _ in range(2))
        self.linear = Linear(numbers, reals, rng, bias=False, gain=0)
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
