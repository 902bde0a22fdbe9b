"""What a network is given and what it decides, and the sizes of both: all that it knows of the world."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class Condition(NamedTuple):
    """An observation and an action, as tensors with the batch axis first."""

    cells: Tensor  # [B, cells]: the token of each cell of a grid
    sites: Tensor  # [B, S]: the cells at which a move may be anchored, padded with cells that allow none
    tokens: list[Tensor]  # one [B] for each few-valued column
    numbers: Tensor  # [B, numbers], standardised
    allowed: list[Tensor]  # one [B, options] mask for each column that has a choice; none if all are allowed


class OutcomeChoices(NamedTuple):
    """What happens in one step."""

    moves: Tensor  # [B, S]: the move made at each site, or 0
    picks: list[Tensor]  # one [B] option for each column that has a choice
    reals: Tensor  # [B, reals], standardised; 0 where the option picked is exact


class GridSignature(NamedTuple):
    shape: tuple[int, int]
    tiles: int
    single: bool  # whether a step makes at most one move
    edits: np.ndarray  # rows of (move, rows down, columns right, old token, new token)

    @property
    def moves(self) -> int:
        """How many there are, leaving a cell alone included."""
        return int(self.edits[:, 0].max(initial=0)) + 1


class OptionValues(NamedTuple):
    """Where each option of an ordered column leads, in standard units: offset + carry * numbers[number]."""

    number: int
    carry: np.ndarray
    offset: np.ndarray


class Signature(NamedTuple):
    """Inputs and outputs are named, so that a continued network can tell which of its weights still apply."""

    cells: int
    tiles: int
    vocabularies: dict[str, int]  # the size of each token's vocabulary
    numbers: list[str]
    grid: GridSignature | None
    options: dict[str, np.ndarray]  # for each column that has a choice, which of its options take a real value
    reals: list[str]
    ordered: dict[str, OptionValues]  # those among `options` that are counts and not ids
