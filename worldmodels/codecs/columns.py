"""The next values of scalar columns as a network's choices, and back. All batches here are float64."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from worldmodels.storage.manifest import stored


class ColumnOption(NamedTuple):
    """The ways in which a column moves, one entry each: next = carry * now + centre + scale * real.

    With no scale, an option is exact. With a knee, that sum is taken over asinh(value / knee), which is linear
    near 0 and logarithmic beyond the knee, so that a long tail becomes a short one.
    """

    carry: Any
    centre: Any
    scale: Any
    knee: Any = 0.0
    least: Any = -np.inf  # the limits of centre + scale * real, which keep separate modes apart
    most: Any = np.inf
    reach: Any = np.inf  # the longest jump that an exact option may make


@stored("formulas")
@dataclass(frozen=True, eq=False)
class LinearFormulas:
    """Columns that are a linear function of the inputs and the other next values: copies, clocks, conserved sums."""

    columns: np.ndarray
    weights: np.ndarray  # (inputs + all columns + 1, columns): of the inputs, of the next values, and of 1
    tolerance: np.ndarray  # how far a possible value may be from its formula


@stored("columns")
@dataclass(frozen=True, eq=False)
class ColumnCodec:
    """Each column takes one of its options, or follows its formula, and is then made legal.

    Throughout, `now` holds the columns' present values, followed by any other inputs.
    """

    counts: np.ndarray  # how many options each column has
    table: np.ndarray  # (the fields of `ColumnOption`, the options of all columns in turn)
    low: np.ndarray
    high: np.ndarray
    wraps: np.ndarray  # whether a column that leaves at one bound comes back at the other, as an angle does
    ticks: np.ndarray  # how many values lie in one unit: 1 for whole numbers, 100 for cents, 0 for any number
    ordered: np.ndarray  # whether options that land near each other are alike, as counts are and ids are not
    formulas: LinearFormulas

    def options(self, column: int) -> ColumnOption:
        return ColumnOption(*self.table[:, self._first[column] : self._first[column] + self.counts[column]])

    @cached_property
    def choice_columns(self) -> list[int]:
        """Those for which a network has to pick an option."""
        return [column for column, count in enumerate(self.counts) if count > 1]

    @cached_property
    def real_columns(self) -> list[int]:
        """Those for which it has to draw a real value."""
        return [column for column in range(len(self.counts)) if self.options(column).scale.any()]

    def allowed(self, now: Tensor) -> list[Tensor]:
        """For each choice, the options that stay in bounds and within reach, with one for each next value."""
        masks = []
        for column in self.choice_columns:
            options, value = ColumnOption(*map(torch.from_numpy, self.options(column))), now[:, column : column + 1]
            is_step, landings = (options.scale == 0) & (options.carry != 0), options.carry * value + options.centre
            mask = (landings >= self.low[column]) & (landings <= self.high[column])
            mask = mask & ((landings - value).abs() <= options.reach)
            if is_step.any() and not is_step.all():
                by_step = value + options.centre[is_step]
                mask = mask & (is_step | (landings[:, :, None] != by_step[:, None]).all(dim=2))
            mask = mask | (options.scale > 0)
            masks.append(mask | ~mask.any(dim=1, keepdim=True))
        return masks

    def encode(self, now: Tensor, after: Tensor, allowed: list[Tensor]) -> tuple[list[Tensor], Tensor, Tensor]:
        """Each choice's option, the standardised reals, and the rows that can be produced."""
        picks = []
        for column, mask in zip(self.choice_columns, allowed, strict=True):
            options = ColumnOption(*map(torch.from_numpy, self.options(column)))
            start, end = now[:, column, None], after[:, column, None]
            cost = torch.where(mask & (options.carry * start + options.centre == end), -1.0, torch.inf)
            if options.scale.any():
                residual = self._residual(options, start, end, [column])
                outside = (residual - residual.clamp(options.least, options.most)).abs()
                cost = torch.where(options.scale > 0, (outside > 0) * 1e9 + outside, cost)
            picks.append(cost.argmin(dim=1))
        options, start = self._picked(picks), now[:, : len(self.counts)]
        reals = (self._residual(options, start, after, slice(None)) - options.centre) / options.scale
        reals = torch.where(options.scale > 0, reals, 0.0)[:, self.real_columns].float()
        possible = (options.scale > 0) | (self.legal(options.carry * start + options.centre) == after)
        error = (self._by_formula(now, after) - after)[:, self.formulas.columns].abs()
        possible[:, self.formulas.columns] = error <= torch.from_numpy(self.formulas.tolerance)
        return picks, reals, possible.all(dim=1)

    def decode(self, now: Tensor, picks: list[Tensor], reals: Tensor) -> Tensor:
        options, start = self._picked(picks), now[:, : len(self.counts)]
        residual = options.centre
        if self.real_columns:
            residual = residual + options.scale * (reals.double() @ self._identity[self.real_columns])
        if np.isfinite([self._all.least, self._all.most]).any():
            residual = _clamp(residual, options.least, options.most)
        after = options.carry * start + residual
        if self._all.knee.any():
            compressed = options.carry * _compressed(start, options.knee) + residual
            after = torch.where(options.knee > 0, options.knee * compressed.float().sinh().double(), after)
        return self._with_formulas(now, self.legal(after))

    def log_jacobian(self, picks: list[Tensor], after: Tensor) -> Tensor:
        """What turns a log-density over standardised reals into one in the columns' own units."""
        options = self._picked(picks)
        stretch = options.scale * torch.where(options.knee > 0, torch.hypot(after, options.knee), 1.0)
        return -torch.where(options.scale > 0, stretch, 1.0).log().sum(dim=1)

    def _residual(self, options: ColumnOption, start: Tensor, end: Tensor, columns: Any) -> Tensor:
        residual = _compressed(end, options.knee) - options.carry * _compressed(start, options.knee)
        period = torch.from_numpy(self._periods[columns])
        return torch.where(period > 0, residual - period * ((residual - options.centre) / period).round(), residual)

    def _with_formulas(self, now: Tensor, after: Tensor) -> Tensor:
        if not len(derived := self.formulas.columns):
            return after
        values = self._by_formula(now, after)
        if self._repairs.any():  # what a bound cuts off one tank of a conserved sum goes back to the other
            excess = _clamp(values, torch.from_numpy(self.low), torch.from_numpy(self.high)) - values
            values = values + excess[:, torch.from_numpy(derived)] @ torch.from_numpy(self._repairs)
        return self.legal(values)

    def _by_formula(self, now: Tensor, after: Tensor) -> Tensor:
        """`after`, with each formula's result in its column."""
        weights = self._formula_weights
        return torch.addmm(weights[-1], torch.cat([now, after], dim=1), weights[:-1])

    def _picked(self, picks: list[Tensor]) -> ColumnOption:
        """Each column's option: [N, columns], or [columns] where there is no choice."""
        index = torch.from_numpy(self._first)
        if picks:
            places = torch.full(index.shape, len(picks))
            places[self.choice_columns] = torch.arange(len(picks))
            index = index + F.pad(torch.stack(picks, dim=1), (0, 1))[:, places]
        # A field that is the same for all of a column's options needs no look-up.
        same = (self.table == self.table[:, self._first.repeat(self.counts)]).all(axis=1)
        fields = zip(map(torch.from_numpy, self.table), same, strict=True)
        return ColumnOption(*(field[torch.from_numpy(self._first) if fixed else index] for field, fixed in fields))

    def legal(self, values: Tensor) -> Tensor:
        low, high, ticks = map(torch.from_numpy, (self.low, self.high, self.ticks))
        if self.ticks.any():
            values = torch.where(ticks > 0, (values * ticks).round() / ticks, values)
        if self.wraps.any():
            turns = ((values - low) / (high - low)).floor()
            values = torch.where(torch.from_numpy(self.wraps), values - turns * (high - low), values)
        return _clamp(values, low, high)

    @cached_property
    def _identity(self) -> Tensor:
        return torch.from_numpy(np.eye(len(self.counts)))

    @cached_property
    def _formula_weights(self) -> Tensor:
        """Those of all columns, where one with no formula is simply itself."""
        rows, count = len(self.formulas.weights), len(self.counts)
        weights = np.eye(rows, count, 1 + count - rows)
        weights[:, self.formulas.columns] = self.formulas.weights
        return torch.from_numpy(weights)

    @cached_property
    def _all(self) -> ColumnOption:
        return ColumnOption(*self.table)

    @cached_property
    def _first(self) -> np.ndarray:
        first: np.ndarray = self.counts.cumsum() - self.counts
        return first

    @cached_property
    def _periods(self) -> np.ndarray:
        return np.where(self.wraps, self.high, 0) - np.where(self.wraps, self.low, 0)

    @cached_property
    def _repairs(self) -> np.ndarray:
        """(formulas, columns): the change of the last next value in each formula that raises its result by 1."""
        slopes = self.formulas.weights[-1 - len(self.counts) : -1].T
        repairs = np.zeros_like(slopes)
        for row, column in enumerate(self.formulas.columns):
            if slopes[row].any() and np.abs([self.low[column], self.high[column]]).min() < 1e30:
                last = np.flatnonzero(slopes[row])[-1]
                repairs[row, last] = 1 / slopes[row, last]
        return repairs


def _compressed(values: Tensor, knee: Tensor) -> Tensor:
    return torch.where(knee > 0, (values / knee).float().asinh().double(), values)


def _clamp(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(values, low), high)
