"""Scalar columns as network outputs. All batches here are float64."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from worldmodels.encoding.columns import Domain, extended, rescaled, spread
from worldmodels.encoding.options import Options, find_options
from worldmodels.storage.container import record


@record
@dataclass(frozen=True)
class Changes:
    """Columns as network outputs. One that is in none of `options`, `free` and `copies` never changes.

    Throughout, `now` holds the columns' present values, followed by any other inputs.
    """

    copies: dict[int, int]  # columns that always take the present value of another input, as in a history
    options: dict[int, Options]
    free: np.ndarray  # the columns that take real values: next = carry * now + centre + scale * real
    carry: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray

    @classmethod
    def fit(cls, now: np.ndarray | None, after: np.ndarray, domain: Domain, previous: "Changes | None") -> Self:
        """`now` is None for columns with no earlier value, such as the reward."""
        before = np.zeros_like(after) if now is None else now[:, : after.shape[1]]
        copies = {} if now is None else _find_copies(now, after)
        whole = ((after == np.rint(after)) & (before == np.rint(before))).all(axis=0) & ~domain.smooth
        options, free, units = {}, [], []
        for index, (start, end) in enumerate(zip(before.T, after.T, strict=True)):
            if index in copies:
                continue
            found = find_options(None if now is None else start, end, whole[index], Domain(*(d[index] for d in domain)))
            old = previous.options.get(index) if previous else None
            if old is not None and old.free == found.free:
                found = replace(
                    found, steps=extended(old.steps, found.steps), values=extended(old.values, found.values)
                )
            unchanging = not found.free and found.steps.tolist() == [0] and not len(found.values)
            if len(found) > found.free and not unchanging:
                options[index] = found
            if found.free:
                rows = ~(np.isin(end - start, found.steps) | np.isin(end, found.values))
                free.append(index)
                units.append(_units_of(start[rows], end[rows]) if rows.any() else (0.0, 0.0, 1.0))
                if previous and index in previous.free:
                    at = previous.free.tolist().index(index)
                    if units[-1][2] < 10 * previous.scale[at]:
                        units[-1] = previous.carry[at], previous.centre[at], previous.scale[at]
        carry, centre, scale = np.array(units, np.float64).reshape(-1, 3).T.copy()
        return cls(copies, options, np.array(free, np.int64), carry, centre, scale, domain.low, domain.high, whole)

    @cached_property
    def choices(self) -> dict[int, Options]:
        """The columns for which a network has to pick an option."""
        return {index: options for index, options in self.options.items() if len(options) > 1}

    def allowed(self, now: Tensor) -> list[Tensor]:
        return [
            options.allowed(now[:, i : i + 1], float(self.low[i]), float(self.high[i]))
            for i, options in self.choices.items()
        ]

    def encode(self, now: Tensor, after: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """Each choice's option, the standardised reals (0 where an option applies), and which rows can be produced."""
        free, carry, centre, scale = self._tensors[:4]
        picks = [
            (options.landings(now[:, index, None]) == after[:, index, None]).byte().argmax(dim=1)
            for index, options in self.choices.items()
        ]
        reals = ((after[:, free] - carry * now[:, free] - centre) / scale).float()
        reals = self.masked(reals, picks)
        exact = self.decode(now, picks, reals) == after
        exact[:, free] = True
        return picks, reals, exact.all(dim=1)

    def decode(self, now: Tensor, picks: list[Tensor], reals: Tensor) -> Tensor:
        free, carry, centre, scale, low, high, whole, sources = self._tensors
        count, picked = len(self.low), dict(zip(self.choices, picks, strict=True))
        if len(self.free):
            moved = rescaled(reals.double(), torch.zeros_like(centre), scale, centre)
            carried = now[:, :count] if len(self.free) == count else now[:, free]
            moved = moved + (carried if self.carry.all() else carry * carried)
            after = moved if len(self.free) == count else torch.cat([now, moved], dim=1)[:, sources]
        else:
            after = now[:, sources]
        for index, options in self.options.items():
            landing = options.landings(now[:, index : index + 1])
            landing = landing.gather(1, picked[index][:, None]) if index in picked else landing
            applies = torch.tensor(np.arange(count) == index)
            after = torch.where(applies & (picked[index] != 0)[:, None] if options.free else applies, landing, after)
        if self.whole[self.free].any():
            after = torch.where(whole, after.round(), after)
        return torch.minimum(torch.maximum(after, low), high) if np.isfinite([self.low, self.high]).any() else after

    def decode_absolute(self, picks: list[Tensor], reals: Tensor) -> Tensor:
        """`decode` for columns that were fitted with no present value."""
        if len(self.free) or not picks:
            return self.decode(torch.zeros(reals.shape[0], len(self.low), dtype=torch.float64), picks, reals)
        # Only set values: one lookup does it.
        values = [options.values for options in self.options.values()]
        table = torch.tensor(np.stack(np.meshgrid(*values, indexing="ij"), axis=-1).reshape(-1, len(values)))
        index = picks[0]
        for pick, options in list(zip(picks, self.choices.values(), strict=True))[1:]:
            index = index * len(options) + pick
        return table[index]

    def masked(self, reals: Tensor, picks: list[Tensor]) -> Tensor:
        """`reals` with 0 wherever an option took the real value's place."""
        for (index, options), pick in zip(self.choices.items(), picks, strict=True):
            if options.free:
                place = torch.tensor(self.free == index, device=reals.device)
                reals = torch.where((pick != 0)[:, None] & place, 0.0, reals)
        return reals

    @cached_property
    def _tensors(self) -> list[Tensor]:
        # Where each column's next value comes from: an input, or, counted from the end, a new real value.
        sources = np.array([self.copies.get(index, index) for index in range(len(self.low))], np.int64)
        sources[self.free] = np.arange(-len(self.free), 0)
        arrays = self.free, self.carry, self.centre, self.scale, self.low, self.high, self.whole, sources
        return list(map(torch.tensor, arrays))


def _find_copies(now: np.ndarray, after: np.ndarray) -> dict[int, int]:
    rows = slice(None, None, len(now) // 64 + 1)
    sources: dict[bytes, list[int]] = {}
    for index, column in enumerate(now[rows].T):
        sources.setdefault(column.tobytes(), []).append(index)
    copies: dict[int, int] = {}
    for index, column in enumerate(after.T) if len(now) >= 20 else ():
        candidates = sources.get(column[rows].tobytes(), [])
        if candidates and column.min() < column.max() and not np.array_equal(column, now[:, index]):
            copies.update((index, source) for source in candidates if np.array_equal(column, now[:, source]))
    return copies


def _units_of(now: np.ndarray, after: np.ndarray) -> tuple[float, float, float]:
    """Model the change or the value itself, whichever varies less."""
    carry = float((after - now).var() < after.var())
    residual = after - carry * now
    return carry, residual.mean(), float(spread(residual))
