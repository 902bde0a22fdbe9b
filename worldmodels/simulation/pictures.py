"""Observations as RGB pictures."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.codecs.tiles import as_pictures
from worldmodels.data.spaces import single
from worldmodels.model.rollout import Rollout
from worldmodels.model.world_model import WorldModel

RENDER_MODES = ["rgb_array"]
RenderFunction = Callable[[Any], np.ndarray]
_PALETTE = np.array([(1, 1, 1), (0.3, 0.5, 0.9), (0.9, 0.5, 0.1), (0.2, 0.7, 0.3), (0.8, 0.2, 0.3), (0.6, 0.4, 0.8)])


class Renderer:
    """Draws the copies of a rollout: pictures as they are, and other observations through `render_fn`."""

    def __init__(self, rollout: Rollout, render_mode: str | None, render_fn: RenderFunction | None) -> None:
        if render_mode not in (None, *RENDER_MODES):
            raise ValueError(f"Unknown render_mode {render_mode!r}. Choose 'rgb_array' or None.")
        self.rollout, self.mode, self.render_fn = rollout, render_mode, render_fn
        self.modes = RENDER_MODES if render_fn or is_picture(rollout.model.observation_space) else []

    def __call__(self, row: int) -> np.ndarray:
        obs = single(self.rollout.model.observation_space, self.rollout.obs, row)
        if not self.modes:
            raise ValueError(
                "These observations are not pictures. Pass render_fn=, a function from one to an RGB array."
            )
        return self.render_fn(obs) if self.render_fn else to_rgb(obs, self.rollout.model)


def is_picture(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary) and len(space.shape) in (2, 3)


def to_rgb(obs: np.ndarray, model: WorldModel) -> np.ndarray:
    """One picture as uint8 (height, width, 3). A stack shows its newest frame; unusual channels get a colour each."""
    picture = as_pictures(obs[None])[0].astype(np.float64)
    if model.description.frames:
        picture = picture[..., -1:]
    seen = model.experience.examples[0]
    low, high = min(0.0, float(seen.min())), float(seen.max())
    high = 255.0 if seen.dtype == np.uint8 and high > 32 else high if high > 1 or high <= 0 else 1.0
    picture = (picture - low) / (high - low or 1.0)
    if picture.shape[2] != 3:
        palette = np.resize(_PALETTE, (picture.shape[2], 3))
        picture = (picture[..., None] * palette).max(axis=2)
    return np.rint(255 * picture.clip(0, 1)).astype(np.uint8)
