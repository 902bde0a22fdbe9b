"""What a space says of each of its scalar columns."""

from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np

from worldmodels.data.spaces import bounds

FEW_VALUES = 64  # the most values or steps that a column of numbers may have and still be treated as categories


class ColumnDomain(NamedTuple):
    """Arrays with an entry for each column, or the entries of one column."""

    low: Any
    high: Any
    nominal: Any  # from a Discrete, MultiDiscrete or MultiBinary space
    latent: Any  # from an autoencoder, so that no single value but 0 means anything

    @classmethod
    def of(cls, space: Any) -> Self:
        """The columns of `batches.as_matrix` for one array space."""
        low, high = (bound.astype(np.float64).ravel() for bound in bounds(space))
        if space.dtype.kind == "f":  # an unbounded column must still fit its dtype
            low, high = np.maximum(low, np.finfo(space.dtype).min), np.minimum(high, np.finfo(space.dtype).max)
        elif space.dtype.itemsize == 8:  # the largest int64 rounds up as a float, and would wrap on the way back
            high = np.minimum(high, np.nextafter(float(np.iinfo(space.dtype).max), 0))
        nominal = not isinstance(space, gym.spaces.Box) or space.dtype.kind == "b"
        return cls(low, high, np.full(len(low), nominal), np.zeros(len(low), bool))

    @classmethod
    def unbounded(cls, count: int, *, latent: bool = False) -> Self:
        return cls(np.full(count, -np.inf), np.full(count, np.inf), np.zeros(count, bool), np.full(count, latent))

    @classmethod
    def joined(cls, domains: list[ColumnDomain]) -> Self:
        return cls(*map(np.concatenate, zip(cls.unbounded(0), *domains, strict=True)))


def extend_vocabulary(old: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    """`old` followed by what only `new` has, so that a continued model's weights keep their meaning."""
    return new if old is None else np.concatenate([old, new[~np.isin(new, old)]])


def spread(values: np.ndarray) -> np.ndarray:
    """Each column's standard deviation. For a constant, a sliver of its size, so that any other value stands out."""
    sliver = np.maximum(1e-7 * np.abs(values).max(axis=0), 1e-30)
    result: np.ndarray = np.maximum(values.std(axis=0), sliver)
    return result
