"""Whether `estimate_return` is right or says that it may not be. These are rows of the trust benchmark."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from worldmodels.benchmarks import operations
from worldmodels.benchmarks.runner import Case, Result
from worldmodels.data.collect import collect
from worldmodels.data.policies import PolicyRunner
from worldmodels.evaluation.compare import real_returns
from worldmodels.evaluation.returns import estimate_return
from worldmodels.fitting import fit

Policy = Callable[[Any], Any]


class Task(NamedTuple):
    make: Callable[[], gym.Env]
    far: list[Policy]  # three policies that are unlike random play


def _pilot(obs: Any) -> Any:
    from gymnasium.envs.box2d.lunar_lander import heuristic

    return heuristic(type("Lander", (), {"continuous": False, "unwrapped": property(lambda self: self)})(), obs)


def _balance(obs: Any) -> int:
    return int(obs[2] + 0.3 * obs[3] + 0.02 * obs[0] + 0.05 * obs[1] > 0)


def _swing(obs: Any) -> Any:
    return np.clip(
        [-10 * obs[1] - 2 * obs[2] if obs[0] > 0.85 else 2 * np.sign(obs[2] * (14 - 15 * obs[0] - obs[2] ** 2 / 2))],
        -2,
        2,
    )


TASKS = {
    "cartpole": Task(partial(gym.make, "CartPole-v1"), [_balance, lambda obs: int(obs[2] > 0), lambda obs: 1]),
    "pendulum": Task(partial(gym.make, "Pendulum-v1"), [_swing, lambda obs: [2.0], lambda obs: [-np.sign(obs[2])]]),
    "lander": Task(partial(gym.make, "LunarLander-v3"), [_pilot, lambda obs: 0, lambda obs: 2 * int(obs[3] < -0.3)]),
    "hopper": Task(
        partial(gym.make, "Hopper-v5"),
        [lambda obs: np.zeros(3), lambda obs: np.full(3, 0.3), lambda obs: np.clip(-3 * obs[2:5], -1, 1)],
    ),
    "frozenlake": Task(
        partial(gym.make, "FrozenLake-v1"), [lambda obs: int("0333000031000210"[obs]), lambda obs: 1, lambda obs: 2]
    ),
    "inventory": Task(
        partial(operations.Inventory, 20, 11, 4.0, 3.0, 0.0),
        [lambda obs: max(0, 7 - obs), lambda obs: 10, lambda obs: 2],
    ),
}


def estimates(task: Task, seed: int) -> Result:
    """A model of 10,000 random steps judges random play, two policies near it and three far from it."""
    env, rng = task.make(), np.random.default_rng(seed)
    data = collect(env, 10_000, seed=seed, progress=False)
    with warnings.catch_warnings(action="ignore"):
        model = fit(data, seed=seed, progress=False)
    env.action_space.seed(seed)

    def near(policy: Policy) -> Policy:
        return lambda obs: policy(obs) if rng.random() < 0.2 else env.action_space.sample()

    pairs = []
    for policy in (None, *map(near, task.far[:2]), *task.far):
        estimate = estimate_return(policy, model, seed=seed)
        runner = PolicyRunner(policy, env, seed=seed)
        real = real_returns(runner, env, 200 if estimate.length > 50 else 500, data.time_limit or 1000, seed + 1000)[
            0
        ].mean()
        pairs.append({"real": real, "holds": bool(estimate.low <= real <= estimate.high), **estimate.to_dict()})
    logged = np.bincount(data.episode, data.reward)[np.bincount(data.episode, data.terminated | data.truncated) > 0]
    own = pairs[0]
    return {
        "of 6, right or warned": sum(pair["holds"] or bool(pair["warnings"]) for pair in pairs),
        "warned": sum(bool(pair["warnings"]) for pair in pairs),
        "logging policy right and not warned": int(own["holds"] and not own["warnings"]),
        "its width, over the logged range": (own["high"] - own["low"]) / np.ptp(logged),
        "pairs": pairs,
    }


CASES: dict[str, Case] = {f"estimates-{name}": partial(estimates, task) for name, task in TASKS.items()}
