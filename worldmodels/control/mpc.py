"""Sampling-based model-predictive control."""

from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from worldmodels.control.planner import Planner
from worldmodels.control.tracking import Tracker
from worldmodels.data import batches
from worldmodels.data.adapters import ActionAdapter
from worldmodels.data.arguments import require_count
from worldmodels.data.batches import Batch
from worldmodels.data.masks import mask_parts, next_legal_actions
from worldmodels.data.randomness import spawn_seeds
from worldmodels.data.spaces import bounds
from worldmodels.model.rollout import Rollout, Turn
from worldmodels.model.state import State, advance, given_of
from worldmodels.model.step_cost import StepCost
from worldmodels.model.world_model import WorldModel, as_model

_ELITE_SHARE = 0.1
_KNOT_SPACING = 4  # steps between the independent values of a continuous plan
_SHARPNESS = 1.0  # of the soft maximum, per standard deviation of returns
_PLANS, _ROUNDS = 96, 3
_MICROSECONDS = 40_000  # for an action; the costs are rough, and this leaves room
# Each size gives way down to these values, in this order.
_CUTS = (
    *(("outcomes", 4), ("plans", 64), ("horizon", 20), ("outcomes", 2), ("plans", 48), ("rounds", 2)),
    *(("horizon", 10), ("outcomes", 1), ("rounds", 1), ("horizon", 4), ("plans", 24), ("horizon", 1), ("plans", 8)),
)


class _Size(NamedTuple):
    horizon: int
    plans: int
    outcomes: int
    rounds: int


def _affordable(wanted: _Size, fixed: dict[str, int | None], cost: StepCost) -> _Size:
    """Sizes that the user has fixed stay. They do not count, or a long horizon would take away the plans."""
    size = wanted._replace(**{name: min(value, getattr(wanted, name)) for name, value in fixed.items() if value})
    for name, least in _CUTS:
        while (
            getattr(size, name) > least
            and size.rounds * size.horizon * cost.of(size.plans * size.outcomes) > _MICROSECONDS
        ):
            size = size._replace(**{name: getattr(size, name) - 1})
    return size._replace(**{name: value for name, value in fixed.items() if value})


class MPC(Planner):
    """At each step, search for the best next `horizon` actions by the cross-entropy method, and take the first.

    Each of `plans` candidates is scored by its mean discounted return over `outcomes` draws, and nothing after
    a termination counts. In a model with memory, `predict` returns a state to pass back, as a recurrent agent's does.
    All plans meet the same stretches of the given columns.
    Sizes that are left out follow from what a step of the model costs, so that an action takes under 50 ms.
    """

    def __init__(
        self,
        model: WorldModel | str | Path,
        *,
        horizon: int | None = None,
        seed: int | None = None,
        plans: int | None = None,
        outcomes: int | None = None,
        rounds: int | None = None,
        gamma: float = 0.99,
    ) -> None:
        super().__init__(as_model(model), gamma)
        for name, value in {"horizon": horizon, "plans": plans, "outcomes": outcomes, "rounds": rounds}.items():
            require_count(name, value, most=10_000)
        self._rng = np.random.default_rng(spawn_seeds(seed, 1)[0])
        self._actions = ActionAdapter(self.model.action_space, self.model.experience.action_range)
        # Discrete tasks tend to pay only at an end, which has to be seen from afar.
        usual = 20 if isinstance(self._actions.space, gym.spaces.Box) else 60
        wanted = _Size(min(usual, self.model.time_limit or usual), _PLANS, 16 if self._is_noisy() else 2, _ROUNDS)
        self.horizon, self.plans, self.outcomes, self.rounds = _affordable(
            wanted, {"horizon": horizon, "plans": plans, "outcomes": outcomes, "rounds": rounds}, self.model.step_cost
        )
        self._tracker = Tracker(self.model.memory.filter) if self.model.memory else None

    def act(self, obs: Batch, masks: np.ndarray | None = None) -> Batch:
        return self.act_after(obs, masks, None, None)[0]

    def act_after(self, obs: Batch, masks: np.ndarray | None, state: Any, episode_start: Any) -> tuple[Batch, Any]:
        if self._tracker is None:
            return self._search(obs, None, masks), None
        memory = self._tracker.present(obs, state, episode_start)
        action = self._search(obs, memory, masks)
        return action, self._tracker.after(memory, obs, action)

    def _starts(self, obs: Batch, memory: np.ndarray | None) -> State:
        """A state for each outcome of each plan of each row."""
        row, _, outcome = np.indices([batches.size(obs), self.plans, self.outcomes]).reshape(3, -1)
        state = State(batches.take(obs, row), None if memory is None else memory[row, outcome % memory.shape[1]])
        if self.model.replay is None:
            return state
        places = self.model.replay.find(
            given_of(self.model, obs).repeat(self.outcomes, axis=0), self._rng, vaguely=True
        )
        return state._replace(place=places[row * self.outcomes + outcome])

    def _search(self, obs: Batch, memory: np.ndarray | None, masks: np.ndarray | None) -> Batch:
        if masks is None and self.model.masks is not None:
            masks = self.model.masks(obs)
        space: Any = self._actions.space
        count, rows = batches.size(obs), np.arange(batches.size(obs))[:, None]
        is_real = isinstance(space, gym.spaces.Box)
        search = _Gaussian(space, count, self.horizon) if is_real else _Categorical(space, count, self.horizon, masks)
        elites, tried, starts = search.draw(0, self._rng), [], self._starts(obs, memory)
        for _ in range(self.rounds):
            plans = np.concatenate([elites, search.draw(self.plans - elites.shape[1], self._rng)], axis=1)
            returns = self._returns(starts, plans)
            elites = plans[rows, np.argsort(-returns, axis=1)[:, : max(1, round(_ELITE_SHARE * self.plans))]]
            search.refit(elites)
            tried.append((plans[:, :, 0], returns))
        firsts, returns = (np.concatenate(part, axis=1) for part in zip(*tried, strict=True))
        return self._legal(search.choose(firsts, returns).reshape(count, *space.shape).astype(space.dtype), masks)

    def _legal(self, planned: np.ndarray, masks: np.ndarray | None) -> Batch:
        """The env's actions. A plan is made before its states are known, so one that turns out illegal gives way."""
        action = self._actions(planned)
        return action if masks is None else next_legal_actions(self.model.action_space, masks, action)

    def _returns(self, starts: State, plans: np.ndarray) -> np.ndarray:
        """(rows, plans) from plans of shape (rows, plans, horizon, values)."""
        space: Any = self._actions.space
        steps = plans.reshape(-1, self.horizon, *space.shape).astype(space.dtype).repeat(self.outcomes, axis=0)
        rollout = Rollout.starting_at(self.model, starts, steps=self.horizon)

        def act(turn: Turn) -> Batch:  # first actions keep to the caller's masks already
            return self._legal(steps[turn.rows, turn.index], turn.masks if turn.index else None)

        returns = np.zeros(len(steps))
        for turn, outcome in rollout.run(act, self._rng):
            returns[turn.rows] += self.gamma**turn.index * outcome.reward
        return returns.reshape(*plans.shape[:2], self.outcomes).mean(axis=2)

    def _is_noisy(self) -> bool:
        """Whether two draws of a step differ by more than a small part of the step itself."""
        if self.model.replay is not None:
            return True
        model = self.model.with_task(unknown="flag")
        (obs, action, _) = batches.take(self.model.experience.examples, slice(256))
        state = model.logged_states.take(slice(batches.size(obs))) if model.memory else State(obs)
        obs, (first, second) = state.obs, (advance(model, state, action, self._rng)[0] for _ in range(2))
        start, one, other = map(batches.as_matrix, (obs, first.next_obs, second.next_obs))
        noisy_state = (np.abs(one - other).mean(axis=0) > 0.1 * np.abs(one - start).mean(axis=0)).any()
        return bool(noisy_state or np.abs(first.reward - second.reward).mean() > 0.2 * first.reward.std())


