"""A small autoencoder for the frames of a fixed camera."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodels.nets.layers import Linear
from worldmodels.storage.manifest import stored

PLACE_LATENTS = 3  # whether anything stands out, and where, down and across


@stored("autoencoder")
@dataclass(frozen=True, kw_only=True)
class AutoencoderConfig:
    shape: tuple[int, ...]  # (channels, height, width)
    codes: int  # the learned latents, which follow those of the place
    hidden: int = 128
    coarse_side: int = 16  # of the small copy of a frame that the encoder reads
    patch_share: float = 5 / 16  # of each side
    blur_share: float = 1 / 16


class Autoencoder(nn.Module):
    """A frame is the background, plus a patch drawn where the frame differs most from it, plus the rest.

    The first latents say whether and where that is, and are measured and not learned. So whatever moves stays sharp
    at places between those seen, and its motion is smooth in the latents. Frames are [B, C, H, W], from 0 to 1.
    """

    background: Tensor
    noise_level: Tensor  # how much each pixel differs in an ordinary frame
    least_salience: Tensor  # of a difference that counts as an object
    used: Tensor  # the codes that are worth having
    pruned: Tensor  # whether `used` has been decided

    def __init__(self, config: AutoencoderConfig, rng: torch.Generator) -> None:
        super().__init__()
        self.config, (self.channels, self.height, self.width) = config, config.shape
        self.patch_shape = tuple(max(4, int(side * config.patch_share)) for side in config.shape[1:])
        self.register_buffer("background", torch.zeros(config.shape))
        self.register_buffer("noise_level", torch.zeros(config.shape))
        self.register_buffer("least_salience", torch.tensor(1e-6))
        self.register_buffer("used", torch.ones(config.codes, dtype=torch.bool))
        self.register_buffer("pruned", torch.tensor(False))
        patch, latents = self.channels * math.prod(self.patch_shape), PLACE_LATENTS + config.codes
        self.encoder = _mlp(self.channels * config.coarse_side**2 + patch, config.hidden, config.codes, rng, gain=1)
        self.patch = _mlp(latents, config.hidden, patch, rng, gain=0)
        self.rest = _mlp(latents, config.hidden, math.prod(config.shape), rng, gain=0)

    def measure_background(self, frames: Tensor) -> None:
        self.background[:] = frames.median(dim=0).values
        foreground = frames - self.background
        self.noise_level[:] = 2 * foreground.abs().kthvalue(math.ceil(0.7 * len(frames)), dim=0).values + 0.02
        self.least_salience += 3e-3 * self.salience(foreground).sum(dim=(1, 2)).quantile(0.9)

    def encode(self, frames: Tensor) -> Tensor:
        foreground = frames - self.background
        place = self._locate(foreground)
        down, across = self._placement(place)
        glimpse = down.mT @ foreground @ across
        coarse = F.adaptive_avg_pool2d(foreground, self.config.coarse_side)
        codes = self.encoder(torch.cat([coarse.flatten(1), glimpse.flatten(1)], dim=1))
        return torch.cat([place, codes * self.used], dim=1)

    def decode(self, latents: Tensor) -> Tensor:
        return self.background + self.decode_patch(latents, latents[:, :PLACE_LATENTS]) + self.decode_rest(latents)

    def decode_patch(self, latents: Tensor, place: Tensor) -> Tensor:
        down, across = self._placement(place)
        patch: Tensor = self.patch(latents).view(-1, self.channels, *self.patch_shape)
        return down @ patch @ across.mT

    def decode_rest(self, latents: Tensor) -> Tensor:
        rest: Tensor = self.rest(latents)
        return rest.view(-1, *self.background.shape)

    def salience(self, foreground: Tensor) -> Tensor:
        """[B, H, W]: a weight that is large only where a patch of pixels differs more than it ordinarily does."""
        unusual = (foreground.abs() - self.noise_level).clamp_min(0).amax(dim=1)
        down, across = (_blur(side, self.config.blur_share) for side in (self.height, self.width))
        return (down @ unusual @ across).square().square()

    def _locate(self, foreground: Tensor) -> Tensor:
        """The centre of the strongest difference, as (1, down, across) from -1 to 1; all 0 in a frame with none."""
        weight = self.salience(foreground)
        total = weight.sum(dim=(1, 2), keepdim=True)
        peak = (weight / total.clamp_min(1e-20)).square()  # so that a lesser object hardly pulls the centre
        sums = [peak.sum(dim=2 - axis) @ torch.linspace(-1, 1, n) for axis, n in enumerate(weight.shape[1:])]
        place = torch.stack([peak.sum(dim=(1, 2)), *sums], dim=1)
        return torch.where(total[:, 0] > self.least_salience, place / place[:, :1], 0.0)

    def _placement(self, place: Tensor) -> list[Tensor]:
        """For each axis, the matrix [B, 1, frame, patch] that puts a patch at `place`, by linear interpolation."""
        matrices = []
        for centre, size, patch in zip(place.T[1:], (self.height, self.width), self.patch_shape, strict=True):
            pixels = (centre[:, None] + 1) * (size - 1) / 2 + torch.arange(patch) - (patch - 1) / 2
            matrices.append(
                _triangle_kernel(torch.arange(size)[:, None] - pixels[:, None, None], 1.0)
                * place[:, 0, None, None, None]
            )
        return matrices


def _mlp(inputs: int, hidden: int, outputs: int, rng: torch.Generator, *, gain: float) -> nn.Sequential:
    first, second = Linear(inputs, hidden, rng), Linear(hidden, hidden, rng)
    return nn.Sequential(first, nn.SiLU(), second, nn.SiLU(), Linear(hidden, outputs, rng, gain=gain))


@cache
def _blur(size: int, share: float) -> Tensor:
    return _triangle_kernel(torch.arange(size) - torch.arange(size)[:, None], size * share)


def _triangle_kernel(distance: Tensor, width: float) -> Tensor:
    return (1 - distance.abs() / width).clamp_min(0) / width
