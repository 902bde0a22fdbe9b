"""Exact planning in a model that has finitely many states."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from tabulate import tabulate

from worldmodels.control.finite_mdp import FiniteMDP, TooManyStates, ToyText, explore, legal_actions
from worldmodels.control.planner import Planner
from worldmodels.data import batches
from worldmodels.data.arguments import require_count
from worldmodels.data.batches import Batch
from worldmodels.data.randomness import spawn_seeds
from worldmodels.model.world_model import WorldModel, as_model

_MOST_SWEEPS, _TOLERANCE = 10_000, 1e-8
_SHOWN_STATES, _SHOWN_COLUMNS = 30, 12


class ValueIteration(Planner):
    """The optimal policy of a model with finitely many states, pictures included, with SB3's `predict`.

    It plans for the states that can be reached from the model's starts, and plans again if `predict` meets
    another. `P` is the model as a toy-text table, and `values` the value of each of `mdp.states`.
    Printed, it shows the policy. Where the model does not list an action's outcomes, they are drawn `draws` times.
    For a network, `max_states` is 200,000 by default.
    """

    def __init__(
        self,
        model: WorldModel | str | Path,
        *,
        gamma: float = 0.99,
        seed: int | None = None,
        draws: int = 2000,
        max_states: int | None = None,
    ) -> None:
        super().__init__(as_model(model), gamma)
        require_count("draws", draws)
        if self.model.memory or self.model.replay:
            warnings.warn(
                "ValueIteration plans from one observation, with given columns held still, so it leaves out some of "
                "what this model knows. MPC and train_agent use all of it.",
                stacklevel=2,
            )
        self._rng = np.random.default_rng(spawn_seeds(seed, 1)[0])
        self._draws, self._max_states = draws, max_states
        self._action_values: dict[bytes, np.ndarray] = {}
        self.mdp, self.values = self._plan(self.model.experience.starts)

    @property
    def P(self) -> ToyText:
        return self.mdp.toy_text(self.model.observation_space)

    def act(self, obs: Batch, masks: np.ndarray | None = None) -> Batch:
        keys = batches.row_keys(obs)
        if new := [row for row, key in enumerate(keys) if key not in self._action_values]:
            self._plan(batches.take(obs, new))
        legal = legal_actions(self.model, obs, self.mdp.actions, masks)
        action_values = np.where(legal, [self._action_values[key] for key in keys], -np.inf)
        return batches.take(self.mdp.actions, action_values.argmax(axis=1))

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

    def _explored(self, starts: Batch) -> FiniteMDP:
        search = partial(explore, self.model, starts, max_states=self._max_states, rng=self._rng)
        if self.model.dynamics.outcomes() is None:
            search(draws=4, exact=False)  # enough to find in a moment that a world is far too large
        try:
            return search(draws=self._draws, exact=True)
        except TooManyStates:  # a network's faintest outcomes may lead to many more states than draws would meet
            return search(draws=self._draws, exact=False)

    def _plan(self, starts: Batch) -> tuple[FiniteMDP, np.ndarray]:
        mdp = self._explored(starts)
        shape = batches.size(mdp.actions), batches.size(mdp.states)  # NumPy is far quicker at a maximum over axis 0
        state, action = np.divmod(mdp.pair, shape[0])
        row, going_on = action * shape[1] + state, self.gamma * mdp.probability * ~mdp.terminated
        moves = sparse.csr_array((going_on, (row, mdp.next_state)), shape=(shape[0] * shape[1], shape[1]))
        reward = np.bincount(row, mdp.probability * mdp.reward, moves.shape[0])
        legal_reward = np.where(legal_actions(self.model, mdp.states, mdp.actions).T.ravel(), reward, -np.inf)
        values, tolerance = np.zeros(shape[1]), _TOLERANCE * np.abs(reward).max()
        for _ in range(_MOST_SWEEPS if self.gamma < 1 else self.model.time_limit or _MOST_SWEEPS):
            later = moves @ values
            values, old = (legal_reward + later).reshape(shape).max(axis=0), values
            if np.abs(values - old).max() <= tolerance:
                break
        keys, action_values = batches.row_keys(mdp.states), (reward + later).reshape(shape).T
        for planned in np.unique(state).tolist():
            self._action_values.setdefault(keys[planned], action_values[planned])
        return mdp, values


def _cells(name: Callable[[np.ndarray], dict[str, Any]], row: np.ndarray) -> list[str]:
    return [value if isinstance(value, str) else f"{value:.10g}" for value in name(row).values() or row]
