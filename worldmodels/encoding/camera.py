"""Camera frames as a few real columns. Of a stack of frames, only the newest is predicted and the rest shift."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch

from worldmodels.data.inference import stack_axis
from worldmodels.data.randomness import seeded_globals
from worldmodels.encoding.autoencoder import CODE_NOISE, MEASURED, Autoencoder, train_autoencoder
from worldmodels.encoding.columns import Domain
from worldmodels.encoding.interruption import Interruption
from worldmodels.encoding.tiles import as_pictures
from worldmodels.storage.container import record

_LEAST_SIDE = 16
_PLACE_NOISE = 0.2  # pixels
_TRAINING_PIXELS, _PIXELS_A_PASS = 50_000_000, 1 << 18


class CameraConfig(NamedTuple):
    latents: int
    steps: int
    seed: int
    progress: bool
    interruption: Interruption


def looks_like_camera(space: Any) -> bool:
    return isinstance(space, gym.spaces.Box) and 2 <= len(space.shape) <= 4 and sorted(space.shape)[-2] >= _LEAST_SIDE


@record
@dataclass(frozen=True, eq=False)
class Camera:
    space: gym.spaces.Box
    axis: int | None  # along which an observation stacks its frames
    low: float
    high: float
    limits: np.ndarray  # (2, latents in use): the decoder has only been trained between these
    weights: dict[str, np.ndarray]
    stopped_at: tuple[int, int] | None = None  # the steps done and planned, if its training was interrupted

    @classmethod
    def fit(
        cls, obs: np.ndarray, next_obs: np.ndarray, space: gym.spaces.Box, config: CameraConfig, old: "Camera | None"
    ) -> Self:
        """`old` is an interrupted camera to go on from."""
        axis, rng = stack_axis(obs, next_obs), np.random.default_rng(config.seed)
        low, high = float(min(obs.min(), next_obs.min())), float(max(obs.max(), next_obs.max()))
        low, high = (old.low, old.high) if old else (low, high)
        shape = _frames(obs[:1], axis).shape[2:]
        rows = np.sort(rng.permutation(len(obs))[: _TRAINING_PIXELS // int(np.prod(shape)) // 2 + 1])
        frames = torch.empty(2, len(rows), *shape, dtype=torch.float16)
        for part in np.array_split(np.arange(len(rows)), len(rows) // 256 + 1):
            frames[0, part] = _scaled(_frames(obs[rows[part]], axis)[:, 0], low, high).half()
            frames[1, part] = _scaled(_frames(next_obs[rows[part]], axis)[:, -1], low, high).half()
        network = old._restored() if old else Autoencoder(shape, max(1, config.latents - MEASURED))
        frames, generator = frames.flatten(0, 1), torch.Generator().manual_seed(config.seed)
        done, steps = old.stopped_at if old and old.stopped_at else (0, config.steps)
        config.interruption.defer()  # from here on there is work to lose, and no model yet to keep it in
        for _ in train_autoencoder(network, frames, start=done, steps=steps, rng=generator, progress=config.progress):
            done += 1
            if config.interruption.requested:
                break
        with torch.no_grad():
            latents = torch.cat([network.encode(part.float()) for part in frames.split(256)]).numpy()
        latents = latents[:, np.r_[[True] * MEASURED, network.used.numpy()]].astype(np.float64)
        weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
        limits = np.stack([latents.min(axis=0), latents.max(axis=0)])
        return cls(space, axis, low, high, limits, weights, (done, steps) if done < steps else None)

    @property
    def domain(self) -> Domain:
        low, high = self.limits
        return Domain(low, high, np.zeros(len(low), bool), np.arange(len(low)) > 0)

    @property
    def used(self) -> np.ndarray:
        used: np.ndarray = np.r_[[True] * MEASURED, self.weights["used"]]
        return used

    def noise(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Errors for `read`'s two results, of about the size that decoding a frame and reading it again leaves."""
        frames = _frames(np.empty((0, *self.space.shape)), self.axis)
        pixel = [2 / side for side in frames.shape[3:]]
        spread = np.r_[0, _PLACE_NOISE * np.array(pixel), np.full(self.used.sum() - MEASURED, CODE_NOISE)]
        return _split(spread * rng.standard_normal((count, frames.shape[1], len(spread))))

    def read(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The newest frame's latents, and how those of the older frames differ from them."""
        frames = _scaled(_frames(obs, self.axis), self.low, self.high)
        latents = self._network.encode(frames.flatten(0, 1)).view(*frames.shape[:2], -1).numpy()[..., self.used]
        return _split(latents)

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
        return self._restored().requires_grad_(False)

    def _restored(self) -> Autoencoder:
        with seeded_globals(0):
            network = Autoencoder(self.weights["background"].shape, len(self.used) - MEASURED)
            network.load_state_dict({name: torch.tensor(array) for name, array in self.weights.items()})
        return network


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
