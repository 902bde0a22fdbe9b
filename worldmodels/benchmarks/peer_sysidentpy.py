"""SysIdentPy's polynomial NARX on one plant, run by the Python of its own environment.

Its degree, lags and number of terms are searched for, by the free-run error on the last fifth of the training record.
"""

import itertools
import json
import sys
import time
import warnings
from math import comb
from typing import Any

import numpy as np

_ROWS, _MOST_CANDIDATES, _JUDGED_STEPS = 20_000, 2000, 3000


def fitted(u: np.ndarray, y: np.ndarray, degree: int, lags: int, terms: int) -> Any:
    """Its inputs must lag by a step or more, so they are passed one row early."""
    from sysidentpy.basis_function import Polynomial
    from sysidentpy.model_structure_selection import FROLS
    from sysidentpy.parameter_estimation import LeastSquares

    input_lags = [list(range(1, lags + 1))] * u.shape[1] if u.shape[1] > 1 else lags
    model = FROLS(
        ylag=lags,
        xlag=input_lags,
        order_selection=False,
        n_terms=terms,
        estimator=LeastSquares(),
        basis_function=Polynomial(degree=degree),
    )
    model.fit(X=u[-_ROWS:], y=y[-_ROWS:])
    return model


def free_run(model: Any, u: np.ndarray, y: np.ndarray, first: int, steps: int) -> np.ndarray:
    lag = model.max_lag
    return np.asarray(model.predict(X=u[first - lag : first + steps], y=y[first - lag : first]))[lag:, 0]


def main(path: str) -> None:
    file, start = np.load(path), time.perf_counter()
    (u, test_u), (y, test_y) = _standardised(file)
    cut, errors = len(y) * 4 // 5, {}
    span = int(min(file["spans"][0, 1], len(y) - cut, _JUDGED_STEPS))
    for degree, lags, terms in itertools.product((1, 2, 3), (2, 4, 8), (8, 16, 32)):
        if terms <= comb(lags * (1 + u.shape[1]) + degree, degree) <= _MOST_CANDIDATES:
            model = fitted(u[:cut], y[:cut], degree, lags, terms)
            firsts = range(cut, min(len(y), cut + _JUDGED_STEPS) - span + 1, span)
            misses = [free_run(model, u, y, first, span) - y[first : first + span, 0] for first in firsts]
            errors[degree, lags, terms] = np.nan_to_num(np.square(misses).mean(), nan=np.inf)
    best = min(errors, key=errors.__getitem__)
    model, seconds = fitted(u, y, *best), time.perf_counter() - start
    means = [
        free_run(model, test_u, test_y, *each) * file["train_y"].std() + file["train_y"].mean()
        for each in file["spans"]
    ]
    json.dump(
        {
            "means": [mean.tolist() for mean in means],
            "seconds": seconds,
            "model": "degree {}, {} lags, {} terms".format(*best),
        },
        sys.stdout,
    )


def _standardised(file: Any) -> Any:
    for kind, shift in (("u", -1), ("y", 0)):
        train = file[f"train_{kind}"]
        yield [
            np.roll((file[f"{part}_{kind}"] - train.mean(axis=0)) / train.std(axis=0), shift, axis=0)
            for part in ("train", "test")
        ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # some candidates overflow, and are simply not chosen
    main(sys.argv[1])
