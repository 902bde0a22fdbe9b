"""The true distributions of envs that expose them: our grids, and toy-text envs with a table `P`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.envs.grid import ExactOutcome, GridWorld
from worldmodels.evaluation.played import Played

# These pass every step on as it is.
_TRANSPARENT = (
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.RecordVideo,
    gym.wrappers.RenderCollection,
    gym.wrappers.HumanRendering,
)


class NoExactDynamics(TypeError):
    pass


@dataclass(frozen=True)
class ExactDynamics:
    states: np.ndarray  # the observations from which an episode can go on
    actions: range
    outcomes: Callable[[Any, int], list[ExactOutcome]]
    legal_states: Callable[[Any], np.ndarray]  # the observations that count as valid after the given one
    is_scored: Callable[[Any, int], bool] = lambda obs, action: True
    measured_steps: int = 0  # the played steps that the odds were counted from, if they are not exact


def exact_dynamics(env: gym.Env, rng: np.random.Generator) -> ExactDynamics:
    """The dynamics of `env` as it is wrapped: its own table if played steps agree with that, else their counts."""
    table, layer = _unwrapped_dynamics(env, rng), env
    while isinstance(layer, gym.Wrapper) and type(layer) in _TRANSPARENT:
        layer = layer.env
    if layer is env.unwrapped:
        return table
    played = Played(env, int(rng.integers(1 << 31)))
    if played.agrees_with(table.outcomes):
        return table
    seen = played.observations()
    states = [obs for obs in seen if any(played.is_measured(obs, action) for action in table.actions)]
    if not states:
        raise NoExactDynamics(f"The wrappers of {env} change its dynamics, and its states recur too seldom.")
    return ExactDynamics(
        np.stack(states), table.actions, played.outcomes, lambda _: seen, played.is_measured, played.steps
    )


def _unwrapped_dynamics(env: gym.Env, rng: np.random.Generator) -> ExactDynamics:
    base: Any = env.unwrapped
    if not isinstance(base, GridWorld) and not isinstance(getattr(base, "P", None), Mapping | list):
        raise NoExactDynamics(f"{base} does not expose its exact dynamics (a toy-text table P).")
    if (env.observation_space, env.action_space) != (base.observation_space, base.action_space):
        raise NoExactDynamics(f"The wrappers of {env} change its spaces.")
    actions = range(base.action_space.start, base.action_space.start + base.action_space.n)
    if isinstance(base, GridWorld):
        return ExactDynamics(base.states(rng), actions, base.outcomes, base.legal_states)

    def outcomes(state: Any, action: int) -> list[ExactOutcome]:
        return [ExactOutcome(p, int(s), float(r), bool(end)) for p, s, r, end in base.P[int(state)][action] if p > 0]

    def is_legal(state: Any, action: int) -> bool:
        # `collect` takes no illegal action, so a model is not asked about one.
        return not callable(masks := getattr(base, "action_mask", None)) or bool(
            masks(int(state))[action - actions.start]
        )

    weights = getattr(base, "initial_state_distrib", None)
    starts = np.flatnonzero(weights) if weights is not None else [env.reset(seed=seed)[0] for seed in range(200)]
    live, seen = _reachable(map(int, starts), actions, outcomes)
    return ExactDynamics(np.array(sorted(live)), actions, outcomes, lambda _: np.array(sorted(seen)), is_legal)


def _reachable(
    starts: Iterable[int], actions: range, outcomes: Callable[[Any, int], list[ExactOutcome]]
) -> tuple[set[int], set[int]]:
    """The states that an episode can go on from, and those together with the ones it can end in."""
    live = set(starts)
    seen, frontier = set(live), list(live)
    while frontier:
        state = frontier.pop()
        for outcome in (outcome for action in actions for outcome in outcomes(state, action)):
            seen.add(outcome.next_obs)
            if not outcome.terminated and outcome.next_obs not in live:
                live.add(outcome.next_obs)
                frontier.append(outcome.next_obs)
    return live, seen


def exact_return(env: gym.Env, policy: Callable[[Any], Any] | str, *, horizon: int) -> float:
    """The expected undiscounted return from the env's start, by backward induction over its true dynamics.

    `policy` is "optimal", "random", or a deterministic function of one observation. The start must be fixed.
    """
    truth = exact_dynamics(env, np.random.default_rng(0))
    if truth.measured_steps:
        raise TypeError(f"The wrappers of {env} change its dynamics, so it has no exact return. Use compare.")
    number = {key: index for index, key in enumerate(batches.row_keys(truth.states))}

    def number_of(obs: Any) -> int:
        return number[batches.row_keys(np.asarray(obs, truth.states.dtype)[None])[0]]

    reward = np.zeros((len(number), len(truth.actions)))
    moves = np.zeros((*reward.shape, len(number)))
    for state, action in np.ndindex(reward.shape):
        for outcome in truth.outcomes(truth.states[state], truth.actions[action]):
            reward[state, action] += outcome.probability * outcome.reward
            if not outcome.terminated:
                moves[state, action, number_of(outcome.next_obs)] += outcome.probability
    chosen = None if isinstance(policy, str) else [truth.actions.index(int(policy(obs))) for obs in truth.states]
    value = np.zeros(len(number))
    for _ in range(horizon):
        quality = reward + moves @ value
        if chosen is None:
            value = quality.max(axis=1) if policy == "optimal" else quality.mean(axis=1)
        else:
            value = quality[np.arange(len(number)), chosen]
    return float(value[number_of(env.reset(seed=0)[0])])
