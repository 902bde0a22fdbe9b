"""Simulated footage of a marble that meets a pillar in a bowl. Lengths are in picture widths, times in frames."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import numpy as np

from worldmodels.envs.frames import opencv

PILLAR, PILLAR_RADIUS = np.array([0.48, 0.5]), 0.05
_SUBSTEPS, _LONGEST_PASS = 10, 40
_SLOPE, _DRAG, _BOWL, _BOUNCE, _GRIP = 0.0075, 0.06, 0.012, 0.2, 0.7


@dataclass(frozen=True, kw_only=True)
class MarbleScene:
    """A ball rolls down a channel into a lens-shaped bowl, hits the pillar nearly head on, and leaves on the far side.

    Its spin, which no camera sees, grips the pillar and throws it up or down. The track is tilted, so the
    spin has a mean, which is set so that about `up_share` of passes go up.
    """

    passes: int = 1200
    up_share: float = 0.65
    radius: float = 0.055
    marble_colour: tuple[int, int, int] = (25, 30, 45)
    floor_colour: tuple[int, int, int] = (175, 170, 150)
    size: tuple[int, int] = (96, 96)  # the video's width and height, both even
    noise: float = 3.0  # of the sensor, in grey levels
    seed: int = 0

    def half_width(self, x: np.ndarray) -> np.ndarray:
        """How far from the middle line the marble's centre can be."""
        width: np.ndarray = 0.012 + 0.3 * np.sin(np.pi * np.clip((x - 0.15) / 0.8, 0, 1)) ** 2
        return width

    def paths(self) -> list[np.ndarray]:
        """The marble's (x, y) in each frame of each pass, from before it shows until it has gone."""
        rng, count = np.random.default_rng([self.seed, 0]), self.passes
        position = np.stack([rng.uniform(-0.13, -0.07, count), rng.normal(0.5, 0.001, count)], axis=1)
        velocity = np.stack([rng.uniform(0.05, 0.065, count), np.zeros(count)], axis=1)
        lean = rng.normal(NormalDist().inv_cdf(self.up_share), 1, count)
        spin = 0.025 * (np.sign(lean) + lean)  # never nil, or the marble would balance on the pillar
        track = []
        for substep in range(_LONGEST_PASS * _SUBSTEPS):
            pull = np.stack([np.full(count, _SLOPE), _BOWL * (0.5 - position[:, 1])], axis=1)
            velocity += (pull - _DRAG * velocity) / _SUBSTEPS
            position += velocity / _SUBSTEPS
            self._hit_pillar(position, velocity, spin)
            self._hit_wall(position, velocity)
            if substep % _SUBSTEPS == 0:
                track.append(position.copy())
        return [path[path[:, 0] < 1 + 2 * self.radius] for path in np.stack(track, axis=1)]

    def film(self, path: Path) -> None:
        """Write the footage as an MP4, with an idle stretch before and after each pass."""
        cv2, rng, (width, height) = opencv(), np.random.default_rng([self.seed, 1]), self.size
        x, y = np.meshgrid((np.arange(width, dtype="f") + 0.5) / width, (np.arange(height, dtype="f") + 0.5) / height)
        backdrop = self._backdrop(x, y, rng)
        noise = rng.normal(0, self.noise, (2 * height, 2 * width, 1)).astype(np.float32)
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(f".{uuid.uuid4().hex}.mp4")  # another process may be reading or writing `path`
        writer = cv2.VideoWriter(str(scratch), cv2.VideoWriter_fourcc(*"mp4v"), 30, self.size)
        if not writer.isOpened():
            raise OSError(f"OpenCV cannot write {path}. Check that the folder is writable.")
        try:
            for track in [*self.paths(), np.empty((0, 2))]:
                for centre in [*[None] * rng.integers(5, 12), *track.tolist()]:
                    top, left = rng.integers(height), rng.integers(width)
                    frame = backdrop + noise[top : top + height, left : left + width]
                    if centre is not None:
                        depth = (self.radius - np.hypot(x - centre[0], y - centre[1]))[..., None]
                        frame += (width * depth + 0.5).clip(0, 1) * (np.array(self.marble_colour, "f") - backdrop)
                    writer.write(frame.clip(0, 255).astype(np.uint8)[..., ::-1])
            writer.release()
            scratch.replace(path)
        finally:
            writer.release()
            scratch.unlink(missing_ok=True)

    def _hit_pillar(self, position: np.ndarray, velocity: np.ndarray, spin: np.ndarray) -> None:
        offset = position - PILLAR
        distance = np.linalg.norm(offset, axis=1, keepdims=True)
        hit = distance[:, 0] < PILLAR_RADIUS + self.radius
        normal = (offset / distance)[hit]
        impulse = (1 + _BOUNCE) * np.maximum(0, -(velocity[hit] * normal).sum(axis=1))
        friction = np.clip(spin[hit], -_GRIP * impulse, _GRIP * impulse)  # Coulomb's limit
        velocity[hit] += impulse[:, None] * normal + friction[:, None] * normal[:, ::-1] * [-1, 1]
        position[hit] = PILLAR + normal * (PILLAR_RADIUS + self.radius)
        spin[hit] = 0

    def _hit_wall(self, position: np.ndarray, velocity: np.ndarray) -> None:
        x, side, limit = position[:, 0], np.sign(position[:, 1] - 0.5), self.half_width(position[:, 0])
        hit = np.abs(position[:, 1] - 0.5) > limit
        normal = np.stack([(self.half_width(x + 1e-4) - limit) / 1e-4, -side], axis=1)
        normal /= np.linalg.norm(normal, axis=1, keepdims=True).clip(1e-9)
        impulse = (1 + _BOUNCE) * np.maximum(0, -(velocity * normal).sum(axis=1)) * hit
        velocity += impulse[:, None] * normal
        position[hit, 1] = (0.5 + side * limit)[hit]

    def _backdrop(self, x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        cv2 = opencv()
        grain = sum(cv2.resize(rng.normal(0, 0.04, (n, n)), self.size, interpolation=cv2.INTER_CUBIC) for n in (6, 30))
        beyond = np.abs(y - 0.5) - self.half_width(x) - self.radius
        shade = np.where(beyond > 0, 0.6, 1.0) + 0.3 * np.exp(-np.square(beyond / 0.012))
        pillar = np.hypot(x - PILLAR[0], y - PILLAR[1]) < PILLAR_RADIUS
        picture: np.ndarray = (np.where(pillar, 1.3, shade) + grain)[..., None] * self.floor_colour
        return picture.astype(np.float32)
