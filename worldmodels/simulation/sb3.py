"""A model as a Stable-Baselines3 `VecEnv`."""

import copy
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from worldmodels.data import batches
from worldmodels.data.adapters import ActionAdapter, ObservationAdapter
from worldmodels.data.randomness import spawn_seeds
from worldmodels.model.rollout import Rollout, StartFunction
from worldmodels.model.world_model import WorldModel, as_model
from worldmodels.simulation.pictures import Renderer, RenderFunction


def make_sb3_env(
    model: WorldModel | str | Path,
    n_envs: int = 1,
    *,
    seed: int | None = None,
    max_episode_steps: int | None = None,
    start_fn: StartFunction | None = None,
    render_mode: str | None = None,
    render_fn: RenderFunction | None = None,
) -> VecEnv:
    """A monitored `VecEnv` of `n_envs` copies that cost one model call a step.

    Spaces that SB3 does not take are adapted; `RawAgent` then runs the trained agent in the real env.
    `start_fn(count, rng)` may give a batch of observations to start episodes from.
    """
    rollout = Rollout(as_model(model), n_envs, max_episode_steps=max_episode_steps, start_fn=start_fn)
    env = LearnedVecEnv(rollout, render_mode, render_fn)
    env.seed(seed)
    return VecMonitor(env)


class LearnedVecEnv(VecEnv):
    def __init__(
        self,
        rollout: Rollout,
        render_mode: str | None = None,
        render_fn: RenderFunction | None = None,
        adapters: tuple[ObservationAdapter, ActionAdapter] | None = None,
    ) -> None:
        self.rollout, self.render_mode, model = rollout, render_mode, rollout.model
        self._renderer = Renderer(rollout, render_mode, render_fn)
        self._observations, self._actions = adapters or (
            ObservationAdapter(copy.deepcopy(model.observation_space)),
            ActionAdapter(copy.deepcopy(model.action_space), model.experience.action_range),
        )
        self._rng = np.random.default_rng()
        self._pending: Any = None
        if model.masks is not None:  # sb3-contrib takes the mere name as the sign of masks
            self.action_masks = self._action_masks
        super().__init__(rollout.count, self._observations.space, self._actions.space)

    def seed(self, seed: int | None = None) -> list[int | None]:
        # SB3 gives its action space the same seed, and one stream would tie the env's luck to the random action.
        self._rng = np.random.default_rng(spawn_seeds(seed, 1)[0])
        return [seed] * self.num_envs

    def reset(self) -> Any:
        self.rollout.reset(self._rng)
        for row, options in enumerate(self._options):
            if "obs" in options:
                self.rollout.reset(self._rng, np.arange(self.num_envs) == row, start=options["obs"])
        self._reset_options()
        self._note_masks(self.reset_infos)
        return self._observations(batches.copy(self.rollout.obs))

    def step_async(self, actions: np.ndarray) -> None:
        self._pending = actions

    def step_wait(self) -> Any:
        (obs, reward, terminated, known), truncated = self.rollout.step(self._actions(self._pending), self._rng)
        ended = terminated | truncated
        infos: list[dict[str, Any]] = [{"known": flag, "TimeLimit.truncated": False} for flag in known.tolist()]
        self._note_masks(infos)
        if ended.any():
            finals = self._observations(batches.take(obs, ended))
            for place, row in enumerate(np.flatnonzero(ended).tolist()):
                infos[row]["terminal_observation"] = batches.take(finals, place)
                infos[row]["TimeLimit.truncated"] = not terminated[row]
            self.rollout.reset(self._rng, ended)
            self._note_masks(self.reset_infos, ended)
            batches.put(obs, ended, batches.take(self.rollout.obs, ended))
        return self._observations(obs), reward.astype(np.float32), ended, infos

    def get_images(self) -> list[np.ndarray | None]:
        return [self._renderer(row) for row in range(self.num_envs)]

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self, attr_name, value)

    def env_method(self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any) -> list[Any]:
        if method_name == "action_masks" and self.rollout.model.masks is not None:
            return list(self.rollout.masks()[list(self._get_indices(indices))])
        raise AttributeError(f"A learned VecEnv has no separate envs to call {method_name!r} on. Use model.with_task.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def close(self) -> None:
        """There is nothing to release."""

    def _action_masks(self) -> np.ndarray:
        return np.array(self.rollout.masks())

    def _note_masks(self, infos: list[dict[str, Any]], rows: np.ndarray | None = None) -> None:
        """As in SB3's own envs, a last step's info is about the final state, and `reset_infos` about the new one."""
        if (masks := self.rollout.masks()) is not None:
            masks = masks.astype(np.int8)
            for row in range(self.num_envs) if rows is None else np.flatnonzero(rows).tolist():
                infos[row]["action_mask"] = masks[row]
