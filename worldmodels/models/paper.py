"""The paper's own networks, on raw pixels: the reference behind `recipe="paper"`."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from worldmodels.data import batches
from worldmodels.data.spaces import leaf_spaces
from worldmodels.data.transitions import Transitions
from worldmodels.encoding.layout import Layout
from worldmodels.encoding.tiles import as_pictures
from worldmodels.models.critic import Proposal
from worldmodels.models.losses import Score, noise_loss
from worldmodels.storage.container import record

WIDTH, NOISE, LEAK = 512, 128, 0.001
_LARGE = 64  # pictures this wide get the marble's third convolution


class PixelRows(NamedTuple):
    obs: Tensor  # [B, depth, channels, height, width], in the data's own dtype; a vector is one row of pixels
    action: Tensor  # [B, actions]
    target: Tensor  # [B, channels, height, width]: the next observation, or its newest frame


@record
@dataclass(frozen=True)
class Pixels:
    """Observations as numbers from 0 to 1, and the settings that the paper ties to the kind of domain."""

    shape: tuple[int, ...]
    frames: int  # of a stack; else 0
    low: float
    high: float
    action_space: gym.Space
    delta: float
    noise_weight: float

    @classmethod
    def fit(cls, data: Transitions, layout: Layout) -> Self:
        space = data.observation_space
        if not isinstance(space, gym.spaces.Box) or not 1 <= len(space.shape) <= 3:
            raise ValueError(f"recipe='paper' takes a Box vector or picture, not {space}. Use the default recipe.")
        low, high = (float(f([f(data.obs), f(data.next_obs)])) for f in (np.min, np.max))
        # The paper adds its noise term where there is a background to copy: more than an agent on a floor.
        complex_domain = layout.tiles is None or len(layout.tiles.tiles) > 2
        delta = 0.3 if len(space.shape) == 1 else 1.0
        frames, high = data.description.frames, high if high > low else low + 1
        if layout.tiles is None:  # elsewhere, a third of what the moving part adds: a step removes it and adds it
            change = batches.flat(data.next_obs[:1000].astype(np.float32) - data.obs[:1000]) / (high - low)
            delta = float(np.linalg.norm(change, axis=1).mean()) / math.sqrt(2 * max(1, frames)) / 3 or delta
        return cls(space.shape, frames, low, high, data.action_space, delta, float(complex_domain))

    @property
    def is_picture(self) -> bool:
        return len(self.shape) > 1

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return tuple(self.stack(np.empty((0, *self.shape))).shape[2:])

    @property
    def actions(self) -> int:
        return gym.spaces.flatdim(self.action_space)

    def stack(self, obs: np.ndarray) -> np.ndarray:
        """A view as [B, depth, channels, height, width]."""
        planes = np.moveaxis(as_pictures(obs), 3, 1)
        return planes[:, :, None] if self.frames else planes[:, None]

    def rows(self, obs: np.ndarray, action: batches.Batch, next_obs: np.ndarray) -> PixelRows:
        first, inverse = batches.distinct(action)
        spaces, parts = leaf_spaces(self.action_space).values(), batches.leaves(action)
        whole = gym.spaces.Tuple(spaces)
        flat = [gym.spaces.flatten(whole, tuple(part[row] for part in parts)) for row in first]
        arrays = self.stack(obs), np.array(flat, np.float32)[inverse], self.stack(next_obs)[:, -1]
        return PixelRows(*(torch.from_numpy(array.copy()) for array in arrays))

    def scaled(self, pixels: Tensor) -> Tensor:
        return (pixels.float() - self.low) / (self.high - self.low)


def _dense(inputs: int, outputs: int = WIDTH, *, activate: bool = True) -> nn.Module:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.constant_(layer.bias, 0.1)
    return nn.Sequential(layer, nn.LeakyReLU(LEAK)) if activate else layer


def _convolutions(pixels: Pixels, depth: int) -> tuple[nn.Sequential, tuple[int, int, int]]:
    """The C layers over [B, channels, depth, height, width], and the shape that they leave."""
    channels, height, width = pixels.frame_shape
    sizes = (64, 128, 256) if min(height, width) >= _LARGE else (64, 128)
    pad = (0, -width % 2 ** len(sizes), 0, -height % 2 ** len(sizes), 0, 0)
    layers: list[nn.Module] = [nn.ZeroPad3d(pad)]
    for index, size in enumerate(sizes):
        span = depth if index == len(sizes) - 1 else min(2, depth)
        layers += [nn.Conv3d(channels, size, (span, 4, 4), (1, 2, 2), (0, 1, 1), bias=False), nn.LeakyReLU(LEAK)]
        channels, depth, height, width = size, depth - span + 1, -(-height // 2), -(-width // 2)
    return nn.Sequential(*layers, nn.Flatten()), (channels, height, width)


class PaperGenerator(nn.Module):
    def __init__(self, pixels: Pixels) -> None:
        super().__init__()
        self.pixels = pixels
        size = math.prod(pixels.frame_shape)
        if pixels.is_picture:
            self.convolve, shape = _convolutions(pixels, max(1, pixels.frames))
            self.squeeze = _dense(math.prod(shape) + pixels.actions)
            self.middle = nn.Sequential(_dense(WIDTH + NOISE), _dense(WIDTH, math.prod(shape)))
            sizes = [s for s in (256, 128, 64) if s <= shape[0]] + [pixels.frame_shape[0]]
            layers: list[nn.Module] = [nn.Unflatten(1, shape)]
            for inputs, outputs in pairwise(sizes):
                layers += [nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False), nn.LeakyReLU(LEAK)]
            self.expand = nn.Sequential(*layers[:-1])
        else:
            self.convolve = nn.Sequential(nn.Flatten())
            self.squeeze = nn.Sequential(_dense(size + pixels.actions), _dense(WIDTH))
            self.middle = nn.Sequential(_dense(WIDTH + NOISE), _dense(WIDTH))
            self.expand = nn.Sequential(_dense(WIDTH, size, activate=False), nn.Unflatten(1, pixels.frame_shape))

    def forward(self, rows: PixelRows, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The next frame from 0 to 1, and the hidden layer that the noise term watches."""
        seen = self.convolve(self.pixels.scaled(rows.obs).transpose(1, 2))
        hidden = self.middle(torch.cat([self.squeeze(torch.cat([seen, rows.action], dim=1)), noise], dim=1))
        _, height, width = self.pixels.frame_shape
        return self.expand(hidden)[..., :height, :width].sigmoid(), hidden

    def propose(self, rows: PixelRows, rng: torch.Generator, *, noisy: bool) -> Proposal:
        noise = torch.randn(len(rows.obs), NOISE, generator=rng, device=rng.device) * noisy
        watched = noisy and self.pixels.noise_weight > 0 and torch.is_grad_enabled()
        frame, hidden = self(rows, noise.requires_grad_(watched))
        penalty = self.pixels.noise_weight * noise_loss(hidden, noise) if watched else 0.0
        odds, real = frame.new_ones(len(frame), 1), self.pixels.scaled(rows.target).flatten(1)
        return Proposal(frame.flatten(1)[:, None], odds, real, 0 * odds[:, 0], penalty, rows)

    def draw(self, obs: np.ndarray, action: batches.Batch, rng: np.random.Generator, *, noisy: bool) -> np.ndarray:
        """Next observations as float32, in the data's units and not yet snapped to anything."""
        pixels, result = self.pixels, np.empty(obs.shape, np.float32)
        for start in range(0, len(obs), 256):
            part = slice(start, start + 256)
            rows = pixels.rows(obs[part], batches.take(action, part), obs[part])
            noise = torch.from_numpy(rng.standard_normal((len(rows.obs), NOISE), np.float32)) * noisy
            frames = pixels.stack(result[part])
            frames[:, :-1] = rows.obs[:, 1:].numpy()
            frames[:, -1] = pixels.low + (pixels.high - pixels.low) * self(rows, noise)[0].numpy()
        return result


