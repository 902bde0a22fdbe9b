"""Planners inside a model: how good their plans are, and how long they take."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.benchmarks.operations import game_2048
from worldmodels.benchmarks.runner import Case, Result, timed
from worldmodels.control.mpc import MPC
from worldmodels.control.value_iteration import ValueIteration
from worldmodels.data.collect import collect
from worldmodels.data.policies import PolicyRunner
from worldmodels.data.readers.table import read_table
from worldmodels.data.time_limits import time_limit_of
from worldmodels.evaluation.compare import real_returns
from worldmodels.evaluation.exact_dynamics import exact_return
from worldmodels.fitting import fit

_LONGEST = 500


def value_iteration(env_id: str, family: str, seed: int) -> Result:
    env = gym.make(env_id)
    model = fit(collect(env, 100_000, seed=seed, progress=False), family, seed=seed, progress=False)
    planner, seconds = timed(ValueIteration, model, seed=seed)
    policies: list[Any] = [lambda obs: planner.predict(obs)[0], "optimal", "random"]
    planned, best, random = (exact_return(env, policy, horizon=100) for policy in policies)
    return {"from random to optimal": (planned - random) / (best - random), "plan (s)": seconds}


def large_table(seed: int, rows: int = 100_000, states: int = 50_000) -> Result:
    """A log of episodes of 20 steps, each of which begins anywhere on a ring of places with arbitrary ids."""
    rng = np.random.default_rng(seed)
    action = rng.integers(4, size=(rows // 20, 20))
    moves = action + rng.integers(3, size=action.shape)
    after = rng.integers(states, size=(len(action), 1)) + moves.cumsum(axis=1)
    episode = np.arange(len(action)).repeat(20)
    ids = rng.permutation(states)
    columns = episode, ids[(after - moves) % states], action, after % 7 == 0, ids[after % states]
    roles = {"obs": "state", "action": "action", "reward": "reward", "next_obs": "next_state", "episode": "episode"}
    with tempfile.TemporaryDirectory() as folder:
        path, header = Path(folder) / "log.csv", "episode,state,action,reward,next_state"
        np.savetxt(path, np.column_stack([column.ravel() for column in columns]), "%d", ",", header=header, comments="")
        data, reading = timed(read_table, path, **roles)
    model, fitting = timed(fit, data, seed=seed, progress=False)
    planner, planning = timed(ValueIteration, model, seed=seed)
    return {"states": len(planner.values), "import (s)": reading, "fit (s)": fitting, "plan (s)": planning}


def mpc(world: Any, episodes: int, seed: int) -> Result:
    env = gym.make(world) if isinstance(world, str) else world()
    planner = MPC(fit(collect(env, 2000, seed=seed, progress=False), seed=seed, progress=False), seed=seed)
    limit, played = min(time_limit_of(env) or _LONGEST, _LONGEST), {}
    for name, policy in (("random", None), ("planned", planner)):
        played[name] = timed(real_returns, PolicyRunner(policy, env, seed=seed), env, episodes, limit, 10_000 + seed)
    (returns, lengths, _), seconds = played["planned"]
    return {
        "real return": returns.mean(),
        "at random": played["random"][0][0].mean(),
        "ms an action": 1000 * seconds / lengths.sum(),
    }


CASES: dict[str, Case] = {
    **{
        f"value-iteration-{name}-{family}": partial(value_iteration, env_id, family)
        for name, env_id in (("grid", "SGANGrid2D-v0"), ("frozenlake", "FrozenLake-v1"))
        for family in ("sgan", "density", "tabular")
    },
    "large-table": large_table,
    "mpc-pendulum": partial(mpc, "Pendulum-v1", 10),
    "mpc-cartpole": partial(mpc, "CartPole-v1", 2),
    "mpc-2048": partial(mpc, partial(game_2048, 4, 0.1), 3),
}
