"""All that a copy of a learned env carries from one step to the next, and the step itself."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.model.dynamics import Outcome
from worldmodels.model.memory import Steps

if TYPE_CHECKING:
    from worldmodels.model.world_model import WorldModel


class State(NamedTuple):
    """One row for each copy. Outside this package it is only ever passed on, or its rows taken."""

    obs: Batch
    memory: Any = None  # the filter's state, if the model has memory
    place: Any = None  # in the replay of the given columns, if it has any

    def take(self, rows: Any) -> State:
        return State(*[None if part is None else batches.take(part, rows) for part in self])

    def put(self, rows: Any, other: State) -> None:
        for part, values in zip(self, other, strict=True):
            if part is not None:
                batches.put(part, rows, values)


def begin(model: WorldModel, obs: Batch, rng: np.random.Generator, *, at_start: bool) -> State:
    """The state of which only `obs` is known, and whether an episode starts there."""
    memory, count = None, batches.size(obs)
    if model.memory is not None:
        filter_ = model.memory.filter
        memory = filter_.begin(
            batches.as_matrix(obs), np.full(count, at_start), rng.integers(filter_.model.members, size=count)
        )
    return State(obs, memory, model.replay.find(given_of(model, obs), rng) if model.replay else None)


def recall(model: WorldModel, log: Any, rows: np.ndarray, rng: np.random.Generator) -> State:
    """The state before each of `rows`, knowing the steps before it. `log` is `Transitions` or `Stretches`.

    The row after the last stands for the state that the log ends in.
    """
    obs, memory, beyond = batches.take(log.obs, rows.clip(max=len(log.reward) - 1)), None, rows == len(log.reward)
    batches.put(obs, beyond, batches.take(log.next_obs, [-1]))
    if model.memory is not None:
        filter_ = model.memory.filter
        memory = filter_.recall(Steps.of(log), rows, rng.integers(filter_.model.members, size=len(rows)))
    return State(obs, memory, model.replay.find(given_of(model, obs), rng) if model.replay else None)


def advance(
    model: WorldModel,
    state: State,
    action: Batch,
    rng: np.random.Generator,
    masks: np.ndarray | None = None,
    given: np.ndarray | None = None,
) -> tuple[Outcome, State]:
    """One step under the model's task. `given` holds the next values of the given columns, if they are known."""
    obs, memory, place = state
    if memory is None and place is None:
        outcome = model.sample_unchecked(obs, action, rng, masks)
        return outcome, State(batches.copy(outcome.next_obs))
    if model.replay is not None:
        place = model.replay.successor[place]
        given = model.replay.values[place] if given is None else given
    if model.memory is None:
        outcome = model.dynamics.sample(obs, action, rng)
    else:
        outcome, memory = model.memory.sample(memory, obs, action, given, rng)
    if place is not None:
        given_of(model, outcome.next_obs)[:] = given
    outcome = model.under_task(obs, action, outcome, masks)
    if model.unknown == "pessimistic" and np.count_nonzero(outcome.known) < len(outcome.known):  # they stayed in place
        if memory is not None:
            memory[~outcome.known] = state.memory[~outcome.known]
        if place is not None:
            given_of(model, outcome.next_obs)[:] = given
    return outcome, State(batches.copy(outcome.next_obs), memory, place)


def log_prob_after(model: WorldModel, log: Any, rows: np.ndarray) -> np.ndarray:
    """The log-probability of each of `rows`, knowing the steps before it. Given columns are not scored."""
    obs, action, next_obs = batches.take((log.obs, log.action, log.next_obs), rows)
    given = given_of(model, next_obs)
    if given is not None:
        next_obs = np.c_[next_obs[:, : -given.shape[1]], given_of(model, obs)]
    if (memory := model.memory) is None:
        return model.log_prob(obs, action, next_obs)
    steps, members = Steps.of(log), range(memory.filter.model.members)
    asked = (memory.ask(memory.filter.recall(steps, rows, 0 * rows + member), obs, action, given) for member in members)
    each = [memory.network.log_prob(one.obs, one.action, batches.as_matrix(next_obs) - one.origin) for one in asked]
    return np.logaddexp.reduce(each) - np.log(len(each))


def novelty(model: WorldModel, state: State, action: Batch) -> np.ndarray:
    """How little data lies behind each step, as in `Dynamics.novelty`."""
    if model.memory is None:
        return model.dynamics.novelty(state.obs, action)
    given = None if model.replay is None else model.replay.values[model.replay.successor[state.place]]
    return model.memory.network.novelty(*model.memory.ask(state.memory, state.obs, action, given)[:2])


def given_of(model: Any, obs: Batch) -> Any:
    """A view of the given columns, or None if the model or data set has none."""
    return obs[:, -model.description.given :] if model.description.given else None
