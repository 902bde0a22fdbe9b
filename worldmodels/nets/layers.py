"""Basic layers. They draw their first weights from the generator passed in, and never from torch's global one."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodels.nets.signature import Condition, Signature

# How much evidence an input needs: little for a cell's neighbours and for the action, more the further off it is.
NEAR_PENALTY, MIDDLE_PENALTY, FAR_PENALTY = 0.1, 2.0, 3.0
FORBIDDEN = -1e4  # a logit whose probability is exactly 0 and whose gradients stay finite
_FEW_VALUES = 10
_MOST_SHRINKAGE = 0.5  # Adam's steps never exceed about 1, so more would silence real inputs too


class Linear(nn.Linear):
    """`nn.Linear` with its usual initial weights, times `gain`."""

    def __init__(self, inputs: int, outputs: int, rng: torch.Generator, *, bias: bool = True, gain: float = 1) -> None:
        super().__init__(inputs, outputs, bias)
        bound = gain / math.sqrt(inputs)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound, generator=rng)

    def reset_parameters(self) -> None:
        """Left to `__init__`, which has the generator."""


def embedding(values: int, width: int, rng: torch.Generator, *, std: float = 1, padding: bool = False) -> nn.Module:
    """With `padding`, the vector of value 0 is always zero."""
    weight = std * torch.randn(values, width, generator=rng)
    weight[: int(padding)] = 0
    layer: nn.Module = nn.Embedding.from_pretrained(weight, freeze=False, padding_idx=0 if padding else None)
    return layer


def mlp(width: int, depth: int, rng: torch.Generator) -> nn.Sequential:
    """`depth` hidden layers after a first one that the caller has summed up. SiLU, since critics are differentiated."""
    return nn.Sequential(nn.SiLU(), *(layer for _ in range(depth) for layer in (Linear(width, width, rng), nn.SiLU())))


def one_hot(tokens: Tensor, values: int) -> Tensor:
    """[..., inputs] to float [..., inputs * values]."""
    return F.embedding(tokens, torch.eye(values, device=tokens.device)).flatten(-2)


class GroupLassoEmbedding(nn.Module):
    """A vector for each value of each discrete input, [inputs, values, width].

    It starts at zero and training shrinks its vectors, so an input has an effect only where the data shows one.
    `penalty`, for all inputs or for each, scales how much evidence that takes.
    """

    penalty: Tensor

    def __init__(self, inputs: int, values: int, width: int, penalty: float | list[float] = 1.0) -> None:
        super().__init__()
        self.register_buffer("penalty", torch.tensor(penalty).reshape(-1, 1, 1), persistent=False)
        self.weight = nn.Parameter(torch.zeros(inputs, values, width))

    def forward(self, one_hot: Tensor) -> Tensor:
        """[..., inputs * values] to the sum of the marked vectors."""
        return one_hot @ self.weight.flatten(0, 1)

    def lookup(self, tokens: Tensor) -> Tensor:
        """The same for a single input, given as indices."""
        return F.embedding(tokens, self.weight[0])

    @torch.no_grad()
    def shrink(self, rate: float, shrinkage: float) -> None:
        """The proximal step.

        Adam's steps have a size near 1 where gradients agree and near sqrt(batch / rows) where they are only the
        data's own noise. A shrinkage of a few times that size is a running significance test of each input.
        """
        size = self.weight.norm(dim=2, keepdim=True) / math.sqrt(self.weight.shape[2])
        step = rate * (shrinkage * self.penalty).clamp_max(_MOST_SHRINKAGE)
        self.weight.mul_((1 - step / size.clamp_min(1e-12)).clamp_min(0))


class ConditionEncoder(nn.Module):
    """A whole condition as one vector."""

    def __init__(self, signature: Signature, width: int, rng: torch.Generator) -> None:
        super().__init__()
        self.tiles = signature.tiles
        self.numbers = Linear(len(signature.numbers), width, rng)
        self.tokens = nn.ModuleDict()
        for name, values in signature.vocabularies.items():
            self.tokens[name] = GroupLassoEmbedding(1, values, width, NEAR_PENALTY if values <= _FEW_VALUES else 1.0)
        penalty = FAR_PENALTY if signature.grid else 1.0  # with moves, sites read the grid and this is a last resort
        self.cells = GroupLassoEmbedding(signature.cells, signature.tiles, width, penalty) if signature.cells else None

    def forward(self, condition: Condition) -> Tensor:
        hidden: Tensor = self.numbers(condition.numbers)
        for layer, tokens in zip(self.tokens.values(), condition.tokens, strict=True):
            hidden = hidden + layer.lookup(tokens)  # type: ignore[operator]
        return hidden if self.cells is None else hidden + self.cells(one_hot(condition.cells.long(), self.tiles))
