"""What a step of a model costs, reckoned from its shape. A clock would make a planner's seeded choices vary."""

from typing import NamedTuple

from torch import nn

from worldmodels.nets.generator import Generator

# Microseconds on one laptop core, fitted to timings of models of many shapes.
_ROLLOUT, _LOOKUP = 35.0, 0.08  # a call of the rollout, and a row of a table
_COMPILED_PASS, _TORCH_PASS = 12.0, 400.0  # of one network, for any number of rows
_CARRY, _TORCH_ROW = 0.5, 15  # each choice carries on those before it; a row in torch, over one that is compiled
_PRODUCT, _UNIT = 2e-5, 1e-3  # for each row: one weight, and one hidden unit


class StepCost(NamedTuple):
    """In microseconds."""

    call: float
    row: float

    def of(self, rows: int) -> float:
        return self.call + rows * self.row


TABLE_COST = StepCost(_ROLLOUT, _LOOKUP)
FILTER_COST = StepCost(100.0, 1.0)  # what a memory adds


def network_cost(generators: list[Generator], *, sites: int, compiled: bool) -> StepCost:
    """A generator's body runs once for each choice that it makes, and its moves once for each site."""
    passes, row = 0, _LOOKUP
    for generator in generators:
        choices = len(generator.signature.options) + bool(generator.mixture) + 1
        passes += choices + sites * bool(generator.moves)
        row += _row_cost(generator) + 2 * (choices - 1) * _row_cost(generator.body)
        row += (sites - 1) * _row_cost(generator.moves) if generator.moves else 0
    call = _ROLLOUT + passes * (_COMPILED_PASS + _CARRY * passes if compiled else _TORCH_PASS)
    return StepCost(call, row * (1 if compiled else _TORCH_ROW))


def _row_cost(network: nn.Module) -> float:
    units = sum(layer.out_features for layer in network.modules() if isinstance(layer, nn.Linear))
    return _PRODUCT * sum(weight.numel() for weight in network.parameters()) + _UNIT * units
