"""The next values of scalar columns as a network's choices, and back. All batches here are float64."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from worldmodels.storage.manifest import stored


class Options(NamedTuple):
    """The ways in which a column moves: next = carry * now + centre + scale * real. With no scale, one is exact."""

    carry: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    reach: np.ndarray  # the longest jump that an exact option may make


@stored("columns")
@dataclass(frozen=True, eq=False)
class ColumnCodec:
    """Each column takes one of its options, or is derived from other values by a linear formula.

    Throughout, `now` holds the columns' present values, followed by any other inputs.
    """

    counts: np.ndarray  # how many options each column has; they follow each other in the next four arrays
    carry: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    reach: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray
    derived: np.ndarray  # the columns that have a formula, as copies in a history do
    formulas: np.ndarray  # (inputs + columns + 1, derived): the weights of `now`, of the next values, and of 1

    def options(self, column: int) -> Options:
        rows = slice(self._first[column], self._first[column] + self.counts[column])
        return Options(self.carry[rows], self.centre[rows], self.scale[rows], self.reach[rows])

    @cached_property
    def choice_columns(self) -> list[int]:
        """Those for which a network has to pick an option."""
        return np.flatnonzero(self.counts > 1).tolist()  # type: ignore[no-any-return]

    @cached_property
    def real_columns(self) -> list[int]:
        """Those for which it has to draw a real value."""
        return np.unique(np.repeat(np.arange(len(self.counts)), self.counts)[self.scale > 0]).tolist()  # type: ignore[no-any-return]

    def allowed(self, now: Tensor) -> list[Tensor]:
        """For each choice, the options that stay in the space and within reach, with one for each next value."""
        masks = []
        for column in self.choice_columns:
            carry, centre, scale, reach = map(torch.from_numpy, self.options(column))
            value, is_step = now[:, column : column + 1], (scale == 0) & (carry != 0)
            landings = carry * value + centre
            mask = (landings >= self.low[column]) & (landings <= self.high[column])
            mask = mask & ((landings - value).abs() <= reach)
            if is_step.any() and not is_step.all():
                mask = mask & (is_step | (landings[:, :, None] != (value + centre[is_step])[:, None]).all(dim=2))
            mask = mask | (scale > 0)
            masks.append(mask | ~mask.any(dim=1, keepdim=True))
        return masks

    def encode(self, now: Tensor, after: Tensor, allowed: list[Tensor]) -> tuple[list[Tensor], Tensor, Tensor]:
        """Each choice's option, the standardised reals, and the rows that those reproduce."""
        picks = []
        for column, mask in zip(self.choice_columns, allowed, strict=True):
            carry, centre, scale, _ = map(torch.from_numpy, self.options(column))
            exact = mask & (scale == 0) & (carry * now[:, column, None] + centre == after[:, column, None])
            picks.append((2 * exact.byte() + (scale > 0)).argmax(dim=1))
        carry, centre, scale = self._picked(picks)
        residuals = torch.where(scale > 0, (after - carry * now[:, : len(self.counts)] - centre) / scale, 0.0)
        reals = residuals[:, self.real_columns].float()
        return picks, reals, ((self.decode(now, picks, reals) == after) | (scale > 0)).all(dim=1)

    def decode(self, now: Tensor, picks: list[Tensor], reals: Tensor) -> Tensor:
        carry, centre, scale = self._picked(picks)
        after = carry * now[:, : len(self.counts)] + centre
        if self.real_columns:
            after = after + scale * reals.double()[:, self._places(self.real_columns, others=0)]
        after = self._legal(after)
        if len(self.derived):
            formulas = torch.from_numpy(self.formulas)
            values = torch.addmm(formulas[-1], torch.cat([now, after], dim=1), formulas[:-1])
            places = self._places(self.derived, others=len(self.derived) + np.arange(len(self.counts)))
            after = self._legal(torch.cat([values, after], dim=1)[:, places])
        return after

    def log_jacobian(self, picks: list[Tensor]) -> Tensor:
        """What turns a log-density over standardised reals into one in the columns' own units."""
        scale = self._picked(picks)[2]
        return -torch.where(scale > 0, scale, 1.0).log().sum(dim=-1)

    def _picked(self, picks: list[Tensor]) -> list[Tensor]:
        """The carry, centre and scale of each column's option: [N, columns], or [columns] where there is no choice."""
        index = torch.from_numpy(self._first)
        if picks:
            index = index + F.pad(torch.stack(picks, dim=1), (0, 1))[:, self._places(self.choice_columns, len(picks))]
        return [torch.from_numpy(values)[index] for values in (self.carry, self.centre, self.scale)]

    def _legal(self, values: Tensor) -> Tensor:
        if self.whole.any():
            values = torch.where(torch.from_numpy(self.whole), values.round(), values)
        return torch.minimum(torch.maximum(values, torch.from_numpy(self.low)), torch.from_numpy(self.high))

    def _places(self, columns: list[int] | np.ndarray, others: int | np.ndarray) -> Tensor:
        """For each column, its place among `columns`, or else `others`."""
        places = np.zeros(len(self.counts), np.int64) + others
        places[columns] = np.arange(len(columns))
        return torch.from_numpy(places)

    @cached_property
    def _first(self) -> np.ndarray:
        first: np.ndarray = self.counts.cumsum() - self.counts
        return first
