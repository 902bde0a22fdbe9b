"""Adam on a cosine schedule, with a state that can be stored."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

MOMENTUM, NO_MOMENTUM = (0.9, 0.99), (0.0, 0.99)
_WARM_UP = 0.02  # of the schedule


class Optimiser:
    """After each step it calls `shrink(rate, shrinkage)` on the layers of `network` that have such a method."""

    def __init__(
        self, network: nn.Module, rate: float, betas: tuple[float, float], *, shrinkage: float = 0.0, decay: bool = True
    ) -> None:
        self.network, self.rate, self.shrinkage, self.decay = network, rate, shrinkage, decay
        self._parameters = {name: tensor for name, tensor in network.named_parameters() if tensor.requires_grad}
        self._adam = torch.optim.Adam(self._parameters.values(), rate, betas, fused=True)
        self._shrinks = [shrink for layer in network.modules() if (shrink := getattr(layer, "shrink", None))]

    def step(self, loss: Tensor, progress: float) -> None:
        """`progress` runs from 0 to 1 over the schedule."""
        rate = self.rate
        if self.decay:
            rate *= min(1.0, 0.1 + progress / _WARM_UP) * (1 + math.cos(math.pi * progress)) / 2
        self._adam.param_groups[0]["lr"] = rate
        self._adam.zero_grad()
        loss.backward(inputs=list(self._parameters.values()))
        self._adam.step()
        for shrink in self._shrinks if self.shrinkage else ():
            shrink(rate, self.shrinkage)

    def moments(self) -> dict[str, Tensor]:
        """Adam's step count and running means, as "parameter/moment"."""
        state = self._adam.state
        return {f"{name}/{key}": value for name, p in self._parameters.items() for key, value in state[p].items()}

    def load_moments(self, moments: Mapping[str, Tensor]) -> None:
        """A parameter that is new, or has changed its shape, starts afresh."""
        for name, parameter in self._parameters.items():
            if f"{name}/step" in moments and moments[f"{name}/exp_avg"].shape == parameter.shape:
                keys = "step", "exp_avg", "exp_avg_sq"
                self._adam.state[parameter] = {key: moments[f"{name}/{key}"].to(parameter.device) for key in keys}