class _Gaussian:
    """Smooth plans: white noise averages out in most systems, and never finds a sustained push."""

    def __init__(self, space: gym.spaces.Box, rows: int, horizon: int) -> None:
        self.low, self.high = space.low.ravel(), space.high.ravel()
        self.mean = np.zeros((rows, 1, horizon, len(self.low))) + (self.low + self.high) / 2
        self.spread = np.zeros_like(self.mean) + (self.high - self.low) / 2
        knots = np.arange(0, horizon + _KNOT_SPACING, _KNOT_SPACING)
        blend = (1 - np.abs(np.arange(horizon)[:, None] - knots) / _KNOT_SPACING).clip(0)
        self.blend = blend / np.linalg.norm(blend, axis=1, keepdims=True)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        noise = self.blend @ rng.standard_normal((len(self.mean), count, self.blend.shape[1], len(self.low)))
        plans: np.ndarray = (self.mean + self.spread * noise).clip(self.low, self.high)
        return plans

    def refit(self, elites: np.ndarray) -> None:
        self.mean, self.spread = elites.mean(axis=1, keepdims=True), elites.std(axis=1, keepdims=True)

    def choose(self, firsts: np.ndarray, returns: np.ndarray) -> np.ndarray:
        chosen: np.ndarray = firsts[np.arange(len(firsts)), returns.argmax(axis=1)]
        return chosen


class _Categorical:
    def __init__(self, space: gym.Space, rows: int, horizon: int, masks: np.ndarray | None) -> None:
        sizes = bounds(space)[1].ravel().astype(np.int64) + 1
        self.options = np.arange(sizes.max())
        allowed = np.tile(self.options < sizes[:, None], (rows, 1, horizon, 1, 1))
        if masks is not None:
            for index, part in enumerate(mask_parts(space)):
                allowed[:, 0, 0, index, : sizes[index]] = masks[:, part]
        self.probabilities = self.uniform = allowed / allowed.sum(axis=4, keepdims=True)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        shape = (len(self.probabilities), count, *self.probabilities.shape[2:4])
        plans: np.ndarray = (self.probabilities.cumsum(axis=4) > rng.random(shape)[..., None]).argmax(axis=4)
        return plans

    def refit(self, elites: np.ndarray) -> None:
        self.probabilities = (
            0.75 * (elites[..., None] == self.options).mean(axis=1, keepdims=True) + 0.25 * self.uniform
        )

    def choose(self, firsts: np.ndarray, returns: np.ndarray) -> np.ndarray:
        """The first action with the best soft maximum of returns.

        The single best plan is mostly luck where returns are noisy, and where they tie it may be a narrow escape.
        """
        spread = returns.std(axis=1, keepdims=True).clip(1e-12)
        weight = np.exp(_SHARPNESS * (returns - returns.max(axis=1, keepdims=True)) / spread)
        taken = firsts[..., None] == self.options
        chosen: np.ndarray = ((taken * weight[..., None, None]).sum(axis=1) / (taken.sum(axis=1) + 1)).argmax(axis=2)
        return chosen
