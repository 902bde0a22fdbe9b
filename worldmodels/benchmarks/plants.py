"""Plants that hide part of their state: three public records, and simulated ones whose best answer is known."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from worldmodels.benchmarks import hidden_worlds
from worldmodels.benchmarks.logs import data_folder
from worldmodels.benchmarks.runner import Case, Result, run_cases, timed
from worldmodels.data import batches
from worldmodels.data.collect import collect
from worldmodels.data.readers.table import read_table
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.compare import compare
from worldmodels.evaluation.evaluate import evaluate
from worldmodels.evaluation.lagged import LaggedLinear
from worldmodels.fitting import fit
from worldmodels.model.state import given_of
from worldmodels.model.world_model import WorldModel
from worldmodels.simulation.sb3 import make_sb3_env
from worldmodels.simulation.vector import LearnedTransitionVectorEnv

_WARM_UP, _HORIZONS, _ORIGINS = 50, (1, 2, 5, 10, 20, 50), 150
_BUILDING_ROWS, _DAY = 576, 24


class Plant(NamedTuple):
    train: Transitions
    test: Transitions  # with the past that its first forecast may use
    first: int = _WARM_UP  # the step of `test` at which scoring begins
    unit: float = 1.0


def record(name: str, unit: float, seed: int) -> Plant:
    train, test = (read_table(data_folder() / f"{name}_{part}.csv", obs="y", action="u") for part in ("train", "test"))
    return Plant(train, test, unit=unit)


def building(seed: int) -> Plant:
    log = read_table(
        data_folder() / "building.csv", obs="indoor", action="cooling", given=["hour", "outdoor", "sun", "occupants"]
    )
    return Plant(log[: _BUILDING_ROWS - 1], log, _BUILDING_ROWS)


def mass(seed: int) -> Plant:
    train, test = (hidden_worlds.pushed_mass(25_000, 2 * seed + part) for part in (0, 1))
    return Plant(train, test, unit=1000)


PLANTS: dict[str, Callable[[int], Plant]] = {
    "tanks": partial(record, "tanks", 1),
    "silverbox": partial(record, "silverbox", 1000),
    "building": building,
    "mass": mass,
}


def forecast_at(model: WorldModel, test: Transitions, step: int, steps: int, draws: int = 200) -> np.ndarray:
    """(draws, steps) of the first column."""
    future = test[step : step + steps]
    return model.forecast(
        test[:step], future.action, given=given_of(test, future.next_obs), draws=draws, seed=step
    ).column(0)


def scored_spans(plant: Plant) -> list[tuple[int, int]]:
    """The forecasts behind a plant's score, as (first step, steps): a day from every sixth hour, or all of it."""
    if plant.test.description.given:
        return [(step, _DAY) for step in range(plant.first, len(plant.test) - _DAY + 1, 6)]
    return [(plant.first, len(plant.test) - plant.first)]


def score(plant: Plant, means: Sequence[np.ndarray]) -> float:
    truth = batches.flat(plant.test.next_obs)[:, 0]
    errors = np.concatenate(
        [truth[step : step + steps] - mean for (step, steps), mean in zip(scored_spans(plant), means, strict=True)]
    )
    return float(
        plant.unit * (np.abs(errors).mean() if plant.test.description.given else np.sqrt(np.square(errors).mean()))
    )


def free_run(name: str, family: str, seed: int) -> Result:
    plant = PLANTS[name](seed)
    model, seconds = timed(fit, plant.train, family, seed=seed, progress=False)
    linear, spans, test = LaggedLinear.fit(plant.train), scored_spans(plant), plant.test
    origins = np.unique(np.linspace(plant.first, len(test) - _HORIZONS[-1], _ORIGINS).astype(int))
    bands = np.array(
        [np.quantile(forecast_at(model, test, step, _HORIZONS[-1]), [0.05, 0.95], axis=0) for step in origins]
    )
    truth = batches.flat(test.next_obs)[origins[:, None] + np.arange(_HORIZONS[-1]), 0]
    covered = ((bands[:, 0] <= truth) & (truth <= bands[:, 1])).mean(axis=0)
    return {
        "free-run error": score(plant, [forecast_at(model, test, *span).mean(axis=0) for span in spans]),
        "linear with lags": score(
            plant, [linear.forecast(test, np.array([step]), steps)[0, :, 0] for step, steps in spans]
        ),
        **{f"covered at {horizon}": covered[horizon - 1] for horizon in _HORIZONS},
        "fit (s)": seconds,
    }


