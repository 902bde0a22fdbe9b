"""Where a world has few states, a network's exact distribution for each of them, kept as a table.

The table is made in one go and never grows, so a draw does not depend on what was asked before it.
"""

import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.transitions import Transitions
from worldmodels.model.counts import Counts
from worldmodels.model.step import NetworkStep
from worldmodels.nets.samplers import Enumeration, TooManyOutcomes

_MOST_PAIRS, _MOST_OUTCOMES, _MOST_BYTES = 8192, 1 << 17, 32 << 20
_CERTAIN = 1 << 32  # the count that stands for a probability of 1


def few_states(data: Transitions, rows: np.ndarray) -> tuple[Batch, Batch] | None:
    """The distinct observations and the distinct actions among `rows`, if all their pairings make a small table."""
    if len(rows) > _MOST_OUTCOMES:
        return None
    obs, action = (batches.take(batch, rows) for batch in (data.obs, data.action))
    obs, action = (batches.take(batch, batches.distinct(batch)[0]) for batch in (obs, action))
    pairs = batches.size(obs) * batches.size(action)
    recurring = batches.size(obs) <= len(data) / 4
    return (obs, action) if recurring and pairs <= min(_MOST_PAIRS, _MOST_BYTES / 8 / batches.row_bytes(obs)) else None


def enumerate_outcomes(steps: list[NetworkStep], states: Batch, actions: Batch) -> Counts | None:
    """None where the outcomes are too many. Pairs that a network does not know are left out."""
    state, choice = np.indices([batches.size(states), batches.size(actions)]).reshape(2, -1)
    obs, action = batches.take(states, state), batches.take(actions, choice)
    parts = []
    for step in steps:
        enumeration = Enumeration(len(state), min(_MOST_OUTCOMES, _MOST_BYTES // batches.row_bytes(obs)))
        try:
            next_obs, nodes = step.outcomes(obs, action, enumeration)
        except TooManyOutcomes:
            return None
        count = np.rint(enumeration.probabilities.numpy() * _CERTAIN).astype(np.int64)
        reached = batches.take(next_obs, nodes.state), nodes.reward, nodes.terminated, count
        parts.append(batches.take((*batches.take((obs, action), nodes.row), *reached), nodes.known & nodes.conserves))
    rows = batches.concatenate(parts)
    return Counts.of(*rows) if batches.size(rows) else None
