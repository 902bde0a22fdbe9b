"""Exact planning in a model that has finitely many states."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import sparse
from tabulate import tabulate

from worldmodels.control.planner import Planner
from worldmodels.data import batches
from worldmodels.data.adapters import ActionAdapter
from worldmodels.data.arguments import require_count
from worldmodels.data.batches import Batch
from worldmodels.data.randomness import spawn_seeds
from worldmodels.model.world_model import WorldModel, as_model

MAX_STATES = 20_000
_MOST_ACTIONS = 1024
_BYTES_A_CALL = 1 << 24
_MOST_SWEEPS, _TOLERANCE = 10_000, 1e-8
_SHOWN_STATES, _SHOWN_COLUMNS = 30, 12

ToyText = dict[int, dict[int, list[tuple[float, int, float, bool]]]]


@dataclass(frozen=True, eq=False)
class FiniteMDP:
    """A model's reachable states and what its draws from them came to, one row for each distinct outcome."""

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


def explore(model: WorldModel, starts: Batch, *, draws: int, max_states: int, rng: np.random.Generator) -> FiniteMDP:
    """Find the states that can be reached from `starts`, by sampling each action `draws` times in each."""
    actions = _all_actions(model.action_space)
    action_count = batches.size(actions)
    numbers: dict[bytes, int] = {}
    states: list[Batch] = []

    def number(obs: Batch) -> np.ndarray:
        first, inverse = batches.distinct(obs)
        found = []
        for row, key in zip(first, batches.row_keys(batches.take(obs, first)), strict=True):
            if key not in numbers:
                numbers[key] = len(states)
                states.append(batches.take(obs, [row]))
            found.append(numbers[key])
        if len(states) > max_states:
            raise ValueError(
                f"The model's states are continuous, or more than max_states={max_states:,} can be reached. "
                "Plan with MPC, train an agent, or raise max_states."
            )
        return np.array(found)[inverse]  # type: ignore[no-any-return]

    waiting = set(number(starts).tolist())
    opened, tables = set(waiting), []
    pairs_a_call = max(1, _BYTES_A_CALL // (draws * (batches.row_bytes(starts) + 64)))
    while waiting:
        pairs = (np.array(sorted(waiting))[:, None] * action_count + np.arange(action_count)).ravel()
        waiting = set()
        for part in np.array_split(pairs, -(-len(pairs) // pairs_a_call)):
            obs = batches.concatenate(states[state] for state in part // action_count)
            outcome = model.sample(*batches.repeat((obs, batches.take(actions, part % action_count)), draws), rng)
            next_state = number(outcome.next_obs)
            tables.append(_tally(part.repeat(draws), next_state, outcome.reward, outcome.terminated, draws))
            waiting |= set(np.unique(next_state[~outcome.terminated]).tolist()) - opened
            opened |= waiting
    return FiniteMDP(batches.concatenate(states), actions, *batches.concatenate(tables))


class ValueIteration(Planner):
    """The optimal policy of a model with finitely many states, pictures included, with SB3's `predict`.

    It plans for the states that can be reached from the model's starts, and plans again if `predict` meets
    another. `P` is the model as a toy-text table, and `values` the value of each of `mdp.states`.
    Printed, it shows the policy.
    """

    def __init__(
        self,
        model: WorldModel | str | Path,
        *,
        gamma: float = 0.99,
        seed: int | None = None,
        draws: int = 2000,
        max_states: int = MAX_STATES,
    ) -> None:
        super().__init__(as_model(model), gamma)
        require_count("draws", draws)
        self._rng = np.random.default_rng(spawn_seeds(seed, 1)[0])
        self._draws, self._max_states = draws, max_states
        self._best: dict[bytes, int] = {}
        self.mdp, self.values = self._plan(self.model.experience.starts)

    @property
    def P(self) -> ToyText:
        return self.mdp.toy_text(self.model.observation_space)

    def act(self, obs: Batch) -> Batch:
        keys = batches.row_keys(obs)
        if new := [row for row, key in enumerate(keys) if key not in self._best]:
            self._plan(batches.take(obs, new))
        return batches.take(self.mdp.actions, [self._best[key] for key in keys])

    def __str__(self) -> str:
        planned = np.unique(self.mdp.pair // batches.size(self.mdp.actions))
        heading, names = f"Planned for {len(planned):,} states", self.model.description
        if batches.as_matrix(batches.take(self.mdp.states, [0])).size > _SHOWN_COLUMNS:
            return heading
        obs, values = batches.take(self.mdp.states, planned), self.values[planned]
        states, actions = batches.as_matrix(obs), batches.as_matrix(self.act(obs))
        lines = [
            [*_cells(names.name_obs, states[row]), *_cells(names.name_action, actions[row]), f"{values[row]:.4g}"]
            for row in np.lexsort(states.T[::-1])[:_SHOWN_STATES]
        ]
        obs_names = names.obs_names or ["obs"] * states.shape[1]
        action_names = names.action_names or ["action"] * actions.shape[1]
        heading += f"; the first {_SHOWN_STATES}:" if len(planned) > _SHOWN_STATES else ":"
        return f"{heading}\n{tabulate(lines, [*obs_names, *action_names, 'value'], disable_numparse=True)}"

    def _plan(self, starts: Batch) -> tuple[FiniteMDP, np.ndarray]:
        # A few draws are enough to find that a world is far too large, and take a moment instead of minutes.
        explore(self.model, starts, draws=4, max_states=self._max_states, rng=self._rng)
        mdp = explore(self.model, starts, draws=self._draws, max_states=self._max_states, rng=self._rng)
        shape = batches.size(mdp.states), batches.size(mdp.actions)
        going_on = mdp.probability * ~mdp.terminated
        moves = sparse.csr_array((going_on, (mdp.pair, mdp.next_state)), shape=(shape[0] * shape[1], shape[0]))
        reward = np.bincount(mdp.pair, mdp.probability * mdp.reward, moves.shape[0])
        values = np.zeros(shape[0])
        for _ in range(_MOST_SWEEPS if self.gamma < 1 else self.model.time_limit or _MOST_SWEEPS):
            quality = (reward + self.gamma * (moves @ values)).reshape(shape)
            values, old = quality.max(axis=1), values
            if np.abs(values - old).max() <= _TOLERANCE * np.abs(reward).max():
                break
        keys, best = batches.row_keys(mdp.states), quality.argmax(axis=1)
        for state in np.unique(mdp.pair // shape[1]):
            self._best.setdefault(keys[state], int(best[state]))
        return mdp, values


def _cells(name: Callable[[np.ndarray], dict[str, Any]], row: np.ndarray) -> list[str]:
    return [value if isinstance(value, str) else f"{value:.10g}" for value in name(row).values() or row]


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
    pair: np.ndarray, next_state: np.ndarray, reward: np.ndarray, terminated: np.ndarray, draws: int
) -> tuple[np.ndarray, ...]:
    values, kind = np.unique(reward, return_inverse=True)
    few = len(values) <= 64
    key = (((pair - pair.min()) * (next_state.max() + 1) + next_state) * 2 + terminated) * 64 + kind * few
    _, first, inverse, counts = np.unique(key, return_index=True, return_inverse=True, return_counts=True)
    rewards = reward[first] if few else np.bincount(inverse, reward) / counts
    return pair[first], counts / draws, next_state[first], rewards, terminated[first]
