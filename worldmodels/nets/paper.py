"""The paper's own networks, on raw pixels: the reference behind `recipe="paper"`."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from worldmodels.nets.critic import GeneratedOutcomes
from worldmodels.nets.layers import Linear
from worldmodels.nets.losses import CriticScore, noise_loss
from worldmodels.storage.manifest import stored


@stored("paper networks")
@dataclass(frozen=True, kw_only=True)
class PaperConfig:
    frame_shape: tuple[int, ...]  # (channels, height, width); a vector is one row of pixels
    frames: int  # in an observation
    actions: int
    channels: tuple[int, ...]  # of the convolutions; none for a vector
    pixel_range: tuple[float, float]  # what the networks see as 0 and 1
    delta: float  # the distance between SGAN's points on a segment
    noise_weight: float  # rho, of the noise term
    width: int = 512
    noise_size: int = 128
    leak: float = 0.001

    def scaled(self, pixels: Tensor) -> Tensor:
        low, high = self.pixel_range
        return (pixels.float() - low) / (high - low)


class PixelBatch(NamedTuple):
    obs: Tensor  # [B, frames, channels, height, width], in the data's own dtype
    action: Tensor  # [B, actions]
    target: Tensor  # [B, channels, height, width]: the next observation, or its newest frame


class _Layers:
    """The paper's F, C and DC layers."""

    def __init__(self, config: PaperConfig, rng: torch.Generator) -> None:
        self.config, self.rng = config, rng

    def dense(self, inputs: int, outputs: int | None = None, *, activate: bool = True) -> nn.Module:
        layer = Linear(inputs, outputs or self.config.width, self.rng)
        nn.init.xavier_uniform_(layer.weight, generator=self.rng)
        nn.init.constant_(layer.bias, 0.1)
        return nn.Sequential(layer, nn.LeakyReLU(self.config.leak)) if activate else layer

    def convolution(self, kind: Any, *sizes: Any) -> list[nn.Module]:
        layer = nn.utils.skip_init(kind, *sizes, bias=False)
        nn.init.kaiming_uniform_(layer.weight, math.sqrt(5), generator=self.rng)
        return [layer, nn.LeakyReLU(self.config.leak)]

    def convolutions(self, depth: int) -> tuple[nn.Sequential, tuple[int, int, int]]:
        """The C layers over [B, channels, depth, height, width], and the shape that they leave."""
        (channels, height, width), sizes = self.config.frame_shape, self.config.channels
        layers: list[nn.Module] = [nn.ZeroPad3d((0, -width % 2 ** len(sizes), 0, -height % 2 ** len(sizes), 0, 0))]
        for index, size in enumerate(sizes):
            span = depth if index == len(sizes) - 1 else min(2, depth)
            layers += self.convolution(nn.Conv3d, channels, size, (span, 4, 4), (1, 2, 2), (0, 1, 1))
            channels, depth, height, width = size, depth - span + 1, -(-height // 2), -(-width // 2)
        return nn.Sequential(*layers, nn.Flatten()), (channels, height, width)


class PaperGenerator(nn.Module):
    has_choices = True

    def __init__(self, config: PaperConfig, rng: torch.Generator) -> None:
        super().__init__()
        self.config, layers = config, _Layers(config, rng)
        dense, width, size = layers.dense, config.width, math.prod(config.frame_shape)
        if config.channels:
            self.convolve, shape = layers.convolutions(config.frames)
            self.squeeze = dense(math.prod(shape) + config.actions)
            self.middle = nn.Sequential(dense(width + config.noise_size), dense(width, math.prod(shape)))
            sizes = pairwise([*reversed(config.channels), config.frame_shape[0]])
            expand = [layer for pair in sizes for layer in layers.convolution(nn.ConvTranspose2d, *pair, 4, 2, 1)]
            self.expand = nn.Sequential(nn.Unflatten(1, shape), *expand[:-1])
        else:
            self.convolve = nn.Sequential(nn.Flatten())
            self.squeeze = nn.Sequential(dense(size + config.actions), dense(width))
            self.middle = nn.Sequential(dense(width + config.noise_size), dense(width))
            self.expand = nn.Sequential(dense(width, size, activate=False), nn.Unflatten(1, config.frame_shape))

    def forward(self, rows: PixelBatch, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The next frame from 0 to 1, and the hidden layer that the noise term watches."""
        seen = self.convolve(self.config.scaled(rows.obs).transpose(1, 2))
        hidden = self.middle(torch.cat([self.squeeze(torch.cat([seen, rows.action], dim=1)), noise], dim=1))
        _, height, width = self.config.frame_shape
        return self.expand(hidden)[..., :height, :width].sigmoid(), hidden

    def generate(self, rows: PixelBatch, rng: torch.Generator, *, noisy: bool) -> GeneratedOutcomes:
        config = self.config
        noise = torch.randn(len(rows.obs), config.noise_size, generator=rng).to(rows.obs.device) * noisy
        watched = noisy and config.noise_weight > 0 and torch.is_grad_enabled()
        frame, hidden = self(rows, noise.requires_grad_(watched))
        penalty = config.noise_weight * noise_loss(hidden, noise) if watched else 0.0
        certain, real = frame.new_ones(len(frame), 1), config.scaled(rows.target).flatten(1)
        return GeneratedOutcomes(frame.flatten(1)[:, None], certain, real, rows, penalty=penalty)


class PaperCritic(nn.Module):
    def __init__(self, config: PaperConfig, rng: torch.Generator) -> None:
        super().__init__()
        self.config, layers = config, _Layers(config, rng)
        dense, width, size = layers.dense, config.width, math.prod(config.frame_shape)
        if config.channels:
            self.convolve, shape = layers.convolutions(config.frames + 1)
            self.joint = nn.Sequential(dense(math.prod(shape) + config.actions), dense(width))
        else:
            self.condition = nn.Sequential(dense(size + config.actions), dense(width))
            self.point = nn.Sequential(dense(size), dense(width))
            self.joint = nn.Sequential(dense(2 * width))
        self.joint.append(dense(width, 1, activate=False))

    def forward(self, inputs: PixelBatch, rows: Tensor) -> CriticScore:
        obs, action = self.config.scaled(inputs.obs[rows]), inputs.action[rows]

        def score(points: Tensor) -> Tensor:
            if self.config.channels:
                stacked = torch.cat([obs, points.view_as(obs[:, :1])], dim=1).transpose(1, 2)
                parts = [self.convolve(stacked), action]
            else:
                parts = [self.condition(torch.cat([obs.flatten(1), action], dim=1)), self.point(points)]
            scores: Tensor = self.joint(torch.cat(parts, dim=1))
            return scores[:, 0]

        return score
