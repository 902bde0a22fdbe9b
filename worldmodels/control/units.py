"""Agents learn in units of their own, whatever those of the env's observations, actions and rewards."""

from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from torch import Tensor, nn

from worldmodels.data.adapters import LEAST_CNN_SIDE
from worldmodels.data.batches import Batch
from worldmodels.model.world_model import WorldModel


class Standardizer(BaseFeaturesExtractor):
    """Flattens raw observations, and centres and scales their numbers. Large images in a Dict go through SB3's CNN.

    It is part of the policy, so its statistics are saved with the weights. Saved agents refer to this class by name.
    """

    def __init__(self, observation_space: gym.Space) -> None:
        is_dict = isinstance(observation_space, gym.spaces.Dict)
        self.parts: Any = dict(observation_space.items()) if is_dict else {None: observation_space}  # type: ignore[attr-defined]
        layers = [
            NatureCNN(part, 256)
            if is_dict and is_image_space(part) and min(part.shape[1:]) >= LEAST_CNN_SIDE
            else _Columns(part)
            for part in self.parts.values()
        ]
        super().__init__(observation_space, sum(layer.features_dim for layer in layers))
        self.layers = nn.ModuleList(layers)

    def forward(self, obs: Any) -> Tensor:
        features = [layer(part) for layer, part in zip(self.layers, self._split(obs), strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)

    def measure(self, obs: Any, share: float) -> None:
        for layer, part in zip(self.layers, self._split(obs), strict=True):
            if isinstance(layer, _Columns):
                layer.measure(part, share)

    def _split(self, obs: Any) -> list[Tensor]:
        return [obs[key] for key in self.parts] if isinstance(obs, dict) else [obs]


class _Columns(nn.Module):
    centre: Tensor
    scale: Tensor

    def __init__(self, space: gym.Space) -> None:
        super().__init__()
        self.space, self.features_dim = space, get_flattened_obs_dim(space)
        self.register_buffer("centre", torch.zeros(self.features_dim))
        self.register_buffer("scale", torch.ones(self.features_dim))

    def forward(self, obs: Tensor) -> Tensor:
        return (obs.flatten(1) - self.centre) / self.scale

    def measure(self, obs: Tensor, share: float) -> None:
        space, values = self.space, obs.flatten(1).double()
        if not isinstance(space, gym.spaces.Box):
            return  # categories have no units
        if len(space.shape) > 1 and space.is_bounded() and np.ptp(space.low) == np.ptp(space.high) == 0:
            centre, scale = values.min(), values.max() - values.min()  # the cells of a picture share one unit
        else:
            # The mean would follow where the logged policy lingered, which is seldom where a good one goes.
            low, high = values.aminmax(dim=0)
            inner = values.quantile(values.new_tensor([0.02, 0.98]), dim=0)
            low, high = torch.where(inner[0] < inner[1], inner, torch.stack([low, high]))
            centre = torch.where(values.median(0).values == low, low, (low + high) / 2)  # a rare flag stays at 0
            scale = torch.maximum(values.std(0, correction=0), (high - low) / 4)  # and does not become huge when set
        scale = torch.where(scale > 1e-7 * centre.abs(), scale, centre.abs().clamp(min=1))
        self.centre.lerp_(centre.float(), share)
        self.scale.lerp_(scale.float(), share)


def measure_observations(agent: BaseAlgorithm, obs: Batch, share: float) -> None:
    """Move every `Standardizer` of the agent `share` of the way to the statistics of a batch of observations."""
    policy = agent.policy
    inputs = preprocess_obs(policy.obs_to_tensor(obs)[0], policy.observation_space, policy.normalize_images)
    for module in policy.modules():
        if isinstance(module, Standardizer):
            module.measure(inputs, share)


@dataclass(frozen=True)
class ActionUnits:
    """action = centre + scale * the agent's own action."""

    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def spanning(cls, space: gym.spaces.Box, logged: np.ndarray | None = None) -> Self:
        """Units in which the logged actions, or else the bounds, run from -1 to 1."""
        limits = np.array([space.low, space.high], float)
        if logged is not None:
            logged = logged.reshape(limits.shape)
            limits = np.where(logged[0] < logged[1], logged, limits)
        return cls(limits.mean(axis=0), (limits[1] - limits[0]) / 2)

    def __call__(self, action: np.ndarray) -> np.ndarray:
        return np.asarray(self.centre + self.scale * action)

    def inverse(self) -> ActionUnits:
        return ActionUnits(-self.centre / self.scale, 1 / self.scale)

    def own_space(self, space: gym.spaces.Box) -> gym.spaces.Box:
        low, high = ((np.array([space.low, space.high], float) - self.centre) / self.scale).astype(np.float32)
        return gym.spaces.Box(low, high)

    def apply_to(self, agent: BaseAlgorithm, space: gym.Space) -> None:
        """Make the agent put out `centre + scale * action` where it put out `action`, and give it `space`."""
        policy: Any = agent.policy
        for holder in (agent, *policy.modules()):
            if hasattr(holder, "action_space"):
                holder.action_space = space
        if policy.squash_output:
            return  # SB3 stretches such a policy over its space
        centre, scale = (torch.as_tensor(array.ravel(), device=policy.device) for array in (self.centre, self.scale))
        with torch.no_grad():
            policy.action_net.weight.mul_(scale[:, None])
            policy.action_net.bias.copy_(centre + scale * policy.action_net.bias)
            policy.log_std.add_(scale.log() if policy.log_std.shape[-1] == len(scale) else scale.log().mean())
            if agent.use_sde:
                policy.reset_noise()


def reward_units(model: WorldModel, rng: np.random.Generator) -> tuple[float, float]:
    """An offset and a scale that make the model's rewards about 1 in size, where they are not 0."""
    experience = model.experience
    rewards = model.with_task(unknown="flag").sample_unchecked(*experience.examples[:2], rng).reward
    if model.reward_fn is None:  # a rare prize may not be among the examples
        rewards = np.r_[rewards, experience.lowest_reward, experience.highest_reward]
    # Where episodes can terminate, an offset is what staying alive pays. Elsewhere it means nothing, but rewards keep
    # their sign, which tells how an unknown step ends.
    can_end = experience.terminations or model.termination_fn is not None
    offset = 0.0 if can_end else float(np.clip(0, rewards.min(), rewards.max()))
    sizes = (rewards - offset)[rewards != offset]
    return offset, float(np.sqrt(np.mean(np.square(sizes)))) if len(sizes) else abs(offset) or 1.0


class InAgentUnits(VecEnvWrapper):
    """Rescales rewards and, while `actions` is set, actions. A monitor inside it still logs the env's own returns."""

    def __init__(self, env: VecEnv, rewards: tuple[float, float], actions: ActionUnits | None) -> None:
        space: Any = env.action_space
        super().__init__(env, action_space=actions.own_space(space) if actions else space)
        self.rewards, self.actions = rewards, actions

    def reset(self) -> Any:
        return self.venv.reset()

    def step_async(self, actions: np.ndarray) -> None:
        self.venv.step_async(self.actions(actions) if self.actions else actions)

    def step_wait(self) -> Any:
        obs, reward, ended, infos = self.venv.step_wait()
        return obs, ((reward - self.rewards[0]) / self.rewards[1]).astype(np.float32), ended, infos
