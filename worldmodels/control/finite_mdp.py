"""A model with finitely many states as a list of outcomes: exact where it knows their odds, and otherwise drawn."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import sparse

from worldmodels.data import batches
from worldmodels.data.adapters import ActionAdapter
from worldmodels.data.batches import Batch
from worldmodels.data.masks import chosen
from worldmodels.model.dynamics import Outcome
from worldmodels.model.world_model import WorldModel

MAX_STATES = 200_000  # of a network
_MOST_ACTIONS = 1024
_BYTES_A_CALL = 1 << 24

ToyText = dict[int, dict[int, list[tuple[float, int, float, bool]]]]


@dataclass(frozen=True, eq=False)
class FiniteMDP:
    """A model's reachable states and what follows them, one row for each distinct outcome."""

    states: Batch
    actions: Batch
    pair: np.ndarray  # state * len(actions) + action
    probability: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray  # the mean among this row's draws, where rewards are real numbers
    terminated: np.ndarray

    def toy_text(self, space: gym.Space) -> ToyText:
        """`P[state][action]` as rows of (probability, next state, reward, terminated), like Gymnasium's toy-text envs.

        Discrete observations are their own numbers; any others are numbered by their place in `states`.
        """
        count = batches.size(self.actions)
        names = self.states.tolist() if isinstance(space, gym.spaces.Discrete) else range(batches.size(self.states))
        plain = isinstance(self.actions, np.ndarray) and self.actions.ndim == 1
        actions = self.actions.tolist() if plain else range(count)
        table: ToyText = {name: {action: [] for action in actions} for name in names}
        columns = (self.pair, self.probability, self.next_state, self.reward, self.terminated)
        for pair, probability, state, reward, ends in zip(*(column.tolist() for column in columns), strict=True):
            table[names[pair // count]][actions[pair % count]].append((probability, names[state], reward, ends))
        for name, by_action in table.items():  # a state that episodes only end in absorbs
            for rows in by_action.values():
                rows[:] = rows or [(1.0, name, 0.0, True)]
        return table


def explore(
    model: WorldModel, starts: Batch, *, draws: int, exact: bool, max_states: int | None, rng: np.random.Generator
) -> FiniteMDP:
    """The states that can be reached from `starts`.

    With `exact`, outcomes are listed wherever the model can. Any other action is drawn `draws` times.
    """
    actions, table = _all_actions(model.action_space), model.dynamics.outcomes()
    count, roots = batches.size(actions), len(batches.distinct(starts)[0])
    if table is not None and table is model.dynamics:
        # It has one answer for any pair that it does not list, and all its states are far quicker taken at once.
        starts, draws, states = batches.concatenate([starts, table.states]), 1, _States(None)
    else:
        states = _States(max_states or MAX_STATES)
    # Only a step that a plan could take may raise, and those are not known until the end.
    lenient = model.with_task(unknown="pessimistic") if model.unknown == "raise" else model
    opened: set[int] = set()
    parts: list[tuple[np.ndarray, ...]] = []
    waiting = states.number(starts)
    pairs_a_call = max(1, _BYTES_A_CALL // (draws * (batches.row_bytes(starts) + 64)))
    while fresh := sorted(set(waiting.tolist()) - opened):
        opened.update(fresh)
        pairs, done = (np.array(fresh)[:, None] * count + np.arange(count)).ravel(), len(parts)
        for part in np.array_split(pairs, -(-len(pairs) // pairs_a_call)):
            step = batches.take(states.obs, part // count), batches.take(actions, part % count)
            for row, probability, outcome in _outcomes(lenient, *step, draws, exact, rng):
                columns = part[row], probability, states.number(outcome.next_obs), *outcome[1:]
                parts.append(_tally(*columns))
        waiting = np.concatenate([next_state[~ends] for _, _, next_state, _, ends, _ in parts[done:]])
    *columns, known = batches.concatenate(parts)
    whole = FiniteMDP(states.obs, actions, *columns)
    reached, rows = _reachable(whole, roots)
    _require_at_most(max_states, int(reached.sum()))
    if model.unknown == "raise":
        state, action = np.divmod(whole.pair[rows & ~known], count)
        if (legal := legal_actions(model, states.obs, actions)[state, action]).any():
            model.sample(batches.take(states.obs, state[legal]), batches.take(actions, action[legal]), rng)
    number, (pair, probability, next_state, reward, ends) = reached.cumsum() - 1, batches.take(tuple(columns), rows)
    pair = number[pair // count] * count + pair % count
    return FiniteMDP(batches.take(states.obs, reached), actions, pair, probability, number[next_state], reward, ends)


def legal_actions(model: WorldModel, obs: Batch, actions: Batch, masks: np.ndarray | None = None) -> np.ndarray:
    """Bool (obs, actions), by `masks` or else by the model's own."""
    if masks is None and model.masks is None:
        return np.ones((batches.size(obs), batches.size(actions)), bool)
    masks = model.action_masks(obs) if masks is None else masks
    places = chosen(model.action_space, np.tile(np.arange(masks.shape[1]), (len(actions), 1)), actions)
    return np.asarray(masks[:, places].all(axis=2))


class _States:
    """Numbers observations in the order in which they are met."""

    def __init__(self, most: int | None) -> None:
        self.most = most
        self.obs: Batch = None
        self._numbers: dict[bytes, int] = {}

    def number(self, obs: Batch) -> np.ndarray:
        first, inverse = batches.distinct(obs)
        obs, numbers, before = batches.take(obs, first), self._numbers, len(self._numbers)
        found = np.array([numbers.setdefault(key, len(numbers)) for key in batches.row_keys(obs)])
        _require_at_most(self.most, len(numbers))
        if len(numbers) > before:
            new = batches.take(obs, found >= before)
            self.obs = batches.concatenate([self.obs, new]) if before else new
        return found[inverse]


class TooManyStates(ValueError):
    pass


def _require_at_most(max_states: int | None, count: int) -> None:
    if max_states is not None and count > max_states:
        raise TooManyStates(
            f"The model's states are continuous, or more than max_states={max_states:,} can be reached. "
            "Plan with MPC, train an agent, or raise max_states."
        )


def _outcomes(
    model: WorldModel, obs: Batch, action: Batch, draws: int, exact: bool, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray, Outcome]]:
    """Outcomes under the model's task, each with its row and its probability."""
    rest = np.arange(batches.size(obs))
    for row, probability, outcome in model.dynamics.listed(obs, action) if exact else ():
        yield row, probability, model.under_task(*batches.take((obs, action), row), outcome)
        rest = np.setdiff1d(rest, row)
    if len(rest):
        outcome = model.sample_unchecked(*batches.repeat(batches.take((obs, action), rest), draws), rng)
        yield rest.repeat(draws), np.full(len(rest) * draws, 1 / draws), outcome


def _reachable(mdp: FiniteMDP, roots: int) -> tuple[np.ndarray, np.ndarray]:
    """The states that can be reached from the first `roots`, and the rows of those in which an episode goes on."""
    count, state, going_on = batches.size(mdp.states), mdp.pair // batches.size(mdp.actions), ~mdp.terminated
    edges = np.r_[state[going_on], np.full(roots, count)], np.r_[mdp.next_state[going_on], np.arange(roots)]
    graph = sparse.csr_matrix((np.ones(len(edges[0])), edges), shape=(count + 1, count + 1))
    rows = np.isin(state, sparse.csgraph.breadth_first_order(graph, count, return_predecessors=False))
    return np.bincount(np.r_[state[rows], mdp.next_state[rows]], minlength=count) > 0, rows


def _all_actions(space: gym.Space) -> Batch:
    adapter = ActionAdapter(space)
    flat: Any = adapter.space
    if not isinstance(flat, gym.spaces.Box):
        counts = np.full(flat.shape, 2) if isinstance(flat, gym.spaces.MultiBinary) else getattr(flat, "nvec", None)
        counts = np.atleast_1d(flat.n if counts is None else counts)
        if counts.prod(dtype=float) <= _MOST_ACTIONS:
            return adapter(
                np.indices(counts.tolist()).reshape(len(counts), -1).T.reshape(-1, *flat.shape).astype(flat.dtype)
            )
    raise ValueError(f"ValueIteration needs at most {_MOST_ACTIONS:,} distinct actions, not {space}. Plan with MPC.")


def _tally(
    pair: np.ndarray, share: np.ndarray, next_state: np.ndarray, reward: np.ndarray, ends: np.ndarray, known: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The same columns, with one row for each distinct outcome."""
    values, kind = np.unique(reward, return_inverse=True)
    few = len(values) <= 64
    key = ((((pair - pair.min()) * (next_state.max() + 1) + next_state) * 2 + ends) * 2 + known) * 64 + kind * few
    _, first, inverse = np.unique(key, return_index=True, return_inverse=True)
    probability = np.bincount(inverse, share)
    rewards = reward[first] if few else np.bincount(inverse, share * reward) / probability.clip(1e-300)
    return pair[first], probability, next_state[first], rewards, ends[first], known[first]
