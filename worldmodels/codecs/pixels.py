"""Observations as the raw pixels that the paper's networks work on, and their outputs made legal again."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from worldmodels.codecs.tiles import as_pictures
from worldmodels.codecs.transition import TransitionCodec
from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import leaf_spaces
from worldmodels.nets.paper import PixelBatch


def as_frames(obs: np.ndarray, *, stacked: bool) -> np.ndarray:
    """A view as [B, frames, channels, height, width]."""
    planes = np.moveaxis(as_pictures(obs), 3, 1)
    return planes[:, :, None] if stacked else planes[:, None]


def pixel_batch(
    obs: np.ndarray, action: Batch, next_obs: np.ndarray, action_space: gym.Space, frames: int
) -> PixelBatch:
    first, inverse = batches.distinct(action)
    whole, parts = gym.spaces.Tuple(leaf_spaces(action_space).values()), batches.leaves(action)
    flat = np.array([gym.spaces.flatten(whole, tuple(part[row] for part in parts)) for row in first], np.float32)
    now, after = (as_frames(array, stacked=frames > 1) for array in (obs, next_obs))
    return PixelBatch(*(torch.from_numpy(array.copy()) for array in (now, flat[inverse], after[:, -1])))


def nearest_valid_obs(codec: TransitionCodec, raw: np.ndarray) -> np.ndarray:
    """The observations of a Box that are nearest to a network's raw pixels."""
    if tiles := codec.layout.tiles:
        return tiles.write(tiles.parse(raw)[0])
    space: Any = codec.layout.space
    columns = raw.reshape(len(raw), math.prod(space.shape)).astype(np.float64)
    for index, vocabulary in codec.inputs.vocabularies.items() if codec.layout.lossless else ():
        if index < columns.shape[1] and index not in (*codec.columns.real_columns, *codec.columns.formulas.columns):
            options = codec.columns.options(index)
            values = np.union1d(vocabulary, options.centre[options.carry == 0])
            columns[:, index] = values[np.abs(columns[:, index, None] - values).argmin(axis=1)]
    columns = columns if space.dtype.kind == "f" else np.rint(columns)
    result: np.ndarray = columns.reshape(raw.shape).clip(space.low, space.high).astype(space.dtype)
    return result
