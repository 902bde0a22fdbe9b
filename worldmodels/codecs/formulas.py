"""Finding the columns that are an exact linear function of the inputs and of other next values."""

import numpy as np

from worldmodels.codecs.columns import LinearFormulas
from worldmodels.codecs.domain import spread

_ROWS, _MOST_TERMS = 4000, 400
_EXACT = 1e-3  # the largest error of a formula, over the spread of the column's steps
_ROUNDING = 4 * np.finfo(np.float32).eps


def find_linear_formulas(inputs: np.ndarray, after: np.ndarray, candidates: list[int]) -> LinearFormulas:
    """A column's formula may use those before it in `candidates` that have none themselves."""
    width, found = inputs.shape[1] + after.shape[1] + 1, {}
    for column, source in _copies(inputs, after).items():
        found[column] = np.eye(1, width, source)[0], 0.0
    candidates = [column for column in candidates if column not in found]
    terms = [*np.flatnonzero(np.ptp(inputs, axis=0)), *(inputs.shape[1] + column for column in candidates)]
    rows = np.random.default_rng(0).permutation(len(inputs))[:_ROWS]
    sample = np.unique(np.c_[inputs[rows], after[rows]][:, terms], axis=0) if len(terms) <= _MOST_TERMS else inputs[:0]
    if candidates and len(sample) >= 3 * len(terms) + 20:
        centre, scale = sample.mean(axis=0), spread(sample)
        sample = (sample - centre) / scale
        # The diagonal is what each term has left after a fit on all before it.
        left = np.abs(np.diag(np.linalg.qr(sample, mode="r"))) / np.sqrt(len(sample))
        used = list(range(len(terms) - len(candidates)))
        for place, column in enumerate(candidates, len(used)):
            if left[place] < _EXACT:
                slopes = _sparse_fit(sample[:, used], sample[:, place]) * scale[place] / scale[used]
                weights = np.zeros(width)
                weights[[terms[each] for each in used]], weights[-1] = slopes, centre[place] - slopes @ centre[used]
                if (tolerance := _tolerance(inputs, after, column, weights)) is not None:
                    found[column] = weights, tolerance
                    continue
            used.append(place)
    weights = np.array([each for each, _ in found.values()]).reshape(len(found), width).T.copy()
    return LinearFormulas(np.array(list(found), np.int64), weights, np.array([each for _, each in found.values()]))


def _sparse_fit(terms: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Least squares, and again without the terms that had next to no weight."""
    slopes: np.ndarray = np.linalg.lstsq(terms, target, rcond=1e-5)[0]
    kept = np.abs(slopes) > 1e-5
    slopes[~kept], slopes[kept] = 0, np.linalg.lstsq(terms[:, kept], target, rcond=1e-5)[0]
    return slopes


def _tolerance(inputs: np.ndarray, after: np.ndarray, column: int, weights: np.ndarray) -> float | None:
    """Ten times the formula's largest error, if it holds on every row."""
    values = inputs @ weights[: inputs.shape[1]] + after @ weights[inputs.shape[1] : -1] + weights[-1]
    target = after[:, column]
    allowed = _EXACT * min(target.std(), (target - inputs[:, column]).std()) + _ROUNDING * np.abs(target).max()
    return 10 * float(allowed) if np.abs(values - target).max() <= min(allowed, 10 * _EXACT * target.std()) else None


def _copies(now: np.ndarray, after: np.ndarray) -> dict[int, int]:
    """The columns that always take the present value of another input, and that input."""
    rows = slice(None, None, len(now) // 64 + 1)
    sources: dict[bytes, list[int]] = {}
    for index, column in enumerate(now[rows].T):
        sources.setdefault(column.tobytes(), []).append(index)
    copies: dict[int, int] = {}
    for index, column in enumerate(after.T) if len(now) >= 20 else ():
        candidates = sources.get(column[rows].tobytes(), [])
        if candidates and column.min() < column.max() and not np.array_equal(column, now[:, index]):
            copies.update((index, source) for source in candidates if np.array_equal(column, now[:, source]))
    return copies
