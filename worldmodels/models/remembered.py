"""Where a world has few states, a network's exact answers for all of them, kept as a table.

The table is made in one go and never grows, so a draw does not depend on what was asked before it.
"""

import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.transitions import Transitions
from worldmodels.models.choosers import Every, TooManyOutcomes
from worldmodels.models.step import Step
from worldmodels.models.tabular import Tabular

_MOST_PAIRS, _MOST_OUTCOMES, _MOST_BYTES = 8192, 1 << 17, 32 << 20
_TICKETS = 1 << 32  # a probability becomes this many times as many counts


def few_situations(data: Transitions, rows: np.ndarray) -> tuple[Batch, Batch] | None:
    """The distinct observations and the distinct actions among `rows`, if all their pairings make a small table."""
    if len(rows) > _MOST_OUTCOMES:
        return None
    obs, action = (batches.take(batch, rows) for batch in (data.obs, data.action))
    obs, action = (batches.take(batch, batches.distinct(batch)[0]) for batch in (obs, action))
    pairs = batches.size(obs) * batches.size(action)
    recurring = batches.size(obs) <= len(data) / 4
    return (obs, action) if recurring and pairs <= min(_MOST_PAIRS, _MOST_BYTES / 8 / batches.row_bytes(obs)) else None


def tabulate(steps: list[Step], situations: tuple[Batch, Batch]) -> Tabular | None:
    """None where the outcomes are too many. Pairs that a network does not know are left out."""
    state, choice = np.indices([batches.size(batch) for batch in situations]).reshape(2, -1)
    obs, action = batches.take(situations[0], state), batches.take(situations[1], choice)
    parts = []
    for step in steps:
        every = Every(len(state), min(_MOST_OUTCOMES, _MOST_BYTES // batches.row_bytes(obs)))
        try:
            next_obs, (rows, states, reward, terminated, known, lawful) = step.outcomes(obs, action, every)
        except TooManyOutcomes:
            return None
        count = np.rint(every.weights.numpy() * _TICKETS).astype(np.int64)
        table = (*batches.take((obs, action), rows), batches.take(next_obs, states), reward, terminated, count)
        parts.append(batches.take(table, known & lawful))
    return Tabular.count_up(*batches.concatenate(parts))
