"""Find the resets that a log does not mark."""

import numpy as np

from worldmodels.data import batches
from worldmodels.data.transitions import Transitions

_SAMPLE, _LEAST_STEPS = 200_000, 20
_JUMP = 8.0  # times a column's usual step
_NEAR = 0.3  # as a share of the jump


def suspected_resets(data: Transitions) -> np.ndarray:
    """The steps that are far longer than usual and land near a start, if nothing else explains them."""
    if len(data) < _LEAST_STEPS:
        return np.empty(0, np.int64)
    obs, next_obs, action = (batches.as_matrix(part[:_SAMPLE]) for part in (data.obs, data.next_obs, data.action))
    step = np.abs(next_obs - obs)
    usual = np.array([np.percentile(column[column > 0], 75) if column.any() else np.inf for column in step.T])
    step /= usual
    size = step.max(axis=1)
    start = np.median(obs[np.r_[0, np.flatnonzero(data.is_start[:_SAMPLE])]], axis=0)
    jumps = (size > _JUMP) & ((np.abs(next_obs - start) / usual).max(axis=1) < _NEAR * size)
    # A valve or a gust moves things fast for a while. A reset takes one step.
    jumps &= np.maximum(np.r_[0, size[:-1]], np.r_[size[1:], 0]) < size / 2
    # An angle or an hour wraps, and a tank empties, to the end of its range, while most other columns go on.
    moved = step > _JUMP / 2
    at_end = np.minimum(next_obs - next_obs.min(axis=0), next_obs.max(axis=0) - next_obs) / usual < step / 4
    jumps &= (moved & ~at_end).any(axis=1) | (moved.sum(axis=1) > max(1, np.isfinite(usual).sum() / 2))
    if jumps.any():
        kind = np.unique(action, axis=0, return_inverse=True)[1].ravel()
        counts = np.bincount(kind)
        jumps &= ~((np.bincount(kind, jumps) > counts / 2) & (counts > 1))[kind]
    return np.flatnonzero(jumps)
