"""The region in which a network has ground for a prediction."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from worldmodels.encoding.columns import rescaled, spread
from worldmodels.storage.container import record

_LANDMARKS, _SAMPLE = 48, 50_000
_MARGIN = 0.5  # how far past the range seen a column may go, as a share of that range
_SLACK = 4.0  # the radius, over the farthest that any data point is from a landmark; tails can be heavy
_WALL = 1e12
_LEAST_RADIUS = 1.5  # standard deviations


@record
@dataclass(frozen=True)
class Support:
    """A point is inside if each column is near the range seen and the whole point is near a landmark.

    The landmarks are data points spread so that all the data lies well within the radius of one.
    They catch what ranges miss: gaps between clusters, and unseen combinations.
    """

    low: np.ndarray
    high: np.ndarray
    scale: np.ndarray
    landmarks: np.ndarray
    radius: float

    @classmethod
    def fit(cls, points: np.ndarray) -> Self:
        low, high = points.min(axis=0), points.max(axis=0)
        # A column that is nearly always one value has a tiny deviation, and its rare values are not far away.
        scale = np.maximum(spread(points), (high - low) / 10)
        sample = points[:: len(points) // _SAMPLE + 1] / scale
        picked, distance = [], np.full(len(sample), np.inf)
        for _ in range(_LANDMARKS):
            picked.append(distance.argmax())
            distance = np.minimum(distance, np.square(sample - sample[picked[-1]]).sum(axis=1))
        margin = np.maximum(_MARGIN * (high - low), scale)
        radius = max(_SLACK * float(np.sqrt(distance.max())), _LEAST_RADIUS)
        return cls(low - margin, high + margin, scale, sample[np.unique(picked)] * scale, radius)

    def contains(self, points: Tensor) -> Tensor:
        middle, factor, stretch, landmarks, offsets = self._tensors
        scaled = rescaled(points, middle, factor).float()  # from -1 to 1 inside the ranges
        inside = F.leaky_relu(1 - scaled * scaled, _WALL)  # outside a range, this puts every landmark out of reach
        # radius² - |point - landmark|², with the square multiplied out so that two products test every landmark.
        room = torch.addmm(torch.addmm(offsets, landmarks, scaled.T), stretch, inside.T)
        return room.amax(dim=0) >= 0

    @cached_property
    def _tensors(self) -> list[Tensor]:
        middle = (self.low + self.high) / 2
        landmarks, stretch = (self.landmarks - middle) / self.scale, (self.high - middle) / self.scale
        offsets = self.radius**2 - (landmarks**2 + stretch**2).sum(axis=1, keepdims=True)
        single = np.tile(stretch**2, (len(landmarks), 1)), 2 * landmarks * stretch, offsets
        double = middle, 1 / (self.high - middle)
        return [*map(torch.tensor, double), *(torch.tensor(part).float() for part in single)]
