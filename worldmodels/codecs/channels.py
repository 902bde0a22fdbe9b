"""Observations and actions as the standardised signals that a filter reads."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from worldmodels.codecs.continuous import find_wrap
from worldmodels.codecs.domain import ColumnDomain, spread
from worldmodels.codecs.regression import LinearBaseline
from worldmodels.storage.manifest import stored

MOST_SIGNALS = 64
_FEW_CATEGORIES, _FEW_NUMBERS = 12, 2
_LOCAL = 0.5  # whole numbers whose steps are smaller than this share of their spread are amounts, and not ids


@stored("channels")
@dataclass(frozen=True, eq=False)
class Channels:
    """Amounts first, then the cosines and the sines of angles, then a flag for each category but the commonest."""

    amounts: np.ndarray  # columns
    angles: np.ndarray
    ranges: np.ndarray  # (2, angles): where each begins, and its period
    categories: np.ndarray  # the column of each flag
    values: np.ndarray
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, now: np.ndarray, after: np.ndarray, domain: ColumnDomain, columns: np.ndarray) -> Self | None:
        """`after` holds the row that follows each of `now`. Of `columns`, constants are left out. None if too many."""
        amounts, angles, flags, probe = [], {}, [], LinearBaseline(now)
        for column in columns.tolist():
            start, end, limits = now[:, column], after[:, column], ColumnDomain(*(part[column] for part in domain))
            values, counts = np.unique(np.r_[start, end], return_counts=True)
            are_ids = limits.nominal and (len(values) <= _FEW_CATEGORIES or (end - start).std() > _LOCAL * end.std())
            if len(values) <= _FEW_NUMBERS or are_ids:
                flags += [(column, value) for value in np.delete(values, counts.argmax())]
            elif ends := find_wrap(start, end, limits, probe):
                angles[column] = ends[0], ends[1] - ends[0]
            else:
                amounts.append(column)
        categories, values = np.array(flags).reshape(-1, 2).T.copy()
        ranges = np.array(list(angles.values())).reshape(-1, 2).T.copy()
        kinds = np.array(amounts, int), np.array(list(angles), int), ranges, categories.astype(int), values
        unscaled = cls(*kinds, np.zeros(1), np.ones(1))
        if len(unscaled) > MOST_SIGNALS:
            return None
        raw = unscaled(np.r_[now, after])
        return cls(*kinds, raw.mean(axis=0), np.where(np.arange(len(unscaled)) < len(amounts), spread(raw), 0.5))

    def __len__(self) -> int:
        return len(self.amounts) + 2 * len(self.angles) + len(self.values)

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        signals = matrix.take(self.amounts, axis=1)
        if len(self.angles):
            phases = (matrix[:, self.angles] - self.ranges[0]) * (2 * np.pi / self.ranges[1])
            signals = np.concatenate([signals, np.cos(phases), np.sin(phases)], axis=1)
        if len(self.values):
            signals = np.concatenate([signals, matrix.take(self.categories, axis=1) == self.values], axis=1)
        standardised: np.ndarray = (signals - self.centre) / self.scale
        return standardised

    @property
    def sources(self) -> np.ndarray:
        """The column behind each signal."""
        return np.r_[self.amounts, self.angles, self.angles, self.categories]

    @cached_property
    def numeric(self) -> np.ndarray:
        """The columns that `numbers` gives."""
        return np.r_[self.amounts, self.angles]

    def numbers(self, signals: np.ndarray) -> np.ndarray:
        """The amounts and the angles again."""
        signals, count = signals[:, : len(self.scale)] * self.scale + self.centre, len(self.amounts)
        if not len(self.angles):
            return signals[:, :count]
        cos, sin = np.split(signals[:, count : count + 2 * len(self.angles)], 2, axis=1)
        return np.c_[signals[:, :count], self.ranges[0] + np.arctan2(sin, cos) / (2 * np.pi) % 1 * self.ranges[1]]
