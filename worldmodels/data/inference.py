"""Spaces for data that came without any."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from worldmodels.data.batches import Batch, chunks, flat

MAX_DISCRETE_SPAN = 1000
MAX_ID_SPAN, VERY_MANY_IDS = 1 << 20, 10_000
EXACT_FLOATS = 2**53  # from here on, a float64 skips integers
_LEAST_IDS, _ID_SAMPLE = 64, 1_000_000


def infer_space(*samples: Batch, bounded: bool = False) -> spaces.Space:
    """The space of actions, or of obs and next_obs.

    Ids and integers of a small range are Discrete or MultiDiscrete. The rest is a Box, of the range seen if `bounded`.
    """
    first = samples[0]
    if isinstance(first, Mapping):
        return spaces.Dict([(key, infer_space(*(s[key] for s in samples), bounded=bounded)) for key in first])
    if isinstance(first, tuple):
        return spaces.Tuple([infer_space(*parts, bounded=bounded) for parts in zip(*samples, strict=True)])
    arrays = [np.asarray(sample) for sample in samples]
    if any(array.dtype.kind not in "biuf" or array.ndim == 0 for array in arrays):
        raise ValueError("Observations and actions must be arrays of numbers. For text labels, use read_table.")
    if any(array.size == 0 for array in arrays):
        raise ValueError("The arrays hold no transitions. Pass at least one row.")
    if len({array.shape[1:] for array in arrays}) > 1:
        raise ValueError(f"obs and next_obs must have the same shape, got {[array.shape for array in arrays]}.")
    dtype, shape = np.result_type(*arrays), arrays[0].shape[1:]
    if dtype.kind == "f" and not bounded:
        return spaces.Box(-np.inf, np.inf, shape, dtype.type)
    low = np.asarray(np.min([array.min(axis=0) for array in arrays], axis=0))
    high = np.asarray(np.max([array.max(axis=0) for array in arrays], axis=0))
    if dtype.kind != "f" and len(shape) <= 1:
        start = low.astype(np.int64)
        span = high.astype(np.int64) - start + 1
        wide = np.flatnonzero(span > MAX_DISCRETE_SPAN)
        ids = (len(arrays) == 2 and _are_ids(*(flat(array)[:_ID_SAMPLE, index] for array in arrays)) for index in wide)
        if 0 < span.min() <= span.max() <= MAX_ID_SPAN and all(ids):
            return spaces.MultiDiscrete(span, start=start) if shape else spaces.Discrete(int(span), start=int(start))
    if bounded:  # a NaN among the values is named when they are checked
        return spaces.Box(low, high, shape, dtype.type) if np.isfinite([low, high]).all() else infer_space(*samples)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(least, most, shape, dtype.type)


def _are_ids(now: np.ndarray, after: np.ndarray) -> bool:
    """Whether whole numbers name things, and do not count them.

    The same ids keep coming back, and yet either the numbers next to them never do, or one leads to another far away.
    An amount may also jump far, but then its steps do not recur, nor does it fill a vast range from 0 to its top.
    """
    if len(now) != len(after):
        return False
    now, after = (column[now != after].astype(np.int64) for column in (now, after))
    values, counts = np.unique(after, return_counts=True)
    if len(values) <= _LEAST_IDS or np.count_nonzero(counts == 1) > len(after) / 3:
        return False
    spacing = np.diff(values)
    if np.average(spacing > np.gcd.reduce(spacing), weights=counts[1:]) > 0.5:
        return True
    far = np.median(np.abs(after - now)) > after.std() / 2
    recur = len(np.unique(now * MAX_ID_SPAN + after)) < min(len(after) / 2, len(values) ** 1.5)
    tenths = np.histogram(values, 10, (0, max(values[-1], 1)))[0]
    return bool(far and (recur or (len(values) > VERY_MANY_IDS and tenths.min() > values[-1] / 20)))


def typed_columns(*tables: np.ndarray, bounded: bool = False) -> tuple[spaces.Space, list[np.ndarray]]:
    """Columns that hold only whole numbers are integers, however they were written: spreadsheets drop a '.0'."""
    parts = (table[part] for table in tables for part in chunks(table))
    if all((part == np.rint(part)).all() and np.abs(part).max() < EXACT_FLOATS for part in parts):
        tables = tuple(table.astype(np.int64, copy=False) for table in tables)
    space = infer_space(*tables, bounded=bounded)
    if isinstance(space, spaces.MultiDiscrete) and space.shape == (1,):
        return spaces.Discrete(space.nvec[0], start=space.start[0]), [table[:, 0] for table in tables]
    return space, list(tables)


def choose_time_limit(wanted: int | None, longest: int | None) -> int | None:
    """-1 means no limit, as in `gymnasium.make`."""
    if wanted is not None and wanted < -1:
        raise ValueError(f"time_limit must be a number of steps, or -1 for none; got {wanted}.")
    return None if wanted == -1 else wanted or longest


def widen(first: Any, second: Any) -> spaces.Space:
    """A space of the same form that holds both."""
    if isinstance(first, spaces.Dict):
        return spaces.Dict([(key, widen(part, second[key])) for key, part in first.items()])
    if isinstance(first, spaces.Tuple):
        return spaces.Tuple([widen(*parts) for parts in zip(first, second, strict=True)])
    if isinstance(first, spaces.Box) and first is not second:  # == on Boxes allows for rounding
        low, high = np.minimum(first.low, second.low), np.maximum(first.high, second.high)
        return spaces.Box(np.asarray(low), np.asarray(high), dtype=low.dtype.type)
    result: spaces.Space = first
    return result


def stack_axis(obs: np.ndarray, next_obs: np.ndarray) -> int | None:
    """The axis of a picture, first or last, along which each step only shifts frames along and adds one."""
    rows = slice(None, None, len(obs) // 256 + 1)
    for axis in (obs.ndim - 2, 0) if obs.ndim > 3 and len(obs) else ():
        now, after = (np.moveaxis(array[rows], axis + 1, 0) for array in (obs, next_obs))
        # The second test rules out colour channels that happen to be equal.
        if len(now) > 1 and np.array_equal(now[1:], after[:-1]) and not np.array_equal(now, after):
            return axis
    return None


def stacked_frames(obs: Batch, next_obs: Batch) -> int:
    """How many grey frames the last axis holds, or 0 if it is no stack."""
    return obs.shape[3] if isinstance(obs, np.ndarray) and obs.ndim == 4 and stack_axis(obs, next_obs) == 2 else 0


def number_by_appearance(ids: Any) -> np.ndarray:
    """Replace ids of any kind by 0, 1, 2, ... in the order in which they first appear."""
    ids = np.ravel(ids)
    heads = np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]][: len(ids)])  # sorting only these is far cheaper
    _, first, inverse = np.unique(ids[heads], return_index=True, return_inverse=True)
    return np.repeat(np.argsort(np.argsort(first))[inverse], np.diff(heads, append=len(ids)))
