"""Every interface timed on one thread, beside mbrl-lib and beside the real env. Run it on a quiet machine."""

import json
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO

from worldmodels.benchmarks import scaling
from worldmodels.benchmarks.runner import Case, Result, run_cases, timed
from worldmodels.control.mpc import MPC
from worldmodels.control.value_iteration import ValueIteration
from worldmodels.data import batches
from worldmodels.data.collect import collect
from worldmodels.data.transitions import Transitions
from worldmodels.envs.marble import simulated_footage
from worldmodels.envs.marble_scene import MarbleScene
from worldmodels.evaluation.evaluate import evaluate
from worldmodels.fitting import fit
from worldmodels.model.world_model import WorldModel, load_model
from worldmodels.simulation.env import LearnedTransitionEnv
from worldmodels.simulation.sb3 import make_sb3_env
from worldmodels.simulation.vector import LearnedTransitionVectorEnv

_collect, _fit = partial(collect, progress=False), partial(fit, progress=False)

_COLLECTED = 5000
_PEER_RUNS = 50  # for each side of a ratio, so that both outlast a slow second of the machine

WORLDS: dict[str, Callable[[], gym.Env]] = {
    "frozenlake": partial(gym.make, "FrozenLake-v1"),
    "taxi": partial(gym.make, "Taxi-v4"),
    "cartpole": partial(gym.make, "CartPole-v1"),
    "acrobot": partial(gym.make, "Acrobot-v1"),
    "grid": partial(gym.make, "SGANGrid2D-v0"),
    "fences-12": partial(gym.make, "SGANGrid2DRandomBackground-v0", size=12),
    "camera-32": lambda: gym.make("SGANMarble-v0", video=simulated_footage(MarbleScene(passes=40)), size=32),
    "camera-64": lambda: gym.make("SGANMarble-v0", video=simulated_footage(MarbleScene(passes=40))),
}


def seconds_a_call(function: Callable[[], Any], runs: int = 5) -> float:
    """The best of some runs of about 50 ms, after a first call that may build caches."""
    function()
    number = max(1, int(0.05 / timed(function)[1]))
    return min(timeit.repeat(function, number=number, repeat=runs)) / number


def step_rate(env: Any, runs: int = 5) -> float:
    """Steps a second under random actions, resets included."""
    count = getattr(env, "num_envs", 1)
    is_sb3 = hasattr(env, "step_wait") and not isinstance(env, gym.vector.VectorEnv)
    draws = [env.action_space.sample() for _ in range(64 * (count if is_sb3 else 1))]
    actions = cycle(np.reshape(draws, (64, count, *env.action_space.shape)) if is_sb3 else draws)
    env.reset()

    def step_single() -> None:
        _, _, terminated, truncated, _ = env.step(next(actions))
        if terminated or truncated:
            env.reset()

    return count / seconds_a_call(step_single if isinstance(env, gym.Env) else lambda: env.step(next(actions)), runs)


def interfaces(world: str, family: str, seed: int) -> Result:
    """A step costs the same however long the network trained, so these fits are short."""
    real, rng = WORLDS[world](), np.random.default_rng(seed)
    data = _collect(real, 1000 if "camera" in world else 10_000, seed=seed)
    options: dict[str, Any] = {} if family == "tabular" else {"steps": 200, "autoencoder_steps": 200}
    model = _fit(data, family, seed=seed, **options)
    batch = batches.take((data.obs, data.action), slice(1000))
    with tempfile.TemporaryDirectory() as folder:
        files = timed(model.save, Path(folder, "model"))[1] + timed(load_model, Path(folder, "model"))[1]
    return {
        "real env": step_rate(real),
        "Env": step_rate(LearnedTransitionEnv(model)),
        "VectorEnv of 256": step_rate(LearnedTransitionVectorEnv(model, 256)),
        "SB3 env of 64": step_rate(make_sb3_env(model, 64)),
        "sample 1,000": 1000 / seconds_a_call(lambda: model.sample(*batch, rng)),
        "evaluate 100 rows (s)": timed(evaluate, model, data[:100])[1],
        "save and load (s)": files,
    }


def _peer(python: str | None, data: Transitions) -> dict[str, float]:
    if python is None:
        raise ValueError("Pass the Python of a venv that has mbrl-lib, as -O peer=PATH.")

    def flat(space: gym.Space, batch: np.ndarray) -> np.ndarray:
        return np.array([gym.spaces.flatten(space, row) for row in batch], np.float32)

    arrays: dict[str, Any] = {name: getattr(data, name) for name in ("reward", "terminated", "truncated")}
    arrays["action"] = flat(data.action_space, data.action)
    arrays |= {name: flat(data.observation_space, getattr(data, name)) for name in ("obs", "next_obs")}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "data.npz"), **arrays)
        command = [python, "-I", str(Path(__file__).with_name("peer_mbrl.py")), f"{folder}/data.npz"]
        command += [str(_PEER_RUNS)]
        return dict(json.loads(subprocess.check_output(command, text=True).splitlines()[-1]))


