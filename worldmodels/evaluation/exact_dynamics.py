"""The true distributions of envs that expose them: our grids, and toy-text envs with a table `P`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.spaces import require_same_spaces
from worldmodels.envs.grid import ExactOutcome, GridWorld


@dataclass(frozen=True)
class ExactDynamics:
    states: np.ndarray  # the observations from which an episode can go on
    actions: range
    outcomes: Callable[[Any, int], list[ExactOutcome]]
    legal_states: Callable[[Any], np.ndarray]  # the observations that count as valid after the given one


def exact_dynamics(env: gym.Env, rng: np.random.Generator) -> ExactDynamics:
    base: Any = env.unwrapped
    if not isinstance(base, GridWorld) and not hasattr(base, "P"):
        raise TypeError(
            f"{base} does not expose its exact dynamics (a toy-text table P). Evaluate on held-out transitions "
            "instead: evaluate(model, collect(env, 5000))."
        )
    require_same_spaces(env, base, "the wrapped env", "the env whose dynamics are known")
    actions = range(base.action_space.start, base.action_space.start + base.action_space.n)
    if isinstance(base, GridWorld):
        return ExactDynamics(base.states(rng), actions, base.outcomes, base.legal_states)

    def outcomes(state: Any, action: int) -> list[ExactOutcome]:
        return [ExactOutcome(p, int(s), float(r), bool(end)) for p, s, r, end in base.P[int(state)][action] if p > 0]

    weights = getattr(base, "initial_state_distrib", None)
    starts = np.flatnonzero(weights) if weights is not None else [env.reset(seed=seed)[0] for seed in range(200)]
    live, seen = _reachable(map(int, starts), actions, outcomes)
    return ExactDynamics(np.array(sorted(live)), actions, outcomes, lambda _: np.array(sorted(seen)))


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
