"""Does the past explain what a memoryless model gets wrong? A test that costs a small part of any fit."""

import itertools
from typing import NamedTuple

import numpy as np

from worldmodels.memory.subspace import least_squares
from worldmodels.memory.windows import Record

_LAGS, _CHOSEN, _BLOCKS, _MOST_FEATURES = 32, 16, 16, 128
_FEW_SIGNALS = 16
_SURE = 2.75  # standard errors
# A network's own errors are smooth, and so are foretold a little by the errors before them. A gain counts if it is a
# real share of all that happens in a step, or else most of what the model misses.
_OF_CHANGE, _LEAST_OF_CHANGE, _OF_ERROR = 0.01, 0.001, 0.4
_GLARING_OF_CHANGE, _GLARING_OF_ERROR = 0.2, 0.6


class Evidence(NamedTuple):
    """For each output, what the past saves of the squared error on held-out rows."""

    of_error: np.ndarray
    of_change: np.ndarray
    sigmas: np.ndarray

    @property
    def matters(self) -> np.ndarray:
        large = (self.of_change > _OF_CHANGE) | ((self.of_change > _LEAST_OF_CHANGE) & (self.of_error > _OF_ERROR))
        return large & (self.sigmas > _SURE)

    @property
    def is_glaring(self) -> np.ndarray:
        return self.matters & (self.of_change > _GLARING_OF_CHANGE) & (self.of_error > _GLARING_OF_ERROR)


def probe(
    record: Record, rows: np.ndarray, errors: np.ndarray, is_news: np.ndarray, rng: np.random.Generator
) -> Evidence:
    """`errors` are the model's at `rows`. `is_news` marks the next given values, which it was not shown."""
    # With the model's own prediction among the regressors, the past can take the place of what it merely guessed.
    present = np.c_[
        record.next_outputs[rows] - errors, record.outputs[rows], record.inputs[rows][:, ~is_news], np.ones(len(rows))
    ]
    if not (evidence := _evidence(record, rows, errors, is_news, present)).matters.any():
        return evidence
    # Where the state is shown, the past is a nonlinear function of the present, and helps a model that is too weak.
    values, room = present[:, errors.shape[1] :].clip(-3, 3), min(_MOST_FEATURES, len(rows) // 30)
    terms = np.array(list(itertools.combinations_with_replacement(range(values.shape[1]), 3)))
    terms = rng.permutation(terms)  # a factor may be the column of ones, and terms of low degree go first
    terms = terms[np.argsort((terms < values.shape[1] - 1).sum(axis=1), kind="stable")][values.shape[1] :][:room]
    return _evidence(record, rows, errors, is_news, np.c_[present, values[:, terms].prod(axis=2)])


def _evidence(
    record: Record, rows: np.ndarray, errors: np.ndarray, is_news: np.ndarray, present: np.ndarray
) -> Evidence:
    change = record.next_outputs - record.outputs
    lags = np.arange(1, min(_LAGS, max(2, record.usual_length)) + 1)
    earlier = rows[:, None] - np.minimum(lags, record.behind[rows, None])
    past = np.c_[record.outputs, record.inputs].astype(np.float32)[earlier].reshape(len(rows), -1)
    past = np.concatenate([past, record.inputs[rows][:, is_news]], axis=1, dtype=np.float32)
    if np.count_nonzero(~is_news) > 0 and record.outputs.shape[1] * (1 + len(is_news)) <= _FEW_SIGNALS:
        # What was seen may only decide which action is the right one.
        seen = record.outputs.astype(np.float32)[earlier].reshape(len(rows), -1, 1)
        past = np.c_[past, (seen * record.inputs[rows][:, None, ~is_news].astype(np.float32)).reshape(len(rows), -1)]
    present32, errors = present.astype(np.float32), errors - present @ least_squares(present, errors, 1e-9)
    past -= present32 @ (np.linalg.pinv(present.T @ present, 1e-7, hermitian=True) @ (present32.T @ past)).astype(
        np.float32
    )
    past /= np.sqrt(np.square(past).mean(axis=0)).clip(1e-5)
    half, left = np.arange(len(rows)) * _BLOCKS // len(rows) % 2 == 0, np.empty_like(errors)
    for fitted in (half, ~half):
        design, target = past[fitted], errors[fitted]
        chosen = _most_telling(design, (target / target.std(axis=0).clip(1e-12)).astype(np.float32))
        left[~fitted] = errors[~fitted] - past[~fitted][:, chosen] @ least_squares(
            design[:, chosen].astype(float), target, 1e-6
        )
    saved = np.square(errors) - np.square(left)
    gain, error = saved.mean(axis=0), np.square(errors).mean(axis=0).clip(1e-300)
    usual = np.maximum(np.minimum(change.var(axis=0), record.next_outputs.var(axis=0)), error)
    return Evidence(gain / error, gain / usual, gain / saved.std(axis=0).clip(1e-300) * np.sqrt(len(rows)))


def _most_telling(design: np.ndarray, target: np.ndarray) -> list[int]:
    """Orthogonal matching pursuit, while a column explains more than the best of many would by chance."""
    chosen: list[int] = []
    left, chance = target, np.sqrt(2 * np.log(design.shape[1] * target.shape[1] + 1) * len(design))
    while len(chosen) < _CHOSEN:
        scores = np.abs(design.T @ left / left.std(axis=0).clip(1e-3)).max(axis=1)
        if scores.max() < chance or (best := int(scores.argmax())) in chosen:
            break
        chosen.append(best)
        columns = design[:, chosen].astype(float)
        left = (target - columns @ least_squares(columns, target, 1e-6)).astype(np.float32)
    return chosen
