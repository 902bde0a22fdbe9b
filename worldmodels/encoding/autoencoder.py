"""A small autoencoder for the frames of a fixed camera."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import tqdm

CODE_NOISE = 0.15
_COARSE, _HIDDEN, _BATCH = 16, 128, 64
_CODE_COST = 0.004  # of a unit of squared code, against an error of 1 for drawing the bare background


class Autoencoder(nn.Module):
    """A frame is the background, plus a patch drawn where the frame differs most from it, plus the rest.

    The first two latents say where that is, and are measured and not learned. So whatever moves stays sharp
    at places between those seen, and its motion is smooth in the latents. Frames are [B, C, H, W], from 0 to 1.
    """

    background: Tensor
    unrest: Tensor

    def __init__(self, shape: tuple[int, ...], codes: int) -> None:
        super().__init__()
        self.channels, self.height, self.width = shape
        self.patch_shape = (max(4, self.height * 5 // 16), max(4, self.width * 5 // 16))
        self.register_buffer("background", torch.zeros(shape))
        self.register_buffer("unrest", torch.zeros(shape))  # how much each pixel differs in an ordinary frame
        patch = self.channels * math.prod(self.patch_shape)
        self.encoder = _mlp(self.channels * _COARSE**2 + patch, codes)
        self.patch, self.rest = _mlp(2 + codes, patch), _mlp(2 + codes, math.prod(shape))
        for decoder in (self.patch, self.rest):
            nn.init.zeros_(decoder[-1].weight)  # type: ignore[arg-type]
            nn.init.zeros_(decoder[-1].bias)  # type: ignore[arg-type]

    def encode(self, frames: Tensor) -> Tensor:
        foreground = frames - self.background
        place = self._locate(foreground)
        down, across = self._placement(place)
        glimpse = down.mT @ foreground @ across
        coarse = F.adaptive_avg_pool2d(foreground, _COARSE)
        return torch.cat([place, self.encoder(torch.cat([coarse.flatten(1), glimpse.flatten(1)], dim=1))], dim=1)

    def decode(self, latents: Tensor) -> Tensor:
        patch, rest = self.layers(latents)
        return self.background + patch + rest

    def layers(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        down, across = self._placement(latents[:, :2])
        patch = self.patch(latents).view(-1, self.channels, *self.patch_shape)
        return down @ patch @ across.mT, self.rest(latents).view(-1, *self.background.shape)

    def _locate(self, foreground: Tensor) -> Tensor:
        """The centre of the strongest difference, from -1 to 1 along each axis; near 0 in a frame with none."""
        unusual = (foreground.abs() - self.unrest).clamp_min(0).amax(dim=1)
        down, across = (_hats(torch.arange(n) - torch.arange(n)[:, None], n / 16) for n in unusual.shape[1:])
        weight = (down @ unusual @ across).square().square()
        total = weight.sum(dim=(1, 2)) + 1e-6
        centres = [weight.sum(dim=2 - axis) @ torch.linspace(-1, 1, n) for axis, n in enumerate(unusual.shape[1:])]
        return torch.stack(centres, dim=1) / total[:, None]

    def _placement(self, place: Tensor) -> list[Tensor]:
        """For each axis, the matrix [B, 1, frame, patch] that puts a patch at `place`, by linear interpolation."""
        matrices = []
        for centre, size, patch in zip(place.T, (self.height, self.width), self.patch_shape, strict=True):
            pixels = (centre[:, None] + 1) * (size - 1) / 2 + torch.arange(patch) - (patch - 1) / 2
            matrices.append(_hats(torch.arange(size)[:, None] - pixels[:, None, None], 1.0))
        return matrices


def train_autoencoder(network: Autoencoder, frames: Tensor, *, steps: int, rng: torch.Generator, progress: bool) -> None:
    """Noise on the codes and a price on their size leave unused codes at 0, and the others smooth."""
    sample = frames[torch.randperm(len(frames), generator=rng)[:512]].float()
    network.background[:] = sample.median(dim=0).values
    network.unrest[:] = 2 * (sample - network.background).abs().kthvalue(math.ceil(0.7 * len(sample)), dim=0).values + 0.02
    energy = (sample - network.background).square().mean().clamp_min(1e-8)
    optimiser = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
    for step in tqdm(range(steps), desc="autoencoder", unit="step", disable=not progress, leave=False):
        batch = frames[torch.randint(len(frames), (_BATCH,), generator=rng)].float()
        place, codes = network.encode(batch).tensor_split([2], dim=1)
        noisy = codes + CODE_NOISE * torch.randn(codes.shape, generator=rng)
        patch, rest = network.layers(torch.cat([place, noisy], dim=1))
        # The patch has first claim on what it can explain: it carries over to new places, and the rest does not.
        left = batch - network.background - patch
        loss = (left.square().mean() + (left.detach() - rest).square().mean()) / energy
        optimiser.param_groups[0]["lr"] = 2e-3 * min(1, (step + 1) / 50) * (1 + math.cos(math.pi * step / steps)) / 2
        optimiser.zero_grad()
        (loss + _CODE_COST * codes.square().sum(dim=1).mean()).backward()
        optimiser.step()


def _mlp(inputs: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, outputs)
    return nn.Sequential(*layers)


def _hats(distance: Tensor, width: float) -> Tensor:
    return (1 - distance.abs() / width).clamp_min(0) / width
