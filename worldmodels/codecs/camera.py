"""Camera frames as a few real columns. Of a stack of frames, only the newest is predicted and the rest shift."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch

from worldmodels.codecs.domain import ColumnDomain
from worldmodels.codecs.reconstruction import CODE_NOISE, train_autoencoder
from worldmodels.codecs.tiles import as_pictures
from worldmodels.data.inference import stack_axis
from worldmodels.nets.autoencoder import PLACE_LATENTS, Autoencoder, AutoencoderConfig
from worldmodels.nets.weights import load_weights, weights_of
from worldmodels.storage.manifest import stored
from worldmodels.training.job import Job
from worldmodels.training.torch_state import standard_torch

_LEAST_SIDE = 16
_PLACE_NOISE = 0.2  # pixels
_TRAINING_PIXELS, _PIXELS_A_PASS = 50_000_000, 1 << 18


class AutoencoderFitConfig(NamedTuple):
    latents: int
    steps: int
    job: Job


def looks_like_camera(space: Any) -> bool:
    return isinstance(space, gym.spaces.Box) and 2 <= len(space.shape) <= 4 and sorted(space.shape)[-2] >= _LEAST_SIDE


@stored("camera")
@dataclass(frozen=True, eq=False)
class CameraCodec:
    space: gym.spaces.Box
    axis: int | None  # along which an observation stacks its frames
    low: float
    high: float
    limits: np.ndarray  # (2, latents in use): the decoder has only been trained between these
    config: AutoencoderConfig
    weights: dict[str, np.ndarray]

    @classmethod
    def fit(
        cls,
        obs: np.ndarray,
        next_obs: np.ndarray,
        space: gym.spaces.Box,
        training: AutoencoderFitConfig,
        old: CameraCodec | None,
        name: str,
    ) -> Self:
        axis, rng = stack_axis(obs, next_obs), np.random.default_rng(training.job.seed)
        low, high = float(min(obs.min(), next_obs.min())), float(max(obs.max(), next_obs.max()))
        low, high = (old.low, old.high) if old else (low, high)
        shape = _frames(obs[:1], axis).shape[2:]
        rows = np.sort(rng.permutation(len(obs))[: _TRAINING_PIXELS // int(np.prod(shape)) // 2 + 1])
        frames = torch.empty(2, len(rows), *shape, dtype=torch.float16)
        for part in np.array_split(np.arange(len(rows)), len(rows) // 256 + 1):
            frames[0, part.tolist()] = _scaled(_frames(obs[rows[part]], axis)[:, 0], low, high).half()
            frames[1, part.tolist()] = _scaled(_frames(next_obs[rows[part]], axis)[:, -1], low, high).half()
        frames, generator = frames.flatten(0, 1), training.job.rng(name)
        config = old.config if old else AutoencoderConfig(shape=shape, codes=max(1, training.latents - PLACE_LATENTS))
        network = Autoencoder(config, generator)
        if old:
            load_weights(network, old.weights)
        train_autoencoder(name, network, frames, training.steps, generator, training.job)
        with torch.no_grad():
            latents = torch.cat([network.encode(part.float()) for part in frames.split(256)]).numpy()
        latents = latents[:, np.r_[[True] * PLACE_LATENTS, network.used.numpy()]].astype(np.float64)
        limits = np.stack([latents.min(axis=0), latents.max(axis=0)])
        return cls(space, axis, low, high, limits, config, weights_of(network))

    @property
    def domain(self) -> ColumnDomain:
        low, high = self.limits
        return ColumnDomain(low, high, np.zeros(len(low), bool), np.arange(len(low)) > 0)

    @property
    def used(self) -> np.ndarray:
        used: np.ndarray = np.r_[[True] * PLACE_LATENTS, self.weights["used"]]
        return used

    def noise(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Errors for `parse`'s two results, of about the size that decoding a frame and reading it again leaves."""
        frames = _frames(np.empty((0, *self.space.shape)), self.axis)
        pixel = [2 / side for side in frames.shape[3:]]
        spread = np.r_[0, _PLACE_NOISE * np.array(pixel), np.full(self.used.sum() - PLACE_LATENTS, CODE_NOISE)]
        return _split(spread * rng.standard_normal((count, frames.shape[1], len(spread))))

    @standard_torch()
    @torch.no_grad()
    def parse(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The newest frame's latents, and how those of the older frames differ from them."""
        frames = _scaled(_frames(obs, self.axis), self.low, self.high)
        latents = self._network.encode(frames.flatten(0, 1)).view(*frames.shape[:2], -1).numpy()[..., self.used]
        return _split(latents)

    @standard_torch()
    @torch.no_grad()
    def write(self, columns: np.ndarray, obs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """`obs[rows]` one step on, with the frames that `columns` stand for."""
        latents = np.zeros((len(columns), len(self.used)), np.float32)
        latents[:, self.used] = columns
        result = np.empty((len(rows), *self.space.shape), self.space.dtype)
        frames, step = _frames(result, self.axis), _PIXELS_A_PASS // obs[0].size + 1
        for part in (slice(start, start + step) for start in range(0, len(rows), step)):
            decoded = self._network.decode(torch.from_numpy(latents[part])).clamp_(0, 1)
            pixels = decoded.mul_(self.high - self.low).add_(self.low)
            frames[part, -1] = (pixels if result.dtype.kind == "f" else pixels.round_()).numpy()
            frames[part, :-1] = _frames(obs, self.axis)[rows[part], 1:]
        return np.clip(result, self.space.low, self.space.high, out=result)

    @cached_property
    def _network(self) -> Autoencoder:
        return load_weights(Autoencoder(self.config, torch.Generator()), self.weights)


def _frames(obs: np.ndarray, axis: int | None) -> np.ndarray:
    """A view as (n, frames, channels, height, width)."""
    if axis is None:
        return np.moveaxis(as_pictures(obs), 3, 1)[:, None]
    stack = np.moveaxis(obs, axis + 1, 1)
    if stack.ndim == 4:
        return stack[:, :, None]
    return stack if stack.shape[2] < stack.shape[4] else np.moveaxis(stack, 4, 2)


def _split(latents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return latents[:, -1], (latents[:, :-1] - latents[:, -1:]).reshape(len(latents), -1)


def _scaled(frames: np.ndarray, low: float, high: float) -> torch.Tensor:
    return torch.from_numpy(frames.astype(np.float32, order="C")).sub_(low).div_(high - low or 1.0)
