"""Final states that a log writes as if they were steps. Each function flags them among rows in episode order."""

from collections.abc import Callable

import numpy as np

_LEAST_ENDS, _MOST_ENDS = 3, 200


def flagged_twice(flag: np.ndarray, first: np.ndarray) -> np.ndarray:
    """A log that flags both the last step and the final state has all its flags in pairs."""
    repeated = np.zeros(len(flag), bool)
    rows = np.flatnonzero(flag)
    paired = rows[: len(rows) - bool(len(rows) % 2 and flag[-1])]  # the log may stop between the two
    steps, finals = paired[::2], paired[1::2]
    if len(steps) == len(finals) and (finals == steps + 1).all() and not first[finals].any() and not flag.all():
        repeated[finals] = True
    return repeated


def autoreset_rows(flag: np.ndarray, first: np.ndarray, states: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Gymnasium's vector envs reset in the step after an end, so the jump to a start comes one row after the flag.

    `states` gives the (n, values) observations of some rows.
    """
    after_flag = np.r_[False, flag[:-1]] & ~first
    rows = np.flatnonzero(after_flag[:-2] & ~first[1:-1] & ~first[2:])[:_MOST_ENDS]
    if len(rows) < _LEAST_ENDS or flag[after_flag].any():
        return np.zeros(len(flag), bool)
    window = np.nan_to_num(np.stack([states(rows + offset) for offset in (-1, 0, 1, 2)]), posinf=0, neginf=0)
    scale = window.std(axis=(0, 1))
    into, out_of, following = np.linalg.norm(np.diff(window, axis=0) / np.where(scale > 0, scale, 1), axis=2)
    jumps_late = np.mean(out_of > np.maximum(into, following)) > 0.8 and np.median(out_of) > 2 * np.median(into)
    # Among labelled states no step is longer than another, but a fixed start can be recognised.
    is_start = (window == states(np.zeros(1, np.int64))).all(axis=2)
    starts_late = is_start[2].all() and is_start[1].mean() < 0.5
    found: np.ndarray = after_flag & bool(jumps_late or starts_late)
    return found
