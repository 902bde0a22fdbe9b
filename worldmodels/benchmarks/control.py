"""What a model is worth for control: planners inside it, and Dyna beside the same agent trained directly."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env

from worldmodels.benchmarks.runner import Case, Result, grouped, run_cases, timed
from worldmodels.control.dyna import DynaResult, dyna
from worldmodels.control.mpc import MPC
from worldmodels.control.value_iteration import ValueIteration
from worldmodels.data.collect import collect
from worldmodels.data.policies import PolicyRunner
from worldmodels.data.randomness import seeded_globals
from worldmodels.data.time_limits import time_limit_of
from worldmodels.drawing import MODEL_COLOUR, REAL_COLOUR, save_figure
from worldmodels.evaluation.compare import real_returns
from worldmodels.evaluation.exact_dynamics import exact_return
from worldmodels.evaluation.returns import DEFAULT_TIME_LIMIT
from worldmodels.fitting import fit


class Task(NamedTuple):
    env_id: str
    algorithm: Any
    solved: float
    dyna_steps: int
    # The agent alone, with tuned settings for a single slow env:
    envs: int
    options: dict[str, Any]
    check_every: int
    most_steps: int


_SHORT_PPO = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "learning_rate": 1e-3, "gae_lambda": 0.8, "gamma": 0.98}
TASKS = {
    "cartpole": Task("CartPole-v1", PPO, 475, 125, 8, _SHORT_PPO, 1024, 60_000),
    "pendulum": Task("Pendulum-v1", SAC, -200, 800, 1, {"learning_rate": 1e-3}, 400, 10_000),
    # Dyna's defaults were not tuned on these two. The second needs `pip install "gymnasium[mujoco]"`.
    "acrobot": Task("Acrobot-v1", PPO, -100, 4000, 8, _SHORT_PPO | {"gae_lambda": 0.94, "gamma": 0.99}, 2048, 100_000),
    "inverted": Task("InvertedPendulum-v5", PPO, 950, 1000, 8, _SHORT_PPO | {"gae_lambda": 0.9}, 1024, 60_000),
}


def real_return(policy: Any, env_id: str, seed: int, episodes: int = 10) -> float:
    """Scored in an env of its own, whose steps no learner sees."""
    env = gym.make(env_id)
    act, limit = PolicyRunner(policy, env, seed=seed), time_limit_of(env) or DEFAULT_TIME_LIMIT
    return float(real_returns(act, env, episodes, limit, 10_000 + seed)[0].mean())


def value_iteration(env_id: str, family: str, seed: int) -> Result:
    env = gym.make(env_id)
    model = fit(collect(env, 100_000, seed=seed, progress=False), family, seed=seed, progress=False)
    planner, seconds = timed(ValueIteration, model, seed=seed)
    policies: list[Any] = [lambda obs: planner.predict(obs)[0], "optimal", "random"]
    planned, best, random = (exact_return(env, policy, horizon=100) for policy in policies)
    return {"from random to optimal": (planned - random) / (best - random), "plan (s)": seconds}


def mpc(env_id: str, episodes: int, seed: int) -> Result:
    env = gym.make(env_id)
    planner = MPC(fit(collect(env, 2000, seed=seed, progress=False), seed=seed, progress=False), seed=seed)
    act = PolicyRunner(planner, env, seed=seed)
    (returns, lengths, _), seconds = timed(real_returns, act, env, episodes, time_limit_of(env), 10_000 + seed)
    return {"real return": returns.mean(), "ms an action": 1000 * seconds / lengths.sum()}


def with_dyna(task: Task, seed: int) -> Result:
    """What the call returns is scored on 50 fresh episodes. Its earlier rounds only draw the curve."""
    curve, scoring = [], []

    def score(result: DynaResult) -> None:
        value, seconds = timed(real_return, result.agent, task.env_id, seed, _episodes(task))
        curve.append((len(result.data), value))
        scoring.append(seconds)

    result, seconds = timed(
        dyna, task.algorithm, task.env_id, real_steps=task.dyna_steps, seed=seed, callback=score, progress=False
    )
    return _delivered(result.agent, task, seed, curve, seconds - sum(scoring))


def alone(task: Task, seed: int) -> Result:
    """Stops at the first check that it passes."""
    curve: list[tuple[int, float]] = []
    seconds = 0.0
    with seeded_globals(seed):
        env = make_vec_env(task.env_id, task.envs, seed=seed, env_kwargs={"render_mode": None})
        agent = task.algorithm("MlpPolicy", env, seed=seed, device="cpu", **task.options)
        while agent.num_timesteps < task.most_steps and not (curve and curve[-1][1] >= task.solved):
            start = time.perf_counter()
            agent.learn(task.check_every, reset_num_timesteps=False)
            seconds += time.perf_counter() - start
            curve.append((agent.num_timesteps, real_return(agent, task.env_id, seed, _episodes(task))))
    return _delivered(agent, task, seed, curve, seconds)


def _episodes(task: Task) -> int:
    return 20 if task.env_id == "Pendulum-v1" else 5  # Pendulum's return hangs on its start


def _delivered(agent: Any, task: Task, seed: int, curve: list[tuple[int, float]], seconds: float) -> Result:
    fresh = real_return(agent, task.env_id, seed + 1000, episodes=50)
    return {"real steps": curve[-1][0], "return on 50 fresh episodes": fresh, "time (s)": seconds, "curve": curve}


CASES: dict[str, Case] = {
    **{
        f"value-iteration-{name}-{family}": partial(value_iteration, env_id, family)
        for name, env_id in (("grid", "SGANGrid2D-v0"), ("frozenlake", "FrozenLake-v1"))
        for family in ("sgan", "density", "tabular")
    },
    "mpc-pendulum": partial(mpc, "Pendulum-v1", 10),
    "mpc-cartpole": partial(mpc, "CartPole-v1", 2),
    **{
        f"{way}-{name}": partial(learn, task)
        for name, task in TASKS.items()
        for way, learn in (("dyna", with_dyna), ("alone", alone))
    },
}


def run(out: Path, *, rows: Sequence[str] = (), seeds: Sequence[int] = (0, 1, 2, 3, 4), workers: int = 1) -> str:
    results, text = run_cases(CASES, out / "control.json", rows, seeds, workers)
    curves = {
        case: [run["curve"] for run in runs if "curve" in run] for (case,), runs in grouped(results, "case").items()
    }
    if names := [name for name in TASKS if curves.get(f"dyna-{name}") or curves.get(f"alone-{name}")]:
        save_figure(_learning_curves(names, curves), out / "control.png")
    return text


def _learning_curves(names: list[str], curves: dict[str, list[Any]]) -> Figure:
    figure, lines = Figure(figsize=(3.4 * len(names), 3.4), layout="constrained"), {}
    for ax, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        task = TASKS[name]
        for way, colour in (("dyna", MODEL_COLOUR), ("alone", REAL_COLOUR)):
            for curve in curves.get(f"{way}-{name}", []):
                (lines[way],) = ax.plot(*np.array(curve).T, ".-", color=colour, alpha=0.6, linewidth=1)
        lines["solved"] = ax.axhline(task.solved, color="black", linestyle=":", linewidth=1)
        ax.set(title=f"{task.algorithm.__name__} on {task.env_id}", xlabel="real steps", ylabel="real return")
        ax.set(xscale="log", xlim=(100, max(12_000, 1.2 * ax.dataLim.xmax)))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False)
    return figure
