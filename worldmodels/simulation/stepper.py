"""Episode logic, once, for any number of copies of a learned env."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import as_batch, one_row, single
from worldmodels.models.world_model import Outcome, WorldModel, as_model
from worldmodels.simulation.pictures import is_picture, to_rgb

RENDER_MODES = ["rgb_array"]
_ONE = np.array(1)  # NumPy takes longer to convert a Python number than to add it
RenderFunction = Callable[[Any], np.ndarray]
StartFunction = Callable[[int, np.random.Generator], Batch]


class Stepper:
    """Holds each copy's observation and step count. Its faces own the random generator and decide when to reset."""

    def __init__(
        self,
        model: WorldModel | str | Path,
        count: int,
        *,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
        render_fn: RenderFunction | None = None,
        start_fn: StartFunction | None = None,
    ) -> None:
        self.model = as_model(model)
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"The number of envs must be a whole number of at least 1, got {count!r}.")
        if max_episode_steps is not None and max_episode_steps < 1 and max_episode_steps != -1:
            raise ValueError(f"max_episode_steps must be at least 1, or -1 for no limit; got {max_episode_steps}.")
        if render_mode not in (None, *RENDER_MODES):
            raise ValueError(f"Unknown render_mode {render_mode!r}. Choose 'rgb_array' or None.")
        self.render_modes = RENDER_MODES if render_fn or is_picture(self.model.observation_space) else []
        self.count, self.render_fn, self.start_fn = count, render_fn, start_fn
        self.time_limit = None if max_episode_steps == -1 else max_episode_steps or self.model.time_limit
        self._limit = np.array(self.time_limit or np.iinfo(np.int64).max)
        self.obs: Batch = None
        self.elapsed = np.zeros(count, np.int64)

    def reset(self, rng: np.random.Generator, rows: np.ndarray | None = None, start: Any = None) -> None:
        """Begin new episodes in the masked `rows`, or in all: from the one observation `start`, or as the data did."""
        if rows is not None and self.obs is None:
            raise gym.error.ResetNeeded("Some copies have no state yet. Call reset() without a mask first.")
        count, space = self.count if rows is None else int(np.count_nonzero(rows)), self.model.observation_space
        if start is None:
            obs = (self.start_fn or self.model.sample_starts)(count, rng)
        else:
            obs = batches.copy(batches.repeat(as_batch(space, one_row(space, start), "options['obs']"), count))
        if rows is None:
            self.obs, self.elapsed = obs, np.zeros(count, np.int64)
        else:
            batches.put(self.obs, rows, obs)
            self.elapsed[rows] = 0

    def step(
        self, action: Batch, rng: np.random.Generator, rows: np.ndarray | None = None
    ) -> tuple[Outcome, np.ndarray]:
        """Advance the masked `rows`, or all, in one model call. Returns their outcomes and `truncated`."""
        if self.obs is None:
            raise gym.error.ResetNeeded("The env has no state yet. Call reset() before step().")
        action = as_batch(self.model.action_space, action, "action")
        if batches.size(action) != self.count:
            raise ValueError(f"Pass one action for each of the {self.count} envs, not {batches.size(action)}.")
        if rows is None:
            outcome = self.model.sample_unchecked(self.obs, action, rng)
            self.obs = batches.copy(outcome.next_obs)
            self.elapsed += _ONE
        else:
            outcome = self.model.sample_unchecked(batches.take(self.obs, rows), batches.take(action, rows), rng)
            batches.put(self.obs, rows, outcome.next_obs)
            self.elapsed += rows
        elapsed = self.elapsed if rows is None else self.elapsed[rows]
        return outcome, elapsed >= self._limit

    def render(self, row: int) -> np.ndarray:
        if self.obs is None:
            raise gym.error.ResetNeeded("The env has no state yet. Call reset() before render().")
        obs = single(self.model.observation_space, self.obs, row)
        if self.render_fn is not None:
            return self.render_fn(obs)
        if not is_picture(self.model.observation_space):
            raise ValueError(
                "These observations are not pictures. Pass render_fn=, a function from one to an RGB array."
            )
        return to_rgb(obs, self.model)
