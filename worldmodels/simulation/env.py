"""A model as a `gymnasium.Env`."""

import copy
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.data.spaces import one_row, single
from worldmodels.model.rollout import Rollout
from worldmodels.model.world_model import WorldModel, as_model
from worldmodels.simulation.pictures import RENDER_MODES, Renderer, RenderFunction


class LearnedTransitionEnv(gym.Env):
    """An env with the real one's spaces, start states and time limit, whose steps are drawn from a model.

    `reset(options={"obs": x})` starts anywhere. `info["known"]` is false on a step that the model has no
    ground for. `max_episode_steps` overrides the time limit, and -1 removes it. Pictures render as they are,
    and other observations through `render_fn(obs)`. If the real env had action masks, this one has
    `action_masks()` and `info["action_mask"]`.
    """

    metadata = {"render_modes": RENDER_MODES, "render_fps": 4}  # noqa: RUF012

    def __init__(
        self,
        model: WorldModel | str | Path,
        *,
        render_mode: str | None = None,
        render_fn: RenderFunction | None = None,
        max_episode_steps: int | None = None,
    ) -> None:
        if _sets_time_limit(sys._getframe(1)):
            max_episode_steps = -1
        self._rollout = Rollout(as_model(model), 1, max_episode_steps=max_episode_steps)
        self._renderer = Renderer(self._rollout, render_mode, render_fn)
        self.model, self.render_mode = self._rollout.model, render_mode
        # Spaces carry a random generator, which envs of one model must not share.
        self.observation_space = copy.deepcopy(self.model.observation_space)
        self.action_space = copy.deepcopy(self.model.action_space)
        self.metadata = {**self.metadata, "render_modes": self._renderer.modes}
        if self.model.masks is not None:  # sb3-contrib takes the mere name as the sign of masks
            self.action_masks = self._action_masks

    @property
    def max_episode_steps(self) -> int | None:
        """The env's own time limit. Under `gym.make(..., max_episode_steps=n)` it has none, and a wrapper counts."""
        return self._rollout.time_limit

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._rollout.reset(self.np_random, start=(options or {}).get("obs"))
        info = {"known": True}
        return single(self.observation_space, self._rollout.obs), self._masked(info) if self.model.masks else info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        (next_obs, reward, terminated, known), truncated = self._rollout.step(
            one_row(self.action_space, action), self.np_random
        )
        obs = single(self.observation_space, next_obs)
        info = {"known": known.item()}
        return obs, reward.item(), terminated.item(), truncated.item(), self._masked(info) if self.model.masks else info

    def render(self) -> Any:
        return None if self.render_mode is None else self._renderer(0)

    def _action_masks(self) -> np.ndarray:
        return np.array(self._rollout.masks()[0])

    def _masked(self, info: dict[str, Any]) -> dict[str, Any]:
        return info | {"action_mask": self._rollout.masks()[0].astype(np.int8)}  # as `Space.sample` needs it


def _sets_time_limit(caller: FrameType) -> bool:
    """Whether the caller is `gym.make`, and was given a limit or -1.

    It keeps that argument for a wrapper of its own and tells the env nothing, so its frame is the only place to look.
    """
    if caller.f_code is not gym.envs.registration.make.__code__:
        return False
    given = caller.f_locals
    return bool(given.get("max_episode_steps") or getattr(given.get("env_spec"), "max_episode_steps", None))