def steps_against_peer(world: str, family: str, peer: str | None, seed: int) -> Result:
    data = _collect(WORLDS[world](), 10_000, seed=seed)
    model = _fit(data, family, seed=seed, steps=1000)
    theirs = _peer(peer, data)
    alone = step_rate(LearnedTransitionEnv(model), _PEER_RUNS)
    together = step_rate(LearnedTransitionVectorEnv(model, 256), _PEER_RUNS)
    return {
        "steps/s alone": alone,
        "mbrl-lib alone": theirs["rate_1"],
        "times, alone": alone / theirs["rate_1"],
        "steps/s at 256": together,
        "mbrl-lib at 256": theirs["rate_256"],
        "times, at 256": together / theirs["rate_256"],
    }


def pictures_against_real(seed: int) -> Result:
    learned = step_rate(gym.make_vec("SGANGrid2DLearned-v0", 256))
    real = step_rate(gym.make_vec("SGANGrid2D-v0", 256, vectorization_mode="sync"))
    return {"steps/s at 256": learned, "real SyncVectorEnv": real, "times": learned / real}


def share_of_ppo(world: str, seed: int) -> Result:
    env = make_sb3_env(_fit(_collect(WORLDS[world](), 10_000, seed=seed), "density", seed=seed, steps=1000), 64)
    agent = PPO("MlpPolicy", env, n_steps=128, batch_size=1024, n_epochs=4, seed=seed, device="cpu").learn(1)
    spent, step = [], env.step_wait

    def timed_step() -> Any:
        result, seconds = timed(step)
        spent.append(seconds)
        return result

    env.step_wait = timed_step  # type: ignore[method-assign]
    seconds = timed(agent.learn, 65_536)[1]
    return {"PPO steps/s": 65_536 / seconds, "the env's share of the time": sum(spent) / seconds}


def collecting(make: Callable[[], Any], seed: int, policy: Callable[[Any], Any] | None = None) -> Result:
    env = make()
    copies = getattr(env, "num_envs", 1)

    def bare_loop() -> None:
        obs, _ = env.reset(seed=seed)
        for _ in range(_COLLECTED // copies):
            obs, _, terminated, truncated, _ = env.step(policy(obs) if policy else env.action_space.sample())
            if copies == 1 and (terminated or truncated):
                obs, _ = env.reset()

    ours = seconds_a_call(lambda: _collect(env, _COLLECTED, policy=policy, seed=seed))
    return {"collect steps/s": _COLLECTED / ours, "share of a bare loop's rate": seconds_a_call(bare_loop) / ours}


def planners(seed: int) -> Result:
    def model_of(world: str) -> WorldModel:
        return _fit(_collect(WORLDS[world](), 20_000, seed=seed), "density", seed=seed, steps=500)

    result = {f"ValueIteration, {w} (s)": timed(ValueIteration, model_of(w))[1] for w in ("frozenlake", "taxi")}
    for world in ("cartpole", "acrobot"):
        model = model_of(world)
        start = model.sample_starts(1, np.random.default_rng(seed))
        result[f"MPC action, {world} (s)"] = seconds_a_call(partial(MPC(model, seed=seed).predict, start))
    return result


def start_up(seed: int) -> Result:
    def seconds(*arguments: str) -> float:
        return seconds_a_call(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True))

    base = seconds("-c", "import gymnasium")
    ratios = {"import, times that": ("-c", "import worldmodels"), "--help, times that": ("-m", "worldmodels", "--help")}
    return {"import gymnasium (s)": base} | {name: seconds(*arguments) / base for name, arguments in ratios.items()}


def run(
    out: Path, *, rows: Sequence[str] = (), seeds: Sequence[int] = (0,), workers: int = 1, peer: str | None = None
) -> str:
    families = ("gp-wgan", "tabular", "density", "deterministic", "sgan", "density", "sgan", "density")
    cases: dict[str, Case] = {
        **{
            f"peer-{world}-{family}": partial(steps_against_peer, world, family, peer)
            for world in ("cartpole", "frozenlake")
            for family in ("sgan", "density")
        },
        "pictures": pictures_against_real,
        **{f"ppo-{world}": partial(share_of_ppo, world) for world in ("cartpole", "frozenlake")},
        **{f"collect-{w}": partial(collecting, WORLDS[w]) for w in ("frozenlake", "cartpole", "acrobot", "grid")},
        "collect-cartpole-policy": partial(collecting, WORLDS["cartpole"], policy=lambda obs: int(obs[2] > 0)),
        "collect-cartpole-16-copies": partial(collecting, partial(gym.make_vec, "CartPole-v1", 16, "sync")),
        "start-up": start_up,
        "planners": planners,
        **{f"rates-{w}-{family}": partial(interfaces, w, family) for w, family in zip(WORLDS, families, strict=True)},
        **{f"scaling-{stage}": partial(scaling.growth, stage) for stage in scaling.STAGES},
    }
    return run_cases(cases, out / "speed.json", rows, seeds, workers)[1]
