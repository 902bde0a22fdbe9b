"""Unmodified Stable-Baselines3 agents, with settings that suit an env whose steps are cheap and batched."""

import json
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from tqdm.auto import tqdm

from worldmodels.data.randomness import seeded_globals, spawn_seeds
from worldmodels.models.training import one_thread
from worldmodels.models.world_model import WorldModel
from worldmodels.simulation.adapters import ActionAdapter
from worldmodels.simulation.sb3 import make_sb3_env
from worldmodels.storage.files import atomic_path

ALGORITHMS: dict[str, type[BaseAlgorithm]] = {"ppo": PPO, "dqn": DQN, "sac": SAC}
N_ENVS = 64


def default_options(algorithm: type[BaseAlgorithm], action_space: gym.Space) -> dict[str, Any]:
    """For `N_ENVS` envs. SB3's own defaults assume one env whose steps are dear."""
    if issubclass(algorithm, PPO):
        options: dict[str, Any] = {"n_steps": 64, "batch_size": 512, "n_epochs": 6, "learning_rate": _fading(2e-3)}
        if isinstance(action_space, gym.spaces.Box):
            return options | {"gamma": 0.95, "gae_lambda": 0.9, "use_sde": True, "sde_sample_freq": 4}
        return options | {"gamma": 0.99, "gae_lambda": 0.8, "ent_coef": 0.01}
    off_policy = {"batch_size": 256, "learning_rate": _fading(1e-3), "buffer_size": 50_000, "learning_starts": 1000}
    off_policy |= {"train_freq": 1, "gradient_steps": 2, "gamma": 0.98}
    if issubclass(algorithm, DQN):
        return off_policy | {"target_update_interval": 2000, "policy_kwargs": {"net_arch": [128, 128]}}
    if issubclass(algorithm, SAC):
        return off_policy | {"gradient_steps": 4, "tau": 0.02, "policy_kwargs": {"net_arch": [64, 64]}}
    return {}


def _fading(rate: float) -> Callable[[float], float]:
    """A rate that falls to 0 as each call of `learn` ends, so that the policy it leaves has settled."""
    return lambda remaining: rate * max(0.0, remaining) ** 0.5


def make_agent(
    algorithm: type[BaseAlgorithm], env: VecEnv, seed: int, options: Mapping[str, Any] | None = None
) -> BaseAlgorithm:
    """SB3 reseeds the global generators here, so call this inside `seeded_globals`."""
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    settings = {"policy": policy, "device": "cpu", **default_options(algorithm, env.action_space), **(options or {})}
    return algorithm(env=env, seed=seed, **settings)


def require_suitable(algorithm: Any, action_space: gym.Space) -> None:
    if not (isinstance(algorithm, type) and issubclass(algorithm, BaseAlgorithm)):
        raise TypeError(f"algorithm must be an SB3 class, such as stable_baselines3.PPO; got {algorithm!r}.")
    space = ActionAdapter(action_space).space
    for family, needed in ((DQN, gym.spaces.Discrete), (SAC, gym.spaces.Box)):
        if issubclass(algorithm, family) and not isinstance(space, needed):
            raise ValueError(f"{family.__name__} needs {needed.__name__} actions, but these are {space}. Use PPO.")


def train_agent(
    model: WorldModel,
    algorithm: type[BaseAlgorithm] = PPO,
    *,
    steps: int = 300_000,
    seed: int | None = None,
    options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> BaseAlgorithm:
    """Train an agent wholly inside `model`. On Ctrl-C, the exception carries the agent so far as `partial`."""
    require_suitable(algorithm, model.action_space)
    (agent_seed,) = spawn_seeds(seed, 1)
    bar = tqdm(total=steps, desc=algorithm.__name__, unit="step", unit_scale=True, disable=not progress, leave=False)
    with seeded_globals(agent_seed), one_thread(), bar:
        agent = make_agent(algorithm, make_sb3_env(model, N_ENVS), agent_seed, options)
        try:
            return agent.learn(steps, callback=_Progress(bar))
        except KeyboardInterrupt as interrupt:
            interrupt.partial = agent  # type: ignore[attr-defined]
            raise


def save_agent(agent: BaseAlgorithm, path: str | Path) -> None:
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        agent.save(file)


def load_agent(path: str | Path) -> BaseAlgorithm:
    """Open a PPO, DQN or SAC agent. SB3's files hold pickles, so open only those that you trust."""
    try:
        with zipfile.ZipFile(path) as archive:
            module = json.loads(archive.read("data"))["policy_class"]["__module__"]
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ValueError(
            f"{path} is not a Stable-Baselines3 agent. Pass a file saved by `worldmodels train`."
        ) from error
    # SB3 seeds the global generators on loading.
    with seeded_globals(0), Path(path).open("rb") as file:
        return ALGORITHMS.get(module.split(".")[-2], PPO).load(file, device="cpu")


class _Progress(BaseCallback):
    def __init__(self, bar: Any) -> None:
        super().__init__()
        self.bar = bar

    def _on_step(self) -> bool:
        self.bar.update(min(self.num_timesteps, self.bar.total) - self.bar.n)
        return True
