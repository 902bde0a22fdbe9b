"""Scalar columns as network inputs. All batches here are float64."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from worldmodels.storage.container import record

FEW = 64  # the most values or moves that a column of numbers may have and still be treated as categories
_WAVES = (2.0, 4.0, 8.0, 16.0)  # radians a standard deviation
_INPUT_LIMIT = 30.0  # standard deviations; keeps the networks finite on any input


class Domain(NamedTuple):
    """What the space says of each column."""

    low: np.ndarray
    high: np.ndarray
    nominal: np.ndarray  # from a Discrete, MultiDiscrete or MultiBinary space
    smooth: np.ndarray  # a learned latent, in which no single value but 0 means anything


def extended(old: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    """`old` followed by what only `new` has, so that a continued model's weights keep their meaning."""
    return new if old is None else np.concatenate([old, new[~np.isin(new, old)]])


def spread(values: np.ndarray) -> np.ndarray:
    """Each column's standard deviation. For a constant, a sliver of its size, so that any other value stands out."""
    sliver = np.maximum(1e-7 * np.abs(values).max(axis=0), 1e-30)
    result: np.ndarray = np.maximum(values.std(axis=0), sliver)
    return result


def rescaled(columns: Tensor, centre: Tensor, factor: Tensor, shift: Tensor | None = None) -> Tensor:
    """(columns - centre) * factor + shift, spelled as a batch norm so that it is one operation and not three."""
    half = torch.full(factor.shape, 0.5, dtype=factor.dtype)  # as both variance and epsilon, it divides by 1
    shift = torch.zeros(factor.shape, dtype=factor.dtype) if shift is None else shift
    return F.batch_norm(columns, centre, half, factor, shift, eps=0.5) if len(factor) else columns


@record
@dataclass(frozen=True)
class Readings:
    """Columns as network inputs: each one standardised, and the few-valued ones also as tokens."""

    centre: np.ndarray
    scale: np.ndarray
    vocabularies: dict[int, np.ndarray]
    waved: np.ndarray  # columns also given as waves, so that a network can react within a pixel or two of a place

    @classmethod
    def fit(cls, columns: np.ndarray, domain: Domain, previous: "Readings | None") -> Self:
        vocabularies = dict(previous.vocabularies) if previous else {}
        for index, column in enumerate(columns.T):
            if domain.nominal[index] or (not domain.smooth[index] and len(np.unique(column[: 16 * FEW])) <= FEW):
                values = np.unique(column)
                if domain.nominal[index] or 1 < len(values) <= min(FEW, len(column) / 20):
                    vocabularies[index] = extended(vocabularies.get(index), values)
        centre, scale = columns.mean(axis=0), spread(columns)
        if previous:  # keep the old units, unless the new data has outgrown them
            kept = scale < 10 * previous.scale
            centre, scale = np.where(kept, previous.centre, centre), np.where(kept, previous.scale, scale)
        return cls(centre, scale, vocabularies, np.flatnonzero(domain.smooth & np.isfinite(domain.low)))

    def standardised(self, columns: Tensor) -> Tensor:
        """`columns` may be only the first few."""
        centre, factor = (part[: int(columns.shape[1])] for part in self._units)
        return rescaled(columns, centre, factor).float().clamp(-_INPUT_LIMIT, _INPUT_LIMIT)

    def numbers(self, columns: Tensor) -> Tensor:
        numbers = self.standardised(columns)
        if not len(self.waved):
            return numbers
        phases = (numbers[:, torch.tensor(self.waved)][..., None] * torch.tensor(_WAVES)).flatten(1)
        return torch.cat([numbers, phases.sin(), phases.cos()], dim=1)

    @property
    def width(self) -> int:
        return len(self.centre) + 2 * len(_WAVES) * len(self.waved)

    def tokens(self, columns: Tensor) -> list[Tensor]:
        """For each vocabulary, a value's place in it counted from 1, or 0 for a value never seen."""
        tokens = []
        for index, values in self.vocabularies.items():
            column = columns[:, index : index + 1]
            if len(values) <= FEW:  # NaN equals nothing, so its place is the answer only where no other is
                tokens.append((column == torch.tensor(np.append(np.nan, values))).byte().argmax(dim=1))
            else:
                ordered, places = self._lookups[index]
                found = torch.searchsorted(ordered, column.contiguous()).clamp_(max=len(ordered) - 1)
                tokens.append((places[found] * (ordered[found] == column)).flatten())
        return tokens

    @cached_property
    def _units(self) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.centre), torch.tensor(1 / self.scale)

    @cached_property
    def _lookups(self) -> dict[int, tuple[Tensor, Tensor]]:
        orders = {index: torch.tensor(values).sort() for index, values in self.vocabularies.items()}
        return {index: (order.values, order.indices + 1) for index, order in orders.items()}
