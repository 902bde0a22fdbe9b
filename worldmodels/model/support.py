"""The region in which a network has ground for a prediction."""

from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
import torch
from torch import Tensor

from worldmodels.codecs.domain import FEW_VALUES, spread
from worldmodels.codecs.moves import count_tiles
from worldmodels.codecs.transition import TransitionCodec
from worldmodels.nets.signature import Condition
from worldmodels.storage.manifest import stored

_LANDMARKS, _SAMPLE = 48, 50_000
_MARGIN = 0.5  # how far past the range seen a column may go, as a share of that range
_TAIL = 5.0  # or this many times the length of its tail, from 1,000 steps; more data has shown more of the tail
_SLACK = 4.0  # the radius, over the farthest that any data point is from a landmark; tails can be heavy
_LEAST_RADIUS = 1.5  # standard deviations
_STRICT, _LEAST_TOLERANCE, _MOST_TERMS = 0.01, 0.5, 200  # in standard deviations of an invariant's terms


@stored("support")
@dataclass(frozen=True, eq=False)
class Support:
    """A step is inside if its categories were seen, each number is near the range seen, and all are near a landmark.

    The landmarks are data points spread so that all the data lies well within the radius of one.
    They catch what ranges miss: gaps between clusters, and unseen combinations. Invariants catch a
    point off the surface on which all the data lies, such as cos² + sin² = 1.
    """

    low: np.ndarray
    high: np.ndarray
    scale: np.ndarray
    landmarks: np.ndarray
    radius: float
    invariants: np.ndarray  # (2 * numbers + 1, invariants): weights of x, x² and 1, whose sum is within 1 of 0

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
        inner_low, inner_high = np.quantile(sample, [0.1, 0.9], axis=0) * scale
        margin, reach = np.maximum(_MARGIN * (high - low), scale), _TAIL * min(1, 1000 / len(points)) ** 0.5
        low, high = (
            low - np.maximum(margin, reach * (inner_low - low)),
            high + np.maximum(margin, reach * (high - inner_high)),
        )
        radius = max(_SLACK * max(1, reach / 2) * float(np.sqrt(distance.max())), _LEAST_RADIUS)
        invariants = _find_invariants((points - (high + low) / 2) / scale)
        return cls(low, high, scale, sample[np.unique(picked)] * scale, radius, invariants)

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
            tests.append((points * points - torch.from_numpy(half * half).float()).amax(dim=1) <= 0)
            if self.invariants.size:
                weights = torch.from_numpy(self.invariants).float()
                sums = torch.addmm(weights[-1], torch.cat([points, points * points], dim=1), weights[:-1])
                tests.append(sums.abs().amax(dim=1) <= 1)
        return reduce(torch.bitwise_and, tests)

    def most_sites(self, codec: TransitionCodec) -> int | None:
        """How many anchors a grid that is inside can hold."""
        if codec.moves is None:
            return None
        return int(np.clip(self.high[-codec.moves.tiles :][codec.moves.anchors].sum(), 1, codec.signature.cells))


def _find_invariants(points: np.ndarray) -> np.ndarray:
    """The sums of the numbers and their squares that hardly vary. Few-valued numbers obey many, by chance."""
    count, width = points.shape
    sample = points[:: count // _SAMPLE + 1]
    varied = np.tile([len(np.unique(column[:2000])) > FEW_VALUES for column in sample.T], 2).astype(bool)
    if not 0 < varied.sum() <= min(_MOST_TERMS, (count - 200) / 20):
        return np.empty((2 * width + 1, 0))
    middle = np.median(sample, axis=0)
    terms = np.c_[sample, np.square(sample - middle)][:, varied]
    variances, directions = np.linalg.eigh(np.corrcoef(terms.T))
    weights = np.zeros((2 * width, np.count_nonzero(variances < _STRICT**2)))
    weights[varied] = directions[:, variances < _STRICT**2] / terms.std(axis=0)[:, None]
    weights[:width] -= 2 * middle[:, None] * weights[width:]
    sums = points @ weights[:width] + np.square(points) @ weights[width:]
    # The floor leaves room for the slow drift of a long rollout.
    tolerance = np.maximum(10 * np.abs(sums - sums.mean(axis=0)).max(axis=0), _LEAST_TOLERANCE)
    invariants: np.ndarray = np.r_[weights, -sums.mean(axis=0, keepdims=True)] / tolerance
    return invariants


def _points(codec: TransitionCodec, cells: Tensor, inputs: Tensor) -> Tensor:
    """The numbers by which distance from the data is judged. A grid adds how many cells hold each tile."""
    points = inputs[:, torch.from_numpy(np.flatnonzero(~codec.nominal))]
    return torch.cat([points, count_tiles(cells, codec.moves.tiles).double()], dim=1) if codec.moves else points
