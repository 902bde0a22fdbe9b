"""Static-camera video as transitions."""

from collections.abc import Iterable
from pathlib import Path

import gymnasium as gym
import numpy as np

from worldmodels.data.transitions import Description, Transitions
from worldmodels.envs.frames import Framing
from worldmodels.envs.motion import read_footage


def read_video(
    paths: str | Path | Iterable[str | Path],
    *,
    size: int | tuple[int, int] = 64,
    history: int = 2,
    stride: int = 1,
    crop: tuple[int, int, int, int] | None = None,
    mask: np.ndarray | str | Path | None = None,
    threshold: float | None = None,
) -> Transitions:
    """Read videos (MP4, MOV, AVI, GIF) or folders of numbered frames. Each stretch of motion is one episode.

    `obs` is uint8 `(size, size, history)`, grey, oldest frame first. `crop` is (left, top, width, height), and
    `mask` an array or picture over the whole frame whose zero parts are blanked. A frame is idle if no part of it
    changed by more than `threshold` grey levels, which by default is found from each clip.
    Printing the result shows what was kept.
    """
    files = [Path(paths)] if isinstance(paths, str | Path) else list(map(Path, paths))
    footage = read_footage(files, Framing(size=size, stride=stride, crop=crop, mask=mask), history, threshold)
    windows = [episode.windows(history) for episode in footage.episodes]
    lengths = [len(stack) - 1 for stack in windows]
    episode = np.repeat(np.arange(len(lengths)), lengths)
    is_last = np.diff(episode, append=-1) != 0
    terminated = is_last & np.array([e.terminated for e in footage.episodes])[episode]
    obs, next_obs = (np.empty((len(episode), *windows[0].shape[1:]), np.uint8) for _ in range(2))
    return Transitions(
        obs=np.concatenate([stack[:-1] for stack in windows], out=obs),
        next_obs=np.concatenate([stack[1:] for stack in windows], out=next_obs),
        action=np.zeros(len(episode), np.int64),
        reward=np.zeros(len(episode)),
        terminated=terminated,
        truncated=is_last & ~terminated,
        episode=episode,
        is_start=np.diff(episode, prepend=-1) != 0,
        observation_space=gym.spaces.Box(0, 255, obs.shape[1:], np.uint8),
        action_space=gym.spaces.Discrete(1),
        time_limit=max(lengths),
        description=Description(frames=history, source=footage.summary),
    )
