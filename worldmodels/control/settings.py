"""Settings that suit an env whose steps are cheap and batched. SB3's own assume one env whose steps are dear.

sb3-contrib's algorithms do not inherit from those that they vary, so a class is known by its base and its arguments.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from worldmodels.control.disagreement import Disagreement
from worldmodels.control.units import Standardizer
from worldmodels.data import batches
from worldmodels.data.adapters import ActionAdapter
from worldmodels.model.world_model import WorldModel

_SHORT_RUN, _LONG_RUN, _WIDE_RUN = 300_000, 600_000, 8_000_000  # imagined steps
_FEW_COLUMNS = 6


def choose_algorithm(algorithm: Any) -> type[BaseAlgorithm]:
    return PPO if algorithm == "auto" else algorithm


def imagined_steps_for(model: WorldModel, algorithm: type) -> int:
    """For a run in one model. The skill to be learned grows quickly with the number of measurements and controls."""
    if issubclass(algorithm, OffPolicyAlgorithm) or not Disagreement.suits(model):
        return _SHORT_RUN
    columns = batches.as_matrix(model.experience.examples[:2]).shape[1]
    return int(np.clip(_SHORT_RUN * (columns / _FEW_COLUMNS) ** 3, _SHORT_RUN, _WIDE_RUN))


def is_long_run(algorithm: type, steps: int) -> bool:
    """Whether a PPO of some kind has the time to look far ahead, and to explore with plain noise."""
    return steps >= _LONG_RUN and "clip_range" in arguments_of(algorithm)


def envs_for(algorithm: type, steps: int) -> int:
    """Wider batches make a step cheaper and updates fewer, which only a long run can afford."""
    if not is_long_run(algorithm, steps):
        return 64
    return 256 if steps < _WIDE_RUN else 512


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
        tuned, network = _off_policy(algorithm, env, steps)
    elif "clip_range" in arguments:
        tuned, network = _ppo(env, steps, options)
    if "Lstm" in policy:
        network["lstm_hidden_size"] = 64
    if options.get("policy", policy) != policy:  # another policy may take other arguments
        network = {name: value for name, value in network.items() if name == "net_arch"}
    elif "features_extractor_class" not in (options.get("policy_kwargs") or {}):
        network["features_extractor_class"] = Standardizer
    settings = {name: value for name, value in tuned.items() if name in arguments}
    network |= options.get("policy_kwargs") or {}
    return {"policy": policy, "device": "cpu", **settings, **options, "policy_kwargs": network}


def _ppo(env: VecEnv, steps: int, options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    is_long, action_space = steps >= _LONG_RUN, env.action_space
    rollout = options.get("n_steps", 32 if is_long else 64)
    rate = FadingRate(
        float(np.clip(1e-3 * (_WIDE_RUN / steps) ** 0.5, 1e-3, 3e-3)) if is_long else 2e-3,
        env.num_envs * rollout / steps,
    )
    if is_long:
        long = {"n_steps": rollout, "batch_size": 4 * env.num_envs, "n_epochs": 3, "learning_rate": rate}
        network = {"activation_fn": nn.SiLU, "optimizer_kwargs": {"eps": 1e-5, "fused": True}}
        if isinstance(action_space, gym.spaces.Box):
            return long | {"ent_coef": 0.003}, network | {"log_std_init": -0.5}
        return long | {"ent_coef": 0.01}, network
    settings = {"n_steps": rollout, "batch_size": 512, "n_epochs": 6, "learning_rate": rate}
    if isinstance(action_space, gym.spaces.Box):
        continuous = {"gamma": 0.95, "gae_lambda": 0.9, "use_sde": True, "sde_sample_freq": 4}
        # gSDE adds up the noise of all hidden units. Noise far beyond the bounds teaches only full throttle.
        return settings | continuous, {"log_std_init": -2.0 if options.get("use_sde", True) else -0.5}
    return settings | {"gamma": 0.99, "gae_lambda": 0.8, "ent_coef": 0.01}, {}


def _off_policy(algorithm: type, env: VecEnv, steps: int) -> tuple[dict[str, Any], dict[str, Any]]:
    action_space = env.action_space
    settings = {"batch_size": 256, "learning_rate": FadingRate(1e-3, env.num_envs / steps), "buffer_size": 50_000}
    settings |= {"learning_starts": min(1000, steps // 4), "train_freq": 1, "gradient_steps": 2, "gamma": 0.98}
    if not isinstance(action_space, gym.spaces.Box):
        return settings | {"target_update_interval": 2000}, {"net_arch": [128, 128]}
    if issubclass(algorithm, TD3):  # its policy has no noise of its own
        settings["action_noise"] = NormalActionNoise(np.zeros(action_space.shape), np.full(action_space.shape, 0.2))
    return settings | {"gradient_steps": 4, "tau": 0.02, "ent_coef": "auto_0.1"}, {"net_arch": [64, 64]}
