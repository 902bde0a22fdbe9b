"""A small autoencoder for the frames of a fixed camera."""

import math
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import tqdm

MEASURED = 3  # latents: whether anything stands out, and where, down and across
CODE_NOISE = 0.15
_COARSE, _HIDDEN, _BATCH = 16, 128, 64
# The price of a unit of squared code, against an error of 1 for drawing the bare background. The high one decides
# which codes are worth having, about those that explain 1% or more; the low one then lets them be precise.
_SELECTING_COST, _REFINING_COST, _SELECTING_SHARE = 0.4, 0.02, 0.5


class Autoencoder(nn.Module):
    """A frame is the background, plus a patch drawn where the frame differs most from it, plus the rest.

    The first latents say whether and where that is, and are measured and not learned. So whatever moves stays sharp
    at places between those seen, and its motion is smooth in the latents. Frames are [B, C, H, W], from 0 to 1.
    """

    background: Tensor
    unrest: Tensor
    faint: Tensor
    used: Tensor

    def __init__(self, shape: tuple[int, ...], codes: int) -> None:
        super().__init__()
        self.channels, self.height, self.width = shape
        self.patch_shape = (max(4, self.height * 5 // 16), max(4, self.width * 5 // 16))
        self.register_buffer("background", torch.zeros(shape))
        self.register_buffer("unrest", torch.zeros(shape))  # how much each pixel differs in an ordinary frame
        self.register_buffer("faint", torch.tensor(1e-6))  # the weight of a difference too slight to be an object
        self.register_buffer("used", torch.ones(codes, dtype=torch.bool))
        patch = self.channels * math.prod(self.patch_shape)
        self.encoder = _mlp(self.channels * _COARSE**2 + patch, codes)
        self.patch, self.rest = _mlp(MEASURED + codes, patch), _mlp(MEASURED + codes, math.prod(shape))
        for decoder in (self.patch, self.rest):
            nn.init.zeros_(decoder[-1].weight)  # type: ignore[arg-type]
            nn.init.zeros_(decoder[-1].bias)  # type: ignore[arg-type]

    def measure_background(self, frames: Tensor) -> None:
        self.background[:] = frames.median(dim=0).values
        foreground = frames - self.background
        self.unrest[:] = 2 * foreground.abs().kthvalue(math.ceil(0.7 * len(frames)), dim=0).values + 0.02
        self.faint += 3e-3 * self.salience(foreground).sum(dim=(1, 2)).quantile(0.9)

    def encode(self, frames: Tensor) -> Tensor:
        foreground = frames - self.background
        place = self._locate(foreground)
        down, across = self._placement(place)
        glimpse = down.mT @ foreground @ across
        coarse = F.adaptive_avg_pool2d(foreground, _COARSE)
        codes = self.encoder(torch.cat([coarse.flatten(1), glimpse.flatten(1)], dim=1))
        return torch.cat([place, codes * self.used], dim=1)

    def decode(self, latents: Tensor) -> Tensor:
        return self.background + self.draw_patch(latents, latents[:, :MEASURED]) + self.draw_rest(latents)

    def draw_patch(self, latents: Tensor, place: Tensor) -> Tensor:
        down, across = self._placement(place)
        patch: Tensor = self.patch(latents).view(-1, self.channels, *self.patch_shape)
        return down @ patch @ across.mT

    def draw_rest(self, latents: Tensor) -> Tensor:
        rest: Tensor = self.rest(latents)
        return rest.view(-1, *self.background.shape)

    def salience(self, foreground: Tensor) -> Tensor:
        """[B, H, W]: a weight that is large only where a patch of pixels differs more than it ordinarily does."""
        unusual = (foreground.abs() - self.unrest).clamp_min(0).amax(dim=1)
        return (_blur(self.height) @ unusual @ _blur(self.width)).square().square()

    def _locate(self, foreground: Tensor) -> Tensor:
        """The centre of the strongest difference, as (1, down, across) from -1 to 1; all 0 in a frame with none."""
        weight = self.salience(foreground)
        total = weight.sum(dim=(1, 2), keepdim=True)
        peak = (weight / total.clamp_min(1e-20)).square()  # so that a lesser object hardly pulls the centre
        sums = [peak.sum(dim=2 - axis) @ torch.linspace(-1, 1, n) for axis, n in enumerate(weight.shape[1:])]
        place = torch.stack([peak.sum(dim=(1, 2)), *sums], dim=1)
        return torch.where(total[:, 0] > self.faint, place / place[:, :1], 0.0)

    def _placement(self, place: Tensor) -> list[Tensor]:
        """For each axis, the matrix [B, 1, frame, patch] that puts a patch at `place`, by linear interpolation."""
        matrices = []
        for centre, size, patch in zip(place.T[1:], (self.height, self.width), self.patch_shape, strict=True):
            pixels = (centre[:, None] + 1) * (size - 1) / 2 + torch.arange(patch) - (patch - 1) / 2
            matrices.append(
                _hats(torch.arange(size)[:, None] - pixels[:, None, None], 1.0) * place[:, 0, None, None, None]
            )
        return matrices


def train_autoencoder(
    network: Autoencoder, frames: Tensor, *, start: int, steps: int, rng: torch.Generator, progress: bool
) -> Iterator[None]:
    """Yields after each step from `start`, so that the caller can stop between two.

    Noise on the codes and a price on their size leave unused codes at 0, and the others smooth.
    """
    sample = frames[torch.randperm(len(frames), generator=rng)[:512]].float()
    if not start:
        network.measure_background(sample)
    energy = (sample - network.background).square().mean().clamp_min(1e-8)
    # With few frames, a code or an exact place could tell each one apart, and the decoder would learn them by heart.
    thrift, vagueness = 1 + 1000 / len(frames), min(1.0, 100 / len(frames))
    optimiser = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
    for step in tqdm(range(start, steps), desc="autoencoder", unit="step", disable=not progress, leave=False):
        if step == math.ceil(_SELECTING_SHARE * steps):
            network.used[:] = network.encode(sample).detach()[:, MEASURED:].std(dim=0) > CODE_NOISE / 2
        cost = _SELECTING_COST * min(1, 5 * step / steps) if step < _SELECTING_SHARE * steps else _REFINING_COST
        batch = frames[torch.randint(len(frames), (_BATCH,), generator=rng)].float()
        place, codes = network.encode(batch).tensor_split([MEASURED], dim=1)
        noisy = codes + CODE_NOISE * torch.randn(codes.shape, generator=rng) * network.used
        doubt = vagueness * F.pad(torch.randn(_BATCH, 2 + codes.shape[1], generator=rng), (1, 0))
        patch = network.draw_patch(torch.cat([place, noisy], dim=1) + doubt, place)
        rest = network.draw_rest(torch.cat([place + doubt[:, :MEASURED], noisy], dim=1))
        # The patch has first claim on what it can explain: it carries over to new places, and the rest does not.
        left = batch - network.background - patch
        loss = (left.square().mean() + (left.detach() - rest).square().mean()) / energy
        optimiser.param_groups[0]["lr"] = 2e-3 * min(1, (step + 1) / 50) * (1 + math.cos(math.pi * step / steps)) / 2
        optimiser.zero_grad()
        (loss + thrift * cost * codes.square().sum(dim=1).mean()).backward()
        optimiser.step()
        yield


def _mlp(inputs: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, outputs)
    return nn.Sequential(*layers)


@cache
def _blur(size: int) -> Tensor:
    return _hats(torch.arange(size) - torch.arange(size)[:, None], size / 16)


def _hats(distance: Tensor, width: float) -> Tensor:
    return (1 - distance.abs() / width).clamp_min(0) / width
