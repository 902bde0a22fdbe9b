"""A mixture of Gaussians over a step's real values."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodels.nets.config import Calibration, GeneratorConfig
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

    def calibrated(self, calibration: Calibration) -> Mixture:
        origin, share, gain = map(torch.tensor, (calibration.origin, calibration.mean_share, calibration.spread_gain))
        mean = self.overall_mean
        linear = origin + share * (mean - origin) + gain * (self.linear - mean)
        return Mixture(self.logits, gain * self.offsets, self.log_std + gain.log(), linear)

    def component(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the spread, [N, reals], of one component [N] in each row."""
        picked = torch.arange(len(index)) * self.logits.shape[1] + index
        offset, log_std = (values.flatten(0, 1)[picked] for values in (self.offsets, self.log_std))
        return self.linear + offset, log_std.exp()


class MixtureHead(nn.Module):
    """Means and spreads follow the input. The correlation within a component is one matrix for all."""

    def __init__(self, numbers: int, reals: int, config: GeneratorConfig, rng: torch.Generator) -> None:
        super().__init__()
        self.config, count = config, config.components
        self.logits = Linear(config.width, count, rng, gain=0.1)
        self.offsets, self.log_std = (Linear(config.width, count * reals, rng, gain=0.1) for _ in range(2))
        self.linear = Linear(numbers, reals, rng, bias=False, gain=0)
        self.correlation = nn.Parameter(torch.zeros(reals, reals))
        with torch.no_grad():  # components that start apart and narrow can settle on different modes
            ranks = torch.rand(count, reals, generator=rng).argsort(dim=0)
            self.offsets.bias[:] = ((ranks - (count - 1) / 2) * 3.5 / count).flatten()
            self.log_std.bias[:] = 1.75

    def forward(self, features: Tensor, numbers: Tensor) -> Mixture:
        config, shape = self.config, (len(features), self.config.components, -1)
        least, most = config.log_std_range
        log_std = least + (most - least) * (config.log_std_gain * self.log_std(features)).sigmoid()
        logits = config.logit_gain * self.logits(features)
        mixture = Mixture(logits, self.offsets(features).view(shape), log_std.view(shape), self.linear(numbers))
        return mixture if config.calibration is None else mixture.calibrated(config.calibration)

    @property
    def cholesky(self) -> Tensor:
        """The correlation matrix's factor. The sinh brings a correlation of 0.99 within reach of small steps."""
        rows = (self.config.correlation_gain * self.correlation).clamp(-6, 6).sinh().tril(-1)
        return F.normalize(rows + torch.eye(len(rows), device=rows.device), dim=1)
