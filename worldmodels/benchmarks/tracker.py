"""Judge a pass of the simulated marble from its frames alone."""

from typing import Literal, NamedTuple

import numpy as np
from scipy import ndimage

from worldmodels.envs.marble_scene import PILLAR, PILLAR_RADIUS, MarbleScene

_LONGEST_STEP, _LONGEST_RETREAT = 0.16, 0.04  # picture widths a frame
_SLACK = 0.025  # on the walls and the pillar: a pixel and a half


class Verdict(NamedTuple):
    direction: Literal["up", "down", "invalid"]
    reason: str = ""
    contrast: float = 0.0  # the marble's mean difference from the background, in grey levels


class Tracker:
    def __init__(self, scene: MarbleScene, real_frames: np.ndarray) -> None:
        """`real_frames` (n, height, width) give the background and the strength of a real marble."""
        self.scene, self.background = scene, np.median(real_frames, axis=0)
        self.level = 0.4 * float(np.median(np.abs(real_frames - self.background).max(axis=(1, 2))))
        self.area = np.pi * scene.radius**2 * self.background.size

    def judge(self, frames: np.ndarray, terminated: bool) -> Verdict:
        """`frames` are a pass's newest frames, from its first observation to its last."""
        if not terminated:
            return Verdict("invalid", "the episode did not end")
        sightings = [self._marbles(frame) for frame in frames]
        seen = [index for index, found in enumerate(sightings) if found]
        if any(len(found) > 1 for found in sightings):
            return Verdict("invalid", "more than one marble")
        # A sliver at the edge is motion but not yet a marble, so a pass may begin or end with an empty frame or two.
        if not seen or len(seen) <= seen[-1] - seen[0] or seen[0] > 2 or seen[-1] < len(frames) - 4:
            return Verdict("invalid", "the marble vanished")
        x, y, area, contrast = np.array([sightings[index][0] for index in seen]).T
        whole = np.abs(x - 0.5) < 0.5 - 1.5 * self.scene.radius
        faults = {
            "it did not cross the picture": x[0] > _LONGEST_STEP or x[-1] < 1 - _LONGEST_STEP or not whole.any(),
            "it jumped": (np.hypot(np.diff(x), np.diff(y)) > _LONGEST_STEP).any()
            or (np.diff(x) < -_LONGEST_RETREAT).any(),
            "it left the bowl": (np.abs(y - 0.5) > self.scene.half_width(x) + 2 * _SLACK).any(),
            "it went through the pillar": np.hypot(x - PILLAR[0], y - PILLAR[1]).min()
            < PILLAR_RADIUS + self.scene.radius - _SLACK,
            "it changed size": (np.abs(np.log(area[whole] / self.area)) > np.log(1.7)).any(),
            "it changed sides": len({*np.sign(y - 0.5)[np.abs(x - PILLAR[0]) < _LONGEST_STEP / 2]}) != 1,
        }
        if reason := next((text for text, found in faults.items() if found), ""):
            return Verdict("invalid", reason)
        return Verdict(
            "up" if y[np.abs(x - PILLAR[0]).argmin()] < 0.5 else "down", contrast=float(contrast[whole].mean())
        )

    def _marbles(self, frame: np.ndarray) -> list[tuple[float, float, float, float]]:
        """The x, y, area and contrast of each patch that stands out."""
        difference = np.abs(frame - self.background)
        labels, count = ndimage.label(difference > self.level)
        found: list[tuple[float, float, float, float]] = []
        for label in range(1, count + 1):
            rows, columns = np.nonzero(labels == label)
            if len(rows) >= 0.15 * self.area:
                x, y = (columns.mean() + 0.5) / frame.shape[1], (rows.mean() + 0.5) / frame.shape[0]
                # Measured over a fixed disc, so that a blurred or shrunken marble scores lower.
                down, across = np.indices(frame.shape) + 0.5
                disc = np.hypot(across / frame.shape[1] - x, down / frame.shape[0] - y) < self.scene.radius
                found.append((x, y, len(rows), difference[disc].mean()))
        return found