def peer(name: str, python: str, seed: int) -> Result:
    """SysIdentPy, in an environment of its own."""
    plant = PLANTS[name](seed)
    arrays = {
        f"{part}_{kind}": values
        for part, data in (("train", plant.train), ("test", plant.test))
        for kind, values in (
            ("y", batches.flat(data.next_obs)[:, :1]),
            ("u", np.c_[data.action, batches.flat(data.next_obs)[:, 1:]]),
        )
    }
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder) / "plant.npz", spans=scored_spans(plant), **arrays)  # type: ignore[arg-type]
        command = [python, "-P", str(Path(__file__).with_name("peer_sysidentpy.py")), str(path)]
        result = json.loads(subprocess.run(command, capture_output=True, check=True, text=True).stdout)
    return {
        "free-run error": score(plant, list(map(np.array, result["means"]))),
        "search and fit (s)": result["seconds"],
        "model": result["model"],
    }


def delay(seed: int) -> Result:
    world, steps = hidden_worlds.LateAction(), 20
    model, seconds = timed(fit, world.log(10_000, 2 * seed), seed=seed, progress=False)
    test = world.log(6000, 2 * seed + 1)
    origins = np.arange(100, len(test) - steps, steps)
    draws = np.array([forecast_at(model, test, step, steps)[:, -1] for step in origins.tolist()])
    (exact, spread), truth = world.kalman_forecast(test, origins, steps), test.next_obs[origins + steps - 1, 0]
    return {
        "error over Kalman's": np.sqrt(np.square(draws.mean(axis=1) - truth).mean() / np.square(exact - truth).mean()),
        "band over Kalman's": np.ptp(np.quantile(draws, [0.05, 0.95], axis=1, method="weibull"), axis=0).mean()
        / (3.29 * spread),
        **speeds(model, seed),
        "fit (s)": seconds,
    }


def chain(seed: int) -> Result:
    world = hidden_worlds.NoisyChain()
    model, seconds = timed(fit, world.log(20_000, 2 * seed), seed=seed, progress=False)
    test = world.log(2000, 2 * seed + 1)
    without = model.log_prob(test.obs, test.action, test.next_obs).mean()
    return {
        "log-likelihood": evaluate(model, test).log_likelihood,
        "exact filter": world.log_likelihood(test),
        "no memory": without,
        "fit (s)": seconds,
    }


def positions_only(seed: int) -> Result:
    env = hidden_worlds.cartpole_positions()
    data = collect(env, 10_000, seed=seed, progress=False)
    model, seconds = timed(fit, data, seed=seed, progress=False)
    controller = compare(hidden_worlds.PDController(), model, env, episodes=50, seed=seed)
    imagined = VecNormalize(VecFrameStack(make_sb3_env(model, 64, seed=seed), 2), norm_obs=False)
    agent = PPO("MlpPolicy", imagined, **hidden_worlds.STACKED_PPO, seed=seed, device="cpu").learn(400_000)
    real = VecFrameStack(DummyVecEnv([hidden_worlds.cartpole_positions] * 20), 2)
    real.seed(10_000 + seed)
    obs: Any = real.reset()
    alive, returns = np.ones(20, bool), np.zeros(20)
    while alive.any():
        obs, reward, ended, _ = real.step(agent.predict(obs, deterministic=True)[0])
        returns, alive = returns + alive * reward, alive & ~ended
    return {
        "PD imagined": controller.imagined.mean,
        "PD real": controller.real.mean,
        "frame stack real": returns.mean(),
        **speeds(model, seed),
        "fit (s)": seconds,
    }


def speeds(model: WorldModel, seed: int) -> Result:
    """Steps a second with memory, over those without, as the median of interleaved rounds."""
    result = {}
    for count in (1, 256):
        envs = [LearnedTransitionVectorEnv(each, count) for each in (replace(model, memory=None), model)]
        for env in envs:
            env.reset(seed=seed)
            env.action_space.seed(seed)
        actions = [envs[0].action_space.sample() for _ in range(100)]
        seconds = np.array([[timed(list, map(env.step, actions))[1] for env in envs] for _ in range(15)])
        result[f"speed, {count} envs"] = np.median(seconds[:, 0] / seconds[:, 1])
    return result


def run(
    out: Path,
    *,
    rows: Sequence[str] = (),
    seeds: Sequence[int] = (0, 1, 2),
    workers: int = 1,
    peer_python: str | None = None,
) -> str:
    cases: dict[str, Case] = {name: partial(free_run, name, "auto") for name in PLANTS}
    cases["tanks-sgan"] = partial(free_run, "tanks", "sgan")
    cases |= {"delay": delay, "chain": chain, "cartpole-positions": positions_only}
    cases |= {f"sysidentpy-{name}": partial(peer, name, peer_python) for name in PLANTS if peer_python}
    return run_cases(cases, out / "plants.json", rows, seeds, workers)[1]
