"""Cut static-camera footage into its stretches of motion."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from worldmodels.envs.frames import Framing, Stream, opencv

_LONGEST_PAUSE = 2  # still frames inside one motion: a turning point, or a frame shown twice
_LONGEST_HOLD = 10_000  # frames; a broken time stamp must not fill the memory
_LEAST_CHANGE = 8.0  # grey levels; compression alone flickers by less
_NOISE_PEAK = 9.0  # the largest of a frame's noise values, over their median
_FAINTEST_MOTION = 0.12  # as a share of the footage's strong motion


class Episode(NamedTuple):
    frames: np.ndarray  # (n, height, width): `history` frames for the first observation, and one more for each step
    terminated: bool  # the motion ended; otherwise the clip did

    def windows(self, history: int) -> np.ndarray:
        """A view of the observations, (steps + 1, height, width, history), oldest frame first."""
        return np.lib.stride_tricks.sliding_window_view(self.frames, history, axis=0)


@dataclass(frozen=True)
class Footage:
    episodes: list[Episode]
    summary: str


def read_footage(paths: Sequence[Path], framing: Framing, history: int, threshold: float | None = None) -> Footage:
    """Each clip is played twice, first to measure its motion and then to keep it, so idle frames are never held."""
    if history < 1 or not paths:
        raise ValueError(f"Pass at least one video and a history of at least 1, got {len(paths)} and {history}.")
    episodes: list[Episode] = []
    lines = []
    for path in paths:
        streams = framing.streams(path)
        measured, holds = zip(*map(_measure, streams), strict=True)
        total = sum(int(hold.sum()) for hold in holds)
        if max(map(len, measured)) <= history:
            raise ValueError(
                f"{path} is too short: {max(map(len, measured))} frame(s) in a row at stride {framing.stride}, and one "
                f"step takes {history + 1}. Use a longer clip, or a smaller stride or history."
            )
        change, noise = np.concatenate(measured).T
        level = _threshold(change, noise) if threshold is None else threshold
        clips = zip(streams, measured, holds, strict=True)
        found = [e for stream, rows, hold in clips for e in _cut(stream, rows[:, 0] > level, hold, history)]
        if not found:
            raise ValueError(
                f"{path} is static: no two frames running change by over {level:.1f} grey levels (the most is "
                f"{change.max():.1f}). Check the crop and mask, or pass a lower threshold."
            )
        episodes += found
        kept = sum(len(episode.frames) for episode in found)
        name = path.name.encode(errors="replace").decode()
        lines.append(f"{name}: kept {kept:,} of {total:,} frames in {len(found):,} episode(s), threshold {level:.1f}")
    return Footage(episodes, "; ".join(lines))


def _measure(stream: Stream) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's largest and median local change since the one before, and how many usual intervals it is held."""
    cv2, rows, frames = opencv(), [(0.0, 0.0)], stream()
    start, before = next(frames)
    times = [start]
    for time, after in frames:
        times.append(time)
        change, before = cv2.blur(after.astype(np.float32) - before, (3, 3)), after
        sample = change[::3, ::3].ravel()
        shift = np.partition(sample, len(sample) // 2)[len(sample) // 2]  # a change of exposure is not motion
        noise = np.partition(np.abs(sample - shift), len(sample) // 2)[len(sample) // 2]
        rows.append((np.abs(change - shift).max(), noise))
    intervals = np.diff(times, append=times[-1])
    usual = np.percentile(intervals[intervals > 0], 50, method="lower") if (intervals > 0).any() else 1.0
    return np.array(rows), np.rint(intervals / usual).clip(1, _LONGEST_HOLD).astype(np.int64)


def _threshold(change: np.ndarray, noise: np.ndarray) -> float:
    floor = max(_LEAST_CHANGE, _NOISE_PEAK * float(np.percentile(noise[1:], 25)))
    moving = change[change > floor]
    return max(floor, _FAINTEST_MOTION * float(np.percentile(moving, 95))) if len(moving) else floor


def _cut(stream: Stream, moving: np.ndarray, holds: np.ndarray, history: int) -> Iterator[Episode]:
    """An episode's first observation ends on the first frame that moved, and its last on the last."""
    active = (np.cumsum(holds) - holds)[moving]
    # Motions so close that their windows would overlap are one.
    runs = np.split(active, np.flatnonzero(np.diff(active) > max(_LONGEST_PAUSE + 1, history - 1)) + 1)
    frames = chain.from_iterable(repeat(frame, hold) for (_, frame), hold in zip(stream(), holds, strict=True))
    position = 0
    for run in runs if len(active) else ():
        first, last = max(0, run[0] - history + 1) if run[0] > 1 else 0, run[-1]
        if last - first >= history and len(run) > 1:
            kept = np.stack(list(islice(frames, first - position, last + 1 - position)))
            position = last + 1
            yield Episode(kept, terminated=bool(last < holds.sum() - 1))
