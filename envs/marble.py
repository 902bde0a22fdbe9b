"""The paper's marble domain: passes replayed from footage."""

import hashlib
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import platformdirs

from worldmodels.envs.frames import Framing, opencv
from worldmodels.envs.marble_scene import MarbleScene
from worldmodels.envs.motion import read_footage


def simulated_footage(scene: MarbleScene | None = None) -> Path:
    """The scene's video in the user's cache, filmed on first use."""
    scene = scene or MarbleScene()
    digest = hashlib.sha256(repr(scene).encode() + scene.paths()[0].round(4).tobytes()).hexdigest()[:8]
    path = platformdirs.user_cache_path("worldmodels") / f"simulated-marble-{digest}.mp4"
    if not path.exists():
        print(f"Filming simulated marble footage to {path} (once).", file=sys.stderr)
        scene.film(path)
    return path


class Marble(gym.Env):
    """Replays a random pass of `video`, or of simulated footage if there is none.

    Observation: uint8 `(size, size, history)`, grey, oldest frame first. There is one action and no reward.
    An episode starts on the first frame of a pass and terminates when its motion ends.
    `info["simulated"]` says which kind of footage it is, and rendered frames of the simulated kind are stamped.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(
        self,
        video: str | Path | None = None,
        *,
        history: int = 2,
        threshold: float | None = None,
        render_mode: str | None = None,
        **framing: Any,
    ) -> None:
        self.simulated, self.history, self.render_mode = video is None, history, render_mode
        settings = Framing(**framing)
        self.footage = read_footage(
            [simulated_footage() if video is None else Path(video)], settings, history, threshold
        )
        self.observation_space = gym.spaces.Box(0, 255, (*settings.shape, history), np.uint8)
        self.action_space = gym.spaces.Discrete(1)
        self._episode: int | None = None
        self._step = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._episode, self._step = int(self.np_random.integers(len(self.footage.episodes))), 0
        return self._windows()[0].copy(), {"simulated": self.simulated}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        windows = self._windows()
        if not self.action_space.contains(action):
            raise ValueError(f"Action {action!r} is outside {self.action_space}. The only action is 0.")
        self._step = min(self._step + 1, len(windows) - 1)
        ended = self._step == len(windows) - 1
        terminated = ended and self.footage.episodes[self._episode or 0].terminated
        return windows[self._step].copy(), 0.0, terminated, ended and not terminated, {"simulated": self.simulated}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        picture = self._windows()[self._step][..., -1:].repeat(4, axis=0).repeat(4, axis=1).repeat(3, axis=2)
        if self.simulated:
            opencv().putText(picture, "simulated", (4, 14), opencv().FONT_HERSHEY_SIMPLEX, 0.45, (255, 255, 255))
        return picture

    def _windows(self) -> np.ndarray:
        if self._episode is None:
            raise gym.error.ResetNeeded("The env has no state yet. Call reset() first.")
        return self.footage.episodes[self._episode].windows(self.history)
