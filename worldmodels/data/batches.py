"""Batches as `gymnasium.vector` lays them out: an array, or a dict or tuple of batches."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
import optree

type Batch = Any


def map_leaves(function: Callable[..., Any], *batches: Batch) -> Batch:
    """Apply `function` to the matching arrays of batches that share a structure."""
    return optree.tree_map(function, *batches, is_leaf=lambda node: isinstance(node, list))  # a list holds rows


def leaves(batch: Batch) -> list[np.ndarray]:
    if not isinstance(batch, (dict, tuple)):
        return [batch]
    found = []
    for part in batch.values() if isinstance(batch, dict) else batch:
        found += leaves(part)
    return found


def size(batch: Batch) -> int:
    return len(batch if type(batch) is np.ndarray else leaves(batch)[0])


def take[B](batch: B, rows: Any) -> B:
    source: Any = batch
    if isinstance(source, (dict, tuple)):
        return cast(B, map_leaves(lambda leaf: take(leaf, rows), source))
    if type(rows) is np.ndarray and source.ndim > 1 and source.flags.c_contiguous:  # far quicker than indexing
        return cast(B, source.take(rows.nonzero()[0] if rows.dtype == bool else rows, axis=0))
    return cast(B, source[rows])


def copy(batch: Batch) -> Batch:
    return batch.copy() if type(batch) is np.ndarray else map_leaves(np.ndarray.copy, batch)


def put(batch: Batch, rows: Any, values: Batch) -> None:
    if type(batch) is np.ndarray:
        batch[rows] = values
    else:
        map_leaves(lambda leaf, value: leaf.__setitem__(rows, value), batch, values)


def concatenate(batches: Iterable[Batch]) -> Batch:
    return map_leaves(lambda *parts: np.concatenate(parts), *batches)


def repeat[B](batch: B, times: int) -> B:
    """Each row `times` times in a row. A single row is broadcast, which `distinct` spots at no cost."""
    if size(batch) == 1:
        return cast(B, map_leaves(lambda leaf: np.broadcast_to(leaf, (times, *leaf.shape[1:])), batch))
    return cast(B, map_leaves(lambda leaf: leaf.repeat(times, axis=0), batch))


def flat(array: np.ndarray) -> np.ndarray:
    """(n, ...) as (n, values), also where either is empty."""
    return array if array.ndim == 2 else array.reshape(len(array), math.prod(array.shape[1:]))


def as_matrix(batch: Batch) -> np.ndarray:
    """All of a batch's numbers side by side, as float64 (n, values)."""
    return np.concatenate(list(map(flat, leaves(batch))), axis=1, dtype=np.float64)


def rows_equal(first: Batch, second: Batch) -> np.ndarray:
    equal: np.ndarray = np.all(leaves(map_leaves(lambda a, b: flat(a == b).all(axis=1), first, second)), axis=0)
    return equal


def row_keys(batch: Batch) -> list[bytes]:
    """One hashable key a row, equal exactly where the rows are."""
    # Adding zero turns -0.0 into 0.0, whose bytes differ.
    arrays = [flat(leaf + 0 if leaf.dtype.kind == "f" else leaf) for leaf in leaves(batch)]
    parts = [np.ascontiguousarray(array).view(np.uint8) for array in arrays if array.shape[1]]
    if not parts:
        return [b""] * size(batch)
    table = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
    keys: list[bytes] = table.view(f"V{table.shape[1]}").ravel().tolist()
    return keys


def distinct(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each distinct value in order of appearance, and each row's place in that list."""
    rows = size(batch)
    if rows == 1 or (rows and all(leaf.strides[0] == 0 for leaf in leaves(batch))):
        return np.zeros(1, np.int64), np.zeros(rows, np.int64)
    places: dict[bytes, int] = {}
    inverse = np.empty(rows, np.int64)
    for part in chunks(batch):
        inverse[part] = [places.setdefault(key, len(places)) for key in row_keys(take(batch, part))]
    first = np.empty(len(places), np.int64)
    first[inverse[::-1]] = np.arange(rows)[::-1]
    return first, inverse


def row_bytes(batch: Batch) -> int:
    return sum(leaf[:1].nbytes for leaf in leaves(batch))


def chunks(batch: Batch, limit: int = 1 << 21) -> Sequence[slice]:
    """Slices of about `limit` bytes each, so that temporaries stay small and in cache."""
    step = max(1, limit // max(1, row_bytes(batch)))
    return [slice(start, start + step) for start in range(0, max(1, size(batch)), step)]
