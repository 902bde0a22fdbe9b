"""Where the data can vouch for a step: a few small networks learn it, and agree only near it.

They predict nothing for the model. Its own doubt is of its last layer alone, which serves to flag steps far from the
data, but lets through the many small errors that an agent in training seeks out.
"""

import itertools

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodels.codecs.domain import spread
from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.model.world_model import WorldModel
from worldmodels.training.optimiser import MOMENTUM, Optimiser
from worldmodels.training.torch_state import HAS_BFLOAT16, standard_torch

_MEMBERS, _WIDTH, _DEPTH = 4, 96, 3
_BATCH, _RATE, _RECENCY = 256, 4e-3, 3
_USUAL, _MARGIN = 0.995, 1.5  # a step is doubtful at this many times what this share of the data's steps stay under
_TOLERATED = 0.15  # error, as a share of the spread of all steps; a model that does better may go further out
_FAR = 30.0  # standard deviations; a column that has never varied has almost none
_MOST_COLUMNS, _MEASURED_ROWS = 512, 8000
_LEAST_ROWS = 500  # fewer are learned by heart, and then every other step looks doubtful


class _Ensemble(nn.Module):
    """Networks of one shape, whose products are done together: [members, rows, inputs] to [members, rows, outputs]."""

    def __init__(self, inputs: int, outputs: int, rng: torch.Generator) -> None:
        super().__init__()
        shapes = list(itertools.pairwise([inputs, *[_WIDTH] * _DEPTH, outputs]))
        self.weights = nn.ParameterList(torch.randn(_MEMBERS, m, n, generator=rng) / (2 * m) ** 0.5 for m, n in shapes)
        self.biases = nn.ParameterList(torch.zeros(_MEMBERS, 1, n) for _, n in shapes)

    def forward(self, hidden: Tensor) -> Tensor:
        *layers, (last, last_bias) = zip(self.weights, self.biases, strict=True)
        kind = torch.bfloat16 if HAS_BFLOAT16 else torch.float32
        for weight, bias in layers:
            hidden = F.silu(torch.baddbmm(bias.to(kind), hidden.to(kind), weight.to(kind)))
        return torch.baddbmm(last_bias, hidden.float(), last)


def _error(model: WorldModel, seed: int) -> float:
    """Of a draw of the model's on its own data, as a share of the spread of all steps."""
    obs, action, next_obs = model.experience.examples
    drawn = model.dynamics.sample(obs, action, np.random.default_rng(seed)).next_obs
    obs, next_obs, drawn = map(batches.as_matrix, (obs, next_obs, drawn))
    errors = ((drawn - next_obs) / spread(next_obs - obs)).clip(-_FAR, _FAR)
    return float(np.sqrt(np.square(errors).mean()) + 1e-6)


class Disagreement:
    """Call `learn` with the data, again whenever it has grown, and then ask which steps are `doubtful`."""

    def __init__(self, *, strict: bool = False) -> None:
        """A `strict` one allows no margin beyond the data's own steps."""
        self.strict = strict
        self._optimiser: Optimiser | None = None

    @staticmethod
    def suits(model: WorldModel) -> bool:
        """Worlds of measurements. In a table, a grid or a picture, the model's own `known` is the better guide."""
        if model.experience.transitions < _LEAST_ROWS:
            return False
        obs = model.experience.examples[0]
        has_reals = any(leaf.dtype.kind == "f" and leaf.ndim <= 2 for leaf in batches.leaves(obs))
        return has_reals and model.dynamics.outcomes() is None and batches.as_matrix(obs).shape[1] <= _MOST_COLUMNS

    @standard_torch()
    @torch.enable_grad()
    def learn(self, model: WorldModel, obs: Batch, action: Batch, next_obs: Batch, *, updates: int, seed: int) -> None:
        """Later rows count for more, as they do for a model that is fitted `online`."""
        columns, change = batches.as_matrix((obs, action)), batches.as_matrix(next_obs) - batches.as_matrix(obs)
        self._centre, self._scale = columns.mean(axis=0), spread(columns)
        inputs, targets = (
            self._inputs(obs, action),
            torch.tensor((change - change.mean(axis=0)) / spread(change)).float(),
        )
        rng = torch.Generator().manual_seed(seed)
        self._optimiser = self._optimiser or Optimiser(
            _Ensemble(inputs.shape[1], targets.shape[1], rng), _RATE, MOMENTUM
        )
        weights = 1 + _RECENCY * torch.linspace(0, 1, len(inputs)) ** 4
        drawn = torch.multinomial(weights, updates * _MEMBERS * _BATCH, replacement=True, generator=rng)
        for update, rows in enumerate(drawn.view(updates, _MEMBERS, _BATCH)):
            loss = F.smooth_l1_loss(self._optimiser.network(inputs[rows]), targets[rows], beta=0.3)
            self._optimiser.step(loss, update / updates)
        usual = np.quantile(self._variance(inputs[:: len(inputs) // _MEASURED_ROWS + 1]), _USUAL)
        self._limit = usual if self.strict else usual * (_MARGIN * max(1, _TOLERATED / _error(model, seed))) ** 2

    def doubtful(self, obs: Batch, action: Batch) -> np.ndarray:
        is_doubtful: np.ndarray = self._variance(self._inputs(obs, action)) > self._limit
        return is_doubtful

    def _inputs(self, obs: Batch, action: Batch) -> Tensor:
        return (
            torch.from_numpy((batches.as_matrix((obs, action)) - self._centre) / self._scale).clamp(-_FAR, _FAR).float()
        )

    @torch.no_grad()
    def _variance(self, inputs: Tensor) -> np.ndarray:
        assert self._optimiser is not None
        predicted: Tensor = self._optimiser.network(inputs.expand(_MEMBERS, -1, -1))
        return (predicted - predicted.mean(dim=0)).square().mean(dim=(0, 2)).numpy()
