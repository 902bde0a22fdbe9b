"""Settings that suit an env whose steps are cheap and batched. SB3's own assume one env whose steps are dear.

sb3-contrib's algorithms do not inherit from those that they vary, so a class is known by its base and its arguments.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from worldmodels.control.units import Standardizer
from worldmodels.data.adapters import ActionAdapter

N_ENVS = 64


@dataclass(frozen=True)
class FadingRate:
    """A learning rate that falls as each call of `learn` ends, so that the policy it leaves has settled.

    Saved agents refer to this class by name.
    """

    start: float
    last_share: float  # of the run, behind its last update: SB3 counts those steps as done, which would leave no rate

    def __call__(self, remaining: float) -> float:
        return float(self.start * max(remaining, min(self.last_share, 1.0)) ** 0.5)


def arguments_of(algorithm: type) -> set[str]:
    """The names that the constructor takes, with those that it hands on to its bases."""
    names: set[str] = set()
    for base in algorithm.__mro__:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters
            names |= set(parameters)
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return names


def require_suitable(algorithm: Any, action_space: gym.Space) -> None:
    if not (isinstance(algorithm, type) and issubclass(algorithm, BaseAlgorithm)):
        raise TypeError(f"algorithm must be an SB3 class, such as stable_baselines3.PPO; got {algorithm!r}.")
    space, arguments = ActionAdapter(action_space).space, arguments_of(algorithm)
    if issubclass(algorithm, OffPolicyAlgorithm) and arguments & {"exploration_fraction", "action_noise"}:
        needed = gym.spaces.Discrete if "exploration_fraction" in arguments else gym.spaces.Box
        if not isinstance(space, needed):
            raise ValueError(f"{algorithm.__name__} needs {needed.__name__} actions, but these are {space}. Use PPO.")


def settings_for(algorithm: type[BaseAlgorithm], env: VecEnv, steps: int, options: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's arguments, for `steps` of training in the agent's own units. `options` go before them."""
    arguments = arguments_of(algorithm)
    prefix = "MultiInput" if isinstance(env.observation_space, gym.spaces.Dict) else "Mlp"
    policy = next((name for name in algorithm.policy_aliases if name.startswith(prefix)), f"{prefix}Policy")
    tuned: dict[str, Any] = {}
    network: dict[str, Any] = {}
    if issubclass(algorithm, OffPolicyAlgorithm):
        tuned, network = _off_policy(algorithm, env.action_space, steps)
    elif "clip_range" in arguments:
        tuned, network = _ppo(env.action_space, steps, options)
    if "Lstm" in policy:
        network["lstm_hidden_size"] = 64
    if options.get("policy", policy) != policy:  # another policy may take other arguments
        network = {name: value for name, value in network.items() if name == "net_arch"}
    elif "features_extractor_class" not in (options.get("policy_kwargs") or {}):
        network["features_extractor_class"] = Standardizer
    settings = {name: value for name, value in tuned.items() if name in arguments}
    network |= options.get("policy_kwargs") or {}
    return {"policy": policy, "device": "cpu", **settings, **options, "policy_kwargs": network}


def _ppo(action_space: gym.Space, steps: int, options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    rollout = options.get("n_steps", 64)
    rate = FadingRate(2e-3, N_ENVS * rollout / steps)
    settings = {"n_steps": rollout, "batch_size": 512, "n_epochs": 6, "learning_rate": rate}
    if isinstance(action_space, gym.spaces.Box):
        continuous = {"gamma": 0.95, "gae_lambda": 0.9, "use_sde": True, "sde_sample_freq": 4}
        # gSDE adds up the noise of all hidden units. Noise far beyond the bounds teaches only full throttle.
        return settings | continuous, {"log_std_init": -2.0 if options.get("use_sde", True) else -0.5}
    return settings | {"gamma": 0.99, "gae_lambda": 0.8, "ent_coef": 0.01}, {}


def _off_policy(algorithm: type, action_space: gym.Space, steps: int) -> tuple[dict[str, Any], dict[str, Any]]:
    settings = {"batch_size": 256, "learning_rate": FadingRate(1e-3, N_ENVS / steps), "buffer_size": 50_000}
    settings |= {"learning_starts": min(1000, steps // 4), "train_freq": 1, "gradient_steps": 2, "gamma": 0.98}
    if not isinstance(action_space, gym.spaces.Box):
        return settings | {"target_update_interval": 2000}, {"net_arch": [128, 128]}
    if issubclass(algorithm, TD3):  # its policy has no noise of its own
        settings["action_noise"] = NormalActionNoise(np.zeros(action_space.shape), np.full(action_space.shape, 0.2))
    return settings | {"gradient_steps": 4, "tau": 0.02, "ent_coef": "auto_0.1"}, {"net_arch": [64, 64]}
