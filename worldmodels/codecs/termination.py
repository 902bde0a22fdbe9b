"""Limits beyond which every episode in the data ended, such as a clock's last tick or a pole's greatest angle.

A network learns so sharp an edge slowly, and never exactly.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from worldmodels.storage.manifest import stored

_LEAST_ENDS, _CHANCE = 8, 1e-3


@stored("end limits")
@dataclass(frozen=True, eq=False)
class TerminationBounds:
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def fit(cls, after: np.ndarray, terminated: np.ndarray) -> Self | None:
        """Limits are added greedily, while one explains more ends than chance would. None if they explain few."""
        if terminated.all() or not terminated.any() or not after.shape[1]:
            return None
        live, ended = (np.c_[-rows, rows] for rows in (after[~terminated], after[terminated]))
        edges, limits = live.max(axis=0), np.full(live.shape[1], np.inf)
        beyond, left = ended > edges, np.ones(len(ended), bool)
        while True:
            best = int(beyond[left].sum(axis=0).argmax())
            if terminated.mean() ** beyond[left, best].sum() * len(edges) > _CHANCE:
                break
            limits[best] = (edges[best] + ended[beyond[:, best], best].min()) / 2
            left &= ~beyond[:, best]
        return cls(-limits[: after.shape[1]], limits[after.shape[1] :]) if (~left).sum() >= _LEAST_ENDS else None

    def exceeded(self, after: Tensor) -> Tensor:
        """[N, 1]: 1 where a next observation is beyond a limit, and else 0."""
        beyond = (after < torch.from_numpy(self.low)) | (after > torch.from_numpy(self.high))
        return beyond.any(dim=1, keepdim=True).double()
