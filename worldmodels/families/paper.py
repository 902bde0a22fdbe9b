"""The settings of `recipe="paper"`."""

import math

import gymnasium as gym
import numpy as np
from torch import nn

from worldmodels.codecs.layout import ObservationLayout
from worldmodels.codecs.pixels import as_frames
from worldmodels.data import batches
from worldmodels.data.transitions import Transitions
from worldmodels.families.base import FitOptions
from worldmodels.nets.paper import PaperConfig
from worldmodels.training.optimiser import Optimiser

STEPS, BATCH_SIZE, CRITIC_STEPS = 100_000, 32, 5
VECTOR_PENALTY, PICTURE_PENALTY = 5.0, 10.0
UNUSED_OPTIONS = ("width", "depth", "components", "branches")
_LARGE = 64  # pictures this wide get the marble's third convolution


def optimiser(network: nn.Module, options: FitOptions) -> Optimiser:
    return Optimiser(network, options.learning_rate or 1e-4, (0.0, 0.9), decay=False)


def configure(data: Transitions, layout: ObservationLayout) -> PaperConfig:
    """The settings that the paper ties to the kind of domain."""
    space, frames = data.observation_space, max(1, data.description.frames)
    if not isinstance(space, gym.spaces.Box) or not 1 <= len(space.shape) <= 3:
        raise ValueError(f"recipe='paper' takes a Box vector or picture, not {space}. Use the default recipe.")
    low, high = (float(f([f(data.obs), f(data.next_obs)])) for f in (np.min, np.max))
    high, is_vector = high if high > low else low + 1, len(space.shape) == 1
    delta, shape = 0.3 if is_vector else 1.0, as_frames(data.obs, stacked=frames > 1).shape[2:]
    if layout.tiles is None:  # elsewhere, a third of what the moving part adds: a step removes it and adds it
        change = batches.flat(data.next_obs[:1000].astype(np.float32) - data.obs[:1000]) / (high - low)
        delta = float(np.linalg.norm(change, axis=1).mean()) / math.sqrt(2 * frames) / 3 or delta
    return PaperConfig(
        frame_shape=shape,
        frames=frames,
        actions=gym.spaces.flatdim(data.action_space),
        channels=() if is_vector else (64, 128, 256) if min(shape[1:]) >= _LARGE else (64, 128),
        pixel_range=(low, high),
        delta=delta,
        # The paper adds its noise term where there is a background to copy: more than an agent on a floor.
        noise_weight=float(layout.tiles is None or len(layout.tiles.tiles) > 2),
    )
