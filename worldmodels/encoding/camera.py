"""Camera frames as a few real columns. Of a stack of frames, only the newest is predicted and the rest shift."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch

from worldmodels.data.container import record
from worldmodels.data.inference import stack_axis
from worldmodels.data.randomness import seeded_globals
from worldmodels.encoding.autoencoder import CODE_NOISE, Autoencoder, train_autoencoder
from worldmodels.encoding.columns import Domain
from worldmodels.encoding.tiles import as_pictures

_LEAST_SIDE = 16
_TRAINING_PIXELS, _PIXELS_A_PASS = 50_000_000, 1 << 19


class CameraConfig(NamedTuple):
    latents: int
    steps: int
    seed: int
    progress: bool


def looks_like_camera(space: Any) -> bool:
    return isinstance(space, gym.spaces.Box) and 2 <= len(space.shape) <= 4 and sorted(space.shape)[-2] >= _LEAST_SIDE


@record
@dataclass(frozen=True, eq=False)
class Camera:
    space: gym.spaces.Box
    axis: int | None  # along which an observation stacks its frames
    low: float
    high: float
    used: np.ndarray  # which latents carry anything; the others stay at their mean
    mean: np.ndarray
    weights: dict[str, np.ndarray]

    @classmethod
    def fit(cls, obs: np.ndarray, next_obs: np.ndarray, space: gym.spaces.Box, config: CameraConfig) -> Self:
        axis, rng = stack_axis(obs, next_obs), np.random.default_rng(config.seed)
        low, high = float(min(obs.min(), next_obs.min())), float(max(obs.max(), next_obs.max()))
        shape = _frames(obs[:1], axis).shape[2:]
        rows = np.sort(rng.permutation(len(obs))[: _TRAINING_PIXELS // int(np.prod(shape)) // 2 + 1])
        frames = torch.empty(2, len(rows), *shape, dtype=torch.float16)
        for part in np.array_split(np.arange(len(rows)), len(rows) // 256 + 1):
            frames[0, part] = _scaled(_frames(obs[rows[part]], axis)[:, 0], low, high).half()
            frames[1, part] = _scaled(_frames(next_obs[rows[part]], axis)[:, -1], low, high).half()
        network, frames = Autoencoder(shape, max(1, config.latents - 2)), frames.flatten(0, 1)
        generator = torch.Generator().manual_seed(config.seed)
        train_autoencoder(network, frames, steps=config.steps, rng=generator, progress=config.progress)
        with torch.no_grad():
            latents = torch.cat([network.encode(part.float()) for part in frames.split(256)]).numpy()
        used = (latents.std(axis=0) > CODE_NOISE / 2) | (np.arange(latents.shape[1]) < 2)
        weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
        return cls(space, axis, low, high, used, latents.mean(axis=0), weights)

    @property
    def domain(self) -> Domain:
        count = int(self.used.sum())
        return Domain(np.full(count, -100.0), np.full(count, 100.0), np.zeros(count, bool), np.ones(count, bool))

    def read(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The newest frame's latents, and how those of the older frames differ from them."""
        frames = _scaled(_frames(obs, self.axis), self.low, self.high)
        latents = self._network.encode(frames.flatten(0, 1)).view(*frames.shape[:2], -1).numpy()[..., self.used]
        return latents[:, -1], (latents[:, :-1] - latents[:, -1:]).reshape(len(obs), -1)

    def write(self, columns: np.ndarray, obs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """`obs[rows]` one step on, with the frames that `columns` stand for."""
        latents = np.tile(self.mean, (len(columns), 1))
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
        with seeded_globals(0), torch.inference_mode(False):
            network = Autoencoder(self.weights["background"].shape, len(self.used) - 2)
            network.load_state_dict({name: torch.tensor(array) for name, array in self.weights.items()})
        return network.requires_grad_(False)


def _frames(obs: np.ndarray, axis: int | None) -> np.ndarray:
    """A view as (n, frames, channels, height, width)."""
    if axis is None:
        return np.moveaxis(as_pictures(obs), 3, 1)[:, None]
    stack = np.moveaxis(obs, axis + 1, 1)
    if stack.ndim == 4:
        return stack[:, :, None]
    return stack if stack.shape[2] < stack.shape[4] else np.moveaxis(stack, 4, 2)


def _scaled(frames: np.ndarray, low: float, high: float) -> torch.Tensor:
    return torch.from_numpy(frames.astype(np.float32, order="C")).sub_(low).div_(high - low or 1.0)
