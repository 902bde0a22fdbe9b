"""What a model is worth for control: Dyna beside model-free agents at equal real steps, and learning from a log."""

import importlib
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from worldmodels.benchmarks import planners
from worldmodels.benchmarks.runner import Case, Result, grouped, run_cases, timed
from worldmodels.control.dyna import dyna
from worldmodels.control.dyna_result import DynaResult
from worldmodels.control.offline import train_agent
from worldmodels.data.collect import collect
from worldmodels.data.policies import PolicyRunner
from worldmodels.data.randomness import seeded_globals
from worldmodels.data.time_limits import time_limit_of
from worldmodels.drawing import MODEL_COLOUR, REAL_COLOUR, save_figure
from worldmodels.evaluation.compare import real_returns
from worldmodels.evaluation.returns import DEFAULT_TIME_LIMIT
from worldmodels.fitting import fit

_POINTS, _CURVE_EPISODES, _FRESH_EPISODES = 8, 3, 20
_HALF_TRAINED = 1000  # Hopper's return, from which a logging agent stops learning
Curve = list[tuple[int, float]]


class Task(NamedTuple):
    env_id: str
    real_steps: int
    target: float | None = None


TASKS = {
    "halfcheetah": Task("HalfCheetah-v5", 20_000, 8000),
    "hopper": Task("Hopper-v5", 20_000, 2500),
    "lander": Task("LunarLander-v3", 10_000, 200),
    "lander-continuous": Task("LunarLanderContinuous-v3", 10_000, 200),
    "mountaincar": Task("MountainCar-v0", 5000, -120),
    "cartpole": Task("CartPole-v1", 250, 475),
    "pendulum": Task("Pendulum-v1", 400, -200),
    "inverted": Task("InvertedPendulum-v5", 500, 950),
    # Dyna's defaults were not tuned on these two.
    "reacher": Task("Reacher-v5", 3000),
    "acrobot": Task("Acrobot-v1", 3000, -100),
}
# Each peer's module and settings. Both learn from a twentieth of the budget on.
PEERS = {
    "SAC": ("stable_baselines3", {"learning_rate": 1e-3}),
    "CrossQ": ("sb3_contrib", {}),
}
_CONTINUOUS = "halfcheetah", "hopper", "lander-continuous", "pendulum", "inverted", "reacher"


def real_return(policy: Any, env_id: str, seed: int, episodes: int = 10) -> float:
    """Scored in an env of its own, whose steps no learner sees."""
    env = gym.make(env_id)
    act, limit = PolicyRunner(policy, env, seed=seed), time_limit_of(env) or DEFAULT_TIME_LIMIT
    return float(real_returns(act, env, episodes, limit, 10_000 + seed)[0].mean())


def with_dyna(task: Task, seed: int) -> Result:
    curve: Curve = []
    scoring = []

    def score(result: DynaResult) -> None:
        if len(result.data) * _POINTS >= task.real_steps * (len(curve) + 1):
            value, seconds = timed(real_return, result.agent, task.env_id, seed, _CURVE_EPISODES)
            curve.append((len(result.data), value))
            scoring.append(seconds)

    result, seconds = timed(
        dyna, "auto", task.env_id, real_steps=task.real_steps, seed=seed, callback=score, progress=False
    )
    return _delivered(result.agent, task, seed, curve, seconds - sum(scoring))


def model_free(name: str, task: Task, seed: int) -> Result:
    module, options = PEERS[name]
    algorithm, seconds, curve = getattr(importlib.import_module(module), name), 0.0, []
    with seeded_globals(seed):
        warm_up = task.real_steps // 20
        agent = algorithm("MlpPolicy", task.env_id, learning_starts=warm_up, seed=seed, device="cpu", **options)
        for point in range(1, _POINTS + 1):
            start = time.perf_counter()
            agent.learn(task.real_steps * point // _POINTS - agent.num_timesteps, reset_num_timesteps=False)
            seconds += time.perf_counter() - start
            curve.append((agent.num_timesteps, real_return(agent, task.env_id, seed, _CURVE_EPISODES)))
    return _delivered(agent, task, seed, curve, seconds)


def from_a_log(seed: int, env_id: str = "Hopper-v5") -> Result:
    """The log is that of a PPO agent which was stopped half-way, and acts with its training noise."""
    with seeded_globals(seed):
        env = VecNormalize(make_vec_env(env_id, 8, seed=seed, env_kwargs={"render_mode": None}))
        logger: Any = PPO(
            "MlpPolicy", env, n_steps=256, batch_size=256, n_epochs=5, learning_rate=1e-3, seed=seed, device="cpu"
        )
        while not logger.num_timesteps or np.mean([each["r"] for each in logger.ep_info_buffer][-20:]) < _HALF_TRAINED:
            logger.learn(2048, reset_num_timesteps=False)
    data = collect(env_id, 20_000, policy=logger, deterministic=False, seed=seed, progress=False)
    logged = np.bincount(data.episode, data.reward)[:-1].mean()
    model, fitting = timed(fit, data, seed=seed, progress=False)
    agent, training = timed(train_agent, model, "auto", seed=seed, progress=False)
    fresh = real_return(agent, env_id, seed + 1000, _FRESH_EPISODES)
    return {"logged return": logged, "return": fresh, "ratio": fresh / logged, "time (s)": fitting + training}


def _delivered(agent: Any, task: Task, seed: int, curve: Curve, seconds: float) -> Result:
    fresh = real_return(agent, task.env_id, seed + 1000, _FRESH_EPISODES)
    return {"real steps": task.real_steps, "return": fresh, "time (s)": seconds, "curve": curve}


CASES: dict[str, Case] = {
    **planners.CASES,
    **{f"dyna-{name}": partial(with_dyna, task) for name, task in TASKS.items()},
    **{f"{peer.lower()}-{name}": partial(model_free, peer, TASKS[name]) for peer in PEERS for name in _CONTINUOUS},
    "log-hopper": from_a_log,
}


def run(out: Path, *, rows: Sequence[str] = (), seeds: Sequence[int] = (0, 1, 2), workers: int = 1) -> str:
    results, text = run_cases(CASES, out / "control.json", rows, seeds, workers)
    curves = {
        case: [run["curve"] for run in runs if "curve" in run] for (case,), runs in grouped(results, "case").items()
    }
    if names := [name for name in TASKS if curves.get(f"dyna-{name}")]:
        save_figure(learning_curves(names, curves), out / "control.png")
    return text


def learning_curves(names: list[str], curves: dict[str, list[Curve]]) -> Figure:
    """One line for each seed."""
    columns = len(names) if len(names) <= 3 else (len(names) + 1) // 2
    rows, lines = -(-len(names) // columns), {}
    figure = Figure(figsize=(max(6, 3.2 * columns), 0.6 + 3 * rows), layout="constrained")
    for place, name in enumerate(names, 1):
        ax, task = figure.add_subplot(rows, columns, place), TASKS[name]
        for way, colour in zip(("dyna", *PEERS), (MODEL_COLOUR, REAL_COLOUR, "tab:green"), strict=True):
            for curve in curves.get(f"{way.lower()}-{name}", []):
                (lines[way],) = ax.plot(*np.array(curve).T, ".-", color=colour, alpha=0.7, linewidth=1.2)
        if task.target is not None:
            (lines["target"],) = ax.plot([0, task.real_steps], [task.target] * 2, "k:", linewidth=1)
        ax.set(title=task.env_id, xlabel="real steps", ylabel="real return", xlim=(0, None))
        ax.locator_params(axis="x", nbins=4)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False)
    return figure
