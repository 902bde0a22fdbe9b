"""Logits for a column of counts, in which options that land near each other share what is learned."""

import torch
from torch import Tensor, nn

from worldmodels.nets.layers import GroupLassoEmbedding, Linear
from worldmodels.nets.signature import OptionValues

_BUMPS = 3


class OrdinalLogits(nn.Module):
    """A few Gaussian bumps over the next value, plus a free logit for each option where the data demands one."""

    carry: Tensor
    offset: Tensor

    def __init__(self, landings: OptionValues, numbers: int, width: int, rng: torch.Generator) -> None:
        super().__init__()
        self.number = landings.number
        for name in ("carry", "offset"):
            self.register_buffer(name, torch.tensor(getattr(landings, name)).float(), persistent=False)
        self.bumps, self.linear = Linear(width, 3 * _BUMPS, rng, gain=0.1), Linear(numbers, 1, rng, gain=0)
        self.free = GroupLassoEmbedding(1, len(self.carry), width)
        self.bias = nn.Parameter(torch.zeros(len(self.carry)))
        with torch.no_grad():
            self.bumps.bias[:_BUMPS] = torch.linspace(-0.3, 0.3, _BUMPS)

    def forward(self, features: Tensor, numbers: Tensor) -> Tensor:
        positions = self.offset + self.carry * numbers[:, self.number : self.number + 1]
        bumps = self.bumps(features).view(len(features), 3, _BUMPS, 1)
        means, log_std, logits = bumps[:, 0] + self.linear(numbers)[..., None], bumps[:, 1].clamp(-7, 3), bumps[:, 2]
        z = (positions[:, None] - means) / log_std.exp()
        smooth: Tensor = (logits - log_std - 0.5 * z * z).logsumexp(dim=1)
        return smooth + features @ self.free.weight[0].T + self.bias