class PaperCritic(nn.Module):
    def __init__(self, pixels: Pixels) -> None:
        super().__init__()
        self.pixels = pixels
        if pixels.is_picture:
            self.convolve, shape = _convolutions(pixels, max(1, pixels.frames) + 1)
            self.judge = nn.Sequential(_dense(math.prod(shape) + pixels.actions), _dense(WIDTH))
        else:
            size = math.prod(pixels.shape)
            self.before = nn.Sequential(_dense(size + pixels.actions), _dense(WIDTH))
            self.after = nn.Sequential(_dense(size), _dense(WIDTH))
            self.judge = nn.Sequential(_dense(2 * WIDTH))
        self.judge.append(_dense(WIDTH, 1, activate=False))

    def forward(self, view: PixelRows, rows: Tensor) -> Score:
        obs, action = self.pixels.scaled(view.obs[rows]), view.action[rows]

        def score(points: Tensor) -> Tensor:
            if self.pixels.is_picture:
                stacked = torch.cat([obs, points.view_as(obs[:, :1])], dim=1).transpose(1, 2)
                parts = [self.convolve(stacked), action]
            else:
                parts = [self.before(torch.cat([obs.flatten(1), action], dim=1)), self.after(points)]
            scores: Tensor = self.judge(torch.cat(parts, dim=1))
            return scores[:, 0]

        return score
