"""A model as a `gymnasium.Env`."""

import copy
from pathlib import Path
from typing import Any

import gymnasium as gym

from worldmodels.data.spaces import one_row, single
from worldmodels.model.rollout import Rollout
from worldmodels.model.world_model import WorldModel
from worldmodels.simulation.pictures import RENDER_MODES, Renderer, RenderFunction


class LearnedTransitionEnv(gym.Env):
    """An env with the real one's spaces, start states and time limit, whose steps are drawn from a model.

    `reset(options={"obs": x})` starts anywhere. `info["known"]` is false on a step that the model has no
    ground for. `max_episode_steps` overrides the time limit, and -1 removes it. Pictures render as they are,
    and other observations through `render_fn(obs)`.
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
        self._rollout = Rollout(model, 1, max_episode_steps=max_episode_steps)
        self._renderer = Renderer(self._rollout, render_mode, render_fn)
        self.model, self.render_mode = self._rollout.model, render_mode
        # Spaces carry a random generator, which envs of one model must not share.
        self.observation_space = copy.deepcopy(self.model.observation_space)
        self.action_space = copy.deepcopy(self.model.action_space)
        self.metadata = {**self.metadata, "render_modes": self._renderer.modes}

    @property
    def max_episode_steps(self) -> int | None:
        """The env's own time limit. `gym.make(..., max_episode_steps=n)` keeps that argument and wraps the env."""
        return self._rollout.time_limit

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._rollout.reset(self.np_random, start=(options or {}).get("obs"))
        return single(self.observation_space, self._rollout.obs), {"known": True}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        (next_obs, reward, terminated, known), truncated = self._rollout.step(
            one_row(self.action_space, action), self.np_random
        )
        obs = single(self.observation_space, next_obs)
        return obs, reward.item(), terminated.item(), truncated.item(), {"known": known.item()}

    def render(self) -> Any:
        return None if self.render_mode is None else self._renderer(0)
