"""A reward that is exactly a price of the action in its state, plus a value of the state reached.

Most worlds of counts pay like that, whatever their capacities and fixed costs. A network would only come close, and
a reward that is close does not agree with the state that was drawn.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import lsqr
from torch import Tensor

from worldmodels.codecs.inputs import InputCodec
from worldmodels.storage.manifest import stored

_MOST_ENTRIES = 200_000
_REDUNDANCY = 1.5  # distinct steps for each unknown; with fewer, an exact fit would prove nothing


@stored("additive reward")
@dataclass(frozen=True, eq=False)
class AdditiveReward:
    before: np.ndarray  # by the tokens of the observation and the action; NaN for a pair never seen
    after: np.ndarray  # by the tokens of the next observation

    @classmethod
    def fit(cls, codec: InputCodec, inputs: Tensor, columns: Tensor, reward: np.ndarray) -> Self | None:
        varying = np.flatnonzero(np.ptp(inputs.numpy(), axis=0))
        if not columns.shape[1] or not set(varying) <= set(codec.vocabularies) or _size(codec, inputs) > _MOST_ENTRIES:
            return None
        keys = [_keys(codec, values).numpy() for values in (inputs, columns)]
        steps = np.unique(np.c_[keys[0], keys[1] + _size(codec, inputs), reward], axis=0)
        seen, places = np.unique(steps[:, :2].astype(np.int64), return_inverse=True)
        if len(steps) < _REDUNDANCY * len(seen) or not np.ptp(reward):
            return None
        design = sparse.csr_array((np.ones(places.size), (np.arange(places.size) // 2, places.ravel())))
        values = lsqr(design, steps[:, 2], atol=1e-14, btol=1e-14, iter_lim=5000)[0]
        if np.abs(design @ values - steps[:, 2]).max() > 1e-6 * np.abs(reward).max():
            return None
        table = np.full(_size(codec, inputs) + _size(codec, columns), np.nan)
        table[seen] = values
        return cls(*np.split(table, [_size(codec, inputs)]))

    def __call__(self, codec: InputCodec, inputs: Tensor, columns: Tensor) -> Tensor:
        """[N]: the reward, or NaN where the data does not give it."""
        return torch.from_numpy(self.before)[_keys(codec, inputs)] + torch.from_numpy(self.after)[_keys(codec, columns)]


def _size(codec: InputCodec, columns: Tensor) -> int:
    return math.prod(len(values) + 1 for index, values in codec.vocabularies.items() if index < columns.shape[1])


def _keys(codec: InputCodec, columns: Tensor) -> Tensor:
    keys = torch.zeros(len(columns), dtype=torch.long)
    for index, tokens in codec.tokens(columns).items():
        keys = keys * (len(codec.vocabularies[index]) + 1) + tokens
    return keys
