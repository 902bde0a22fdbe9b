"""Scalar columns as a network's inputs. All batches here are float64."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from worldmodels.codecs.domain import FEW_VALUES, Domain, extended, spread
from worldmodels.storage.manifest import stored

_LATENT_FREQUENCIES = (2.0, 4.0, 8.0, 16.0)  # so that a network can react within a pixel or two of a place


@stored("inputs")
@dataclass(frozen=True, eq=False)
class InputCodec:
    """Each column standardised, the few-valued ones also as tokens, and some also as Fourier features."""

    centre: np.ndarray
    scale: np.ndarray
    vocabularies: dict[int, np.ndarray]
    fourier_columns: np.ndarray  # one entry for each pair of a sine and a cosine
    fourier_frequencies: np.ndarray  # radians a standard deviation
    limit: float = 30.0  # standard deviations; keeps the networks finite on any input

    @classmethod
    def fit(cls, columns: np.ndarray, domain: Domain, previous: "InputCodec | None") -> Self:
        vocabularies = dict(previous.vocabularies) if previous else {}
        for index, column in enumerate(columns.T):
            may_be_few = not domain.latent[index] and len(np.unique(column[: 16 * FEW_VALUES])) <= FEW_VALUES
            if domain.nominal[index] or may_be_few:
                values = np.unique(column)
                if domain.nominal[index] or 1 < len(values) <= min(FEW_VALUES, len(column) / 20):
                    vocabularies[index] = extended(vocabularies.get(index), values)
        centre, scale = columns.mean(axis=0), spread(columns)
        if previous:  # keep the old units, unless the new data has outgrown them
            kept = scale < 10 * previous.scale
            centre, scale = np.where(kept, previous.centre, centre), np.where(kept, previous.scale, scale)
        latents = np.flatnonzero(domain.latent & np.isfinite(domain.low))
        frequencies = np.tile(_LATENT_FREQUENCIES, len(latents))
        return cls(centre, scale, vocabularies, latents.repeat(len(_LATENT_FREQUENCIES)), frequencies)

    @property
    def names(self) -> list[str]:
        """One for each of `numbers`."""
        waves = [f"{column}:{place}" for place, column in enumerate(self.fourier_columns)]
        return [*map(str, range(len(self.centre))), *(f"{kind} {wave}" for kind in ("sin", "cos") for wave in waves)]

    def standardised(self, columns: Tensor) -> Tensor:
        """`columns` may be only the first few."""
        centre, scale = (torch.from_numpy(part[: columns.shape[1]]) for part in (self.centre, self.scale))
        return ((columns - centre) / scale).float().clamp(-self.limit, self.limit)

    def numbers(self, columns: Tensor) -> Tensor:
        numbers = self.standardised(columns)
        phases = numbers[:, torch.from_numpy(self.fourier_columns)] * torch.from_numpy(self.fourier_frequencies).float()
        return torch.cat([numbers, phases.sin(), phases.cos()], dim=1)

    def tokens(self, columns: Tensor) -> dict[int, Tensor]:
        """For each vocabulary among `columns`, a value's place in it counted from 1, or 0 for a value never seen."""
        tokens = {}
        for index in (index for index in self.vocabularies if index < columns.shape[1]):
            column, values = columns[:, index : index + 1], self.vocabularies[index]
            if len(values) <= FEW_VALUES:  # NaN equals nothing, so its place is the answer only where no other is
                tokens[index] = (column == torch.from_numpy(np.append(np.nan, values))).byte().argmax(dim=1)
            else:
                ordered, places = self._sorted_vocabularies[index]
                found = torch.searchsorted(ordered, column.contiguous()).clamp(max=len(ordered) - 1)
                tokens[index] = ((places[found] + 1) * (ordered[found] == column)).flatten()
        return tokens

    @cached_property
    def _sorted_vocabularies(self) -> dict[int, tuple[Tensor, Tensor]]:
        return {index: torch.from_numpy(values).sort() for index, values in self.vocabularies.items()}
