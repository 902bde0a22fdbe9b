"""Find how rows that hold their own next state are laid out, where no id says so."""

import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch

UNORDERED = (
    "the rows do not follow each other, so they show no episodes, no starts and no time limit. "
    "Pass time_limit=, or rows in the order in which they happened."
)
SAMPLE = 4096
_MOST_ENVS, _LEAST_ROWS = 1024, 8


def count_envs(obs: Batch, next_obs: Batch, ended: np.ndarray) -> int:
    """How many envs take turns in the rows, as in a replay buffer: 1 for plain order, and 0 for no order at all."""
    rows = np.flatnonzero(~ended[:SAMPLE][:-1])
    if len(rows) < _LEAST_ROWS:
        return 1
    now, after = state_numbers(*(batches.take(batch, slice(SAMPLE)) for batch in (obs, next_obs)))

    def share(lag: int) -> float:
        within = rows[rows + lag < len(now)]
        return float(np.mean(after[within] == now[within + lag])) if len(within) >= _LEAST_ROWS / 2 else 0.0

    if share(1) > 0.9 or not now.any():  # rows that all leave one state are episodes of one step
        return 1
    # Among few states, unrelated rows often match.
    chance = float(np.mean(np.bincount(now, minlength=after.max() + 1)[after[rows]])) / len(now)
    misses = 1 - np.array([share(lag) for lag in range(1, min(_MOST_ENVS, len(now) // 2) + 1)])
    best = int((misses <= misses.min() + 0.02).argmax())
    if misses[best] < min(misses[0], 1 - chance) / 3:
        return best + 1
    return 1 if misses[0] < 0.75 * (1 - chance) else 0


def state_numbers(obs: Batch, next_obs: Batch) -> list[np.ndarray]:
    """A number for each row of both, equal where the states are."""
    return np.split(batches.distinct(batches.concatenate([obs, next_obs]))[1], 2)
