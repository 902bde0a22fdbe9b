"""Scalar columns as a network's inputs. All batches here are float64."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from worldmodels.codecs.columns import ColumnCodec
from worldmodels.codecs.domain import FEW_VALUES, ColumnDomain, extend_vocabulary, spread
from worldmodels.storage.manifest import stored

_LATENT_FREQUENCIES = (2.0, 4.0, 8.0, 16.0)  # so that a network can react within a pixel or two of a place


@stored("inputs")
@dataclass(frozen=True, eq=False)
class InputCodec:
    """Each column standardised, the few-valued ones also as tokens, and some also as Fourier features."""

    centre: np.ndarray
    scale: np.ndarray
    knee: np.ndarray  # a column with one is read as asinh((value - origin) / knee), which tames a long tail
    origin: np.ndarray
    wraps: np.ndarray  # an angle is read only as its sine and cosine, which do not jump
    vocabularies: dict[int, np.ndarray]
    fourier_columns: np.ndarray  # one entry for each pair of a sine and a cosine
    fourier_frequencies: np.ndarray  # radians a standard deviation
    limit: float = 30.0  # standard deviations; keeps the networks finite on any input

    @classmethod
    def fit(cls, columns: np.ndarray, domain: ColumnDomain, targets: ColumnCodec, previous: InputCodec | None) -> Self:
        vocabularies = dict(previous.vocabularies) if previous else {}
        for index, column in enumerate(columns.T):
            may_be_few = not domain.latent[index] and len(np.unique(column[: 16 * FEW_VALUES])) <= FEW_VALUES
            if domain.nominal[index] or may_be_few:
                values = np.unique(column)
                if domain.nominal[index] or 1 < len(values) <= min(FEW_VALUES, len(column) / 20):
                    vocabularies[index] = extend_vocabulary(vocabularies.get(index), values)
        knee, origin = _knees(columns, domain, targets)
        compressed = (
            np.where(knee > 0, np.arcsinh((columns - origin) / np.where(knee, knee, 1)), columns)
            if knee.any()
            else columns
        )
        centre, scale = compressed.mean(axis=0), spread(compressed)
        if previous:  # keep the old units, unless the new data has outgrown them
            kept = (knee == 0) & (previous.knee == 0) & (np.hypot(scale, centre - previous.centre) < 4 * previous.scale)
            centre, scale = np.where(kept, previous.centre, centre), np.where(kept, previous.scale, scale)
        wraps = np.pad(targets.wraps, (0, len(centre) - len(targets.wraps)))
        waves = [
            (i, each) for i in np.flatnonzero(domain.latent & np.isfinite(domain.low)) for each in _LATENT_FREQUENCIES
        ]
        waves += [(i, 2 * np.pi * scale[i] / (targets.high[i] - targets.low[i])) for i in np.flatnonzero(wraps)]
        waved, frequencies = np.array(waves).reshape(-1, 2).T.copy()
        return cls(centre, scale, knee, origin, wraps, vocabularies, waved.astype(np.int64), frequencies)

    @property
    def names(self) -> list[str]:
        """One for each of `numbers`."""
        waves = [f"{column}:{place}" for place, column in enumerate(self.fourier_columns)]
        return [*map(str, range(len(self.centre))), *(f"{kind} {wave}" for kind in ("sin", "cos") for wave in waves)]

    def standardised(self, columns: Tensor) -> Tensor:
        """`columns` may be only the first few."""
        parts = self.centre, self.scale, self.knee, self.origin
        centre, scale, knee, origin = (torch.from_numpy(part[: columns.shape[1]]) for part in parts)
        if knee.any():
            columns = torch.where(knee > 0, ((columns - origin) / knee).float().asinh().double(), columns)
        return ((columns - centre) / scale).float().clamp(-self.limit, self.limit)

    def numbers(self, columns: Tensor) -> Tensor:
        numbers = self.standardised(columns)
        phases = numbers[:, torch.from_numpy(self.fourier_columns)] * torch.from_numpy(self.fourier_frequencies).float()
        return torch.cat([numbers * torch.from_numpy(~self.wraps), phases.sin(), phases.cos()], dim=1)

    def tokens(self, columns: Tensor) -> dict[int, Tensor]:
        """For each vocabulary among `columns`, a value's place in it counted from 1, or 0 for a value never seen."""
        tokens = {}
        for index in (index for index in self.vocabularies if index < columns.shape[1]):
            column, values = columns[:, index : index + 1], self.vocabularies[index]
            if len(values) <= FEW_VALUES:  # NaN equals nothing, so its place is the answer only where no other is
                known = torch.from_numpy(np.append(np.float64(np.nan), values))
                # Fractions, such as a clock's, drift by rounding over a rollout.
                drift = 0.01 * np.diff(np.sort(values)).min(initial=1) * (values % 1).any()
                tokens[index] = ((column - known).abs() <= drift if drift else column == known).byte().argmax(dim=1)
            else:
                ordered, places = self._sorted_vocabularies[index]
                found = torch.searchsorted(ordered, column.contiguous()).clamp(max=len(ordered) - 1)
                tokens[index] = ((places[found] + 1) * (ordered[found] == column)).flatten()
        return tokens

    @cached_property
    def _sorted_vocabularies(self) -> dict[int, tuple[Tensor, Tensor]]:
        return {index: torch.from_numpy(values).sort() for index, values in self.vocabularies.items()}


def _knees(columns: np.ndarray, domain: ColumnDomain, targets: ColumnCodec) -> tuple[np.ndarray, np.ndarray]:
    """A column is read on the scale on which it is predicted, or on one in which a few outliers do not set its unit."""
    low, origin, high = np.quantile(columns[:: len(columns) // 50_000 + 1], [0.05, 0.5, 0.95], axis=0)
    knee = np.where((columns.std(axis=0) > high - low) & ~domain.nominal & ~domain.latent, high - low, 0.0)
    for index in range(len(targets.counts)):
        if (own := targets.options(index).knee[0]) or targets.ordered[index] or targets.wraps[index]:
            knee[index], origin[index] = own, 0.0
    return knee, origin
