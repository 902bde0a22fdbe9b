"""A quick linear fit, by which ways of describing a column are compared before any network is trained."""

from functools import cached_property

import numpy as np

from worldmodels.codecs.domain import spread

_ROWS, _MOST_INPUTS, _LIMIT = 20_000, 128, 6.0


class LinearBaseline:
    def __init__(self, inputs: np.ndarray) -> None:
        self._inputs = inputs

    def residuals(self, target: np.ndarray, rows: np.ndarray, own: np.ndarray | None = None) -> np.ndarray:
        """What is left of `target` in every row, after a fit on the masked `rows`. `own` is one more input."""
        design = self._design if own is None else np.c_[self._design, _standardised(own[:, None])]
        chosen = np.flatnonzero(rows)[:: np.count_nonzero(rows) // _ROWS + 1]
        sample = design[chosen].astype(np.float64)
        gram = sample.T @ sample + 1e-6 * len(sample) * np.eye(design.shape[1])
        centred = target - target[chosen].mean()
        residuals: np.ndarray = centred - design @ np.linalg.solve(gram, sample.T @ centred[chosen]).astype(np.float32)
        return residuals

    def explained(self, target: np.ndarray, rows: np.ndarray) -> float:
        """The share of the variance that the fit accounts for, less what chance would."""
        count, left = np.count_nonzero(rows), self.residuals(target, rows)[rows].var()
        return float(1 - left * count / max(1, count - self._design.shape[1]) / (target[rows].var() or np.inf))

    @cached_property
    def _design(self) -> np.ndarray:
        inputs = self._inputs[:, :: self._inputs.shape[1] // _MOST_INPUTS + 1]
        return np.hstack([np.ones((len(inputs), 1), np.float32), _standardised(inputs)])


def _standardised(columns: np.ndarray) -> np.ndarray:
    result: np.ndarray = ((columns - columns.mean(axis=0)) / spread(columns)).clip(-_LIMIT, _LIMIT).astype(np.float32)
    return result
