"""A network's epistemic uncertainty: a Gaussian posterior over its last layers (a Laplace approximation).

It serves in place of an ensemble, and costs one product to consult and no training.
"""

import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from worldmodels.nets.generator import Generator
from worldmodels.nets.ordinal import OrdinalLogits
from worldmodels.nets.signature import Condition
from worldmodels.storage.manifest import stored
from worldmodels.training.examples import Examples, take

_ROWS = 20_000
_LEAST_NOISE = 0.01  # of a step's spread; a network is not taken to be more exact than this
_UNUSUAL, _BEYOND = 0.99, 10.0


@stored("posterior")
@dataclass(frozen=True, eq=False)
class Posterior:
    root: np.ndarray  # (width, width): a square root of the weights' covariance, for noise of 1
    noise: np.ndarray  # of each real value
    unusual: float  # the leverage that 1 in 100 of the data's steps exceeds
    limit: float  # the leverage beyond which a step is unknown

    @classmethod
    def fit(cls, generator: Generator, examples: Examples) -> Self | None:
        """None for a generator that only moves tiles, whose last layer sees a site and not the whole step."""
        if not (generator.signature.options or generator.signature.reals):
            return None
        rows = torch.arange(0, len(examples.train), len(examples.train) // _ROWS + 1)
        condition, choices = take(examples.rows, rows)
        features, mask = generator.features(condition).double(), generator.real_mask(choices.picks)
        errors = (choices.reals - generator.mean_reals(condition, choices)) * mask
        noise = errors.square().mean(dim=0).sqrt().clamp_min(_LEAST_NOISE)
        variance = float(noise.square().mean()) if len(noise) else 1.0
        weights = examples.train[rows] + examples.held_out[rows]
        weights = weights * examples.count / weights.sum()
        # The prior on each weight is N(0, 1), which is the size that they have after training.
        values, vectors = torch.linalg.eigh(features.T @ (features * weights[:, None]))
        root = vectors / (values.clamp_min(0) + variance).sqrt()
        leverage = (features @ root).square().sum(dim=1)
        # As if each row had been left out, since new steps are.
        leverage = leverage / (1 - leverage.clamp_max(0.99))
        order = leverage.argsort()
        unusual = leverage[order][torch.searchsorted(weights[order].cumsum(dim=0), _UNUSUAL * weights.sum())]
        # A step is unknown where the doubt about its mean exceeds the spread of all steps, and all the data's doubt.
        limit = max(1 / variance, _BEYOND * float(leverage.max()))
        return cls(root.float().numpy(), noise.numpy(), float(unusual), limit)

    def leverage(self, generator: Generator, condition: Condition) -> Tensor:
        """[B]: the variance of a prediction over the posterior, in units of the noise's."""
        whitened = generator.features(condition) @ torch.from_numpy(self.root)
        return (whitened * whitened).sum(dim=1)

    def draw(self, generator: Generator, rng: np.random.Generator) -> Generator:
        """Another network that would explain the data about as well."""

        def shifts(scales: np.ndarray) -> Tensor:
            return torch.from_numpy((self.root @ rng.standard_normal((len(self.root), len(scales))) * scales).T).float()

        other = copy.deepcopy(generator)
        if other.mixture is not None:
            other.mixture.offsets.weight += shifts(self.noise).repeat(other.config.components, 1)
        for name, layer in other.option_logits.items():
            weight: Any = layer.free.weight[0] if isinstance(layer, OrdinalLogits) else layer.weight
            weight += shifts(np.full(len(other.signature.options[name]), np.sqrt(2)))  # as for an even coin
        return other
