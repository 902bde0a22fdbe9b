"""A model as a `gymnasium.vector.VectorEnv`."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from worldmodels.data import batches
from worldmodels.data.spaces import single
from worldmodels.model.rollout import Rollout
from worldmodels.model.world_model import WorldModel, as_model
from worldmodels.simulation.pictures import RENDER_MODES, Renderer, RenderFunction


class LearnedTransitionVectorEnv(VectorEnv):
    """`num_envs` copies of `LearnedTransitionEnv` that cost one model call a step, under any autoreset mode."""

    metadata = {"render_modes": RENDER_MODES, "render_fps": 4, "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        model: WorldModel | str | Path,
        num_envs: int,
        *,
        render_mode: str | None = None,
        render_fn: RenderFunction | None = None,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    ) -> None:
        self._rollout = Rollout(as_model(model), num_envs, max_episode_steps=max_episode_steps)
        self._renderer = Renderer(self._rollout, render_mode, render_fn)
        self.model, self.num_envs, self.render_mode = self._rollout.model, num_envs, render_mode
        self.max_episode_steps, self.autoreset_mode = self._rollout.time_limit, AutoresetMode(autoreset_mode)
        self.metadata = {**self.metadata, "autoreset_mode": self.autoreset_mode}
        self.single_observation_space = copy.deepcopy(self.model.observation_space)
        self.single_action_space = copy.deepcopy(self.model.action_space)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._ended, self._all = np.zeros(num_envs, bool), np.ones(num_envs, bool)
        if self.model.masks is not None:
            self.action_masks = self._action_masks

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        rows = (options or {}).get("reset_mask")
        self._rollout.reset(self.np_random, rows, start=(options or {}).get("obs"))
        self._ended[... if rows is None else rows] = False
        return batches.copy(self._rollout.obs), self._mask_info(self._all)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        rollout, waiting = self._rollout, self._ended
        if not (idle := np.count_nonzero(waiting)):
            (obs, reward, terminated, known), truncated = rollout.step(actions, self.np_random)
        elif self.autoreset_mode is AutoresetMode.DISABLED:
            raise ValueError("Some copies have ended. Call reset(options={'reset_mask': terminated | truncated}).")
        else:
            reward, terminated, truncated = np.zeros(self.num_envs), ~self._all, ~self._all
            known = self._all.copy()
            if idle < self.num_envs:
                live = ~waiting
                (_, reward[live], terminated[live], known[live]), truncated[live] = rollout.step(
                    actions, self.np_random, live
                )
            rollout.reset(self.np_random, waiting)
            obs = batches.copy(rollout.obs)
        ended = terminated | truncated
        info: dict[str, Any] = {"known": known, "_known": self._all.copy()}
        if self.autoreset_mode is not AutoresetMode.SAME_STEP:
            self._ended = ended
        elif ended.any():
            info |= {"final_obs": np.full(self.num_envs, None), "_final_obs": ended}
            info |= {"final_info": {"known": known.copy(), "_known": ended.copy()}, "_final_info": ended.copy()}
            info["final_info"] |= self._mask_info(ended)
            for row in np.flatnonzero(ended).tolist():
                info["final_obs"][row] = single(self.single_observation_space, obs, row)
            rollout.reset(self.np_random, ended)
            obs = batches.copy(rollout.obs)
        if self.model.masks is not None:
            info |= self._mask_info(self._all)
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        return None if self.render_mode is None else tuple(map(self._renderer, range(self.num_envs)))

    def _action_masks(self) -> np.ndarray:
        return np.array(self._rollout.masks())

    def _mask_info(self, rows: np.ndarray) -> dict[str, Any]:
        masks = self._rollout.masks()
        return {} if masks is None else {"action_mask": masks.astype(np.int8), "_action_mask": rows.copy()}
