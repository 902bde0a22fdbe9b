"""A network's exact distribution over outcomes, where those are few enough to list.

Where a world also has few states, the lists are kept as a table. It is made in one go and never grows, so a draw does
not depend on what was asked before it.
"""

import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.transitions import Transitions
from worldmodels.model.counts import Counts
from worldmodels.model.dynamics import Listing, Outcome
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


def list_outcomes(steps: list[NetworkStep], obs: Batch, action: Batch, least: float) -> Listing | None:
    """Each member's outcomes whose probability is above `least`. None where they are too many."""
    parts = []
    for step in steps:
        enumeration = Enumeration(batches.size(obs), min(_MOST_OUTCOMES, _MOST_BYTES // batches.row_bytes(obs)), least)
        try:
            next_obs, nodes = step.outcomes(obs, action, enumeration)
        except TooManyOutcomes:
            return None
        outcome = Outcome(batches.take(next_obs, nodes.state), nodes.reward, nodes.terminated, nodes.known)
        parts.append(batches.take(Listing(nodes.row, enumeration.probabilities.numpy(), outcome), nodes.conserves))
    row, probability, outcome = batches.concatenate(parts)
    return Listing(row, probability / np.bincount(row, probability)[row], outcome)


def tabulate_outcomes(steps: list[NetworkStep], states: Batch, actions: Batch) -> Counts | None:
    """None where the outcomes are too many. Pairs that a network does not know are left out."""
    state, choice = np.indices([batches.size(states), batches.size(actions)]).reshape(2, -1)
    step = batches.take(states, state), batches.take(actions, choice)
    if (listing := list_outcomes(steps, *step, least=1e-8)) is None or not listing.outcome.known.any():
        return None
    row, probability, outcome = batches.take(listing, listing.outcome.known)
    return Counts.of(*batches.take(step, row), *outcome[:3], np.rint(probability * _CERTAIN).astype(np.int64))
