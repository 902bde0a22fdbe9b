"""The region in which a network has ground for a prediction."""

from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
import torch
from torch import Tensor

from worldmodels.codecs.domain import spread
from worldmodels.codecs.moves import count_tiles
from worldmodels.codecs.transition import TransitionCodec
from worldmodels.nets.signature import Condition
from worldmodels.storage.manifest import stored

_LANDMARKS, _SAMPLE = 48, 50_000
_MARGIN = 0.5  # how far past the range seen a column may go, as a share of that range
_SLACK = 4.0  # the radius, over the farthest that any data point is from a landmark; tails can be heavy
_LEAST_RADIUS = 1.5  # standard deviations


@stored("support")
@dataclass(frozen=True, eq=False)
class Support:
    """A step is inside if its categories were seen, each number is near the range seen, and all are near a landmark.

    The landmarks are data points spread so that all the data lies well within the radius of one.
    They catch what ranges miss: gaps between clusters, and unseen combinations.
    """

    low: np.ndarray
    high: np.ndarray
    scale: np.ndarray
    landmarks: np.ndarray
    radius: float

    @classmethod
    def fit(cls, codec: TransitionCodec, cells: Tensor, inputs: Tensor) -> Self:
        points = _points(codec, cells, inputs).numpy()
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

    def contains(self, codec: TransitionCodec, condition: Condition, inputs: Tensor) -> Tensor:
        columns = zip(codec.inputs.vocabularies, condition.tokens, strict=True)
        tests = [tokens > 0 for index, tokens in columns if codec.nominal[index]]
        if len(self.low):
            middle, half = (self.high + self.low) / 2, (self.high - self.low) / 2 / self.scale
            points = (_points(codec, condition.cells, inputs) - torch.from_numpy(middle)) / torch.from_numpy(self.scale)
            points, landmarks = points.float(), torch.from_numpy((self.landmarks - middle) / self.scale).float()
            # |point - landmark|², with the square multiplied out so that one product tests every landmark.
            nearest = torch.addmm((landmarks * landmarks).sum(dim=1), points, -2 * landmarks.T).amin(dim=1)
            tests.append(nearest + (points * points).sum(dim=1) <= self.radius**2)
            tests.append((points.abs() - torch.from_numpy(half).float()).amax(dim=1) <= 0)
        return reduce(torch.bitwise_and, tests)

    def most_sites(self, codec: TransitionCodec) -> int | None:
        """How many anchors a grid that is inside can hold."""
        if codec.moves is None:
            return None
        return int(np.clip(self.high[-codec.moves.tiles :][codec.moves.anchors].sum(), 1, codec.signature.cells))


def _points(codec: TransitionCodec, cells: Tensor, inputs: Tensor) -> Tensor:
    """The numbers by which distance from the data is judged. A grid adds how many cells hold each tile."""
    points = inputs[:, torch.from_numpy(np.flatnonzero(~codec.nominal))]
    return torch.cat([points, count_tiles(cells, codec.moves.tiles).double()], dim=1) if codec.moves else points
