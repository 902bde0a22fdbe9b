"""A state-space model run over windows of a log, and the derivatives of its predictions by its weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from worldmodels.memory.windows import Record, Windows
from worldmodels.nets.state_space import StateSpace

_VALUES_IN_CACHE, _LEAST_LANES = 1 << 17, 8


class Run(NamedTuple):
    """All are [steps, lanes, ...]."""

    next_states: np.ndarray
    features: np.ndarray
    errors: np.ndarray  # the next outputs less their prediction


def simulate(model: StateSpace, record: Record, windows: Windows) -> Run:
    outputs, inputs, begins = record.outputs[windows.row], record.inputs[windows.row], windows.age == 0
    firsts = np.zeros((*begins.shape, model.states))
    firsts[begins] = model.first_state(outputs[begins], record.at_start[windows.row[begins]])
    seen, state, traces = (windows.free == 0)[..., None] * model.observed, firsts[0], []
    for step, any_begins in enumerate(begins.any(axis=1).tolist()):
        if any_begins:
            state = np.where(begins[step, :, None], firsts[step], state)
        innovation = (outputs[step] - state[:, : model.outputs]) * seen[step]
        traces.append(model.step(state, inputs[step], innovation, windows.age[step]))
        state = traces[-1].next_state
    states, features = map(np.stack, zip(*traces, strict=True))
    return Run(states, features, record.next_outputs[windows.row] - states[..., : model.outputs])


def jacobians(model: StateSpace, record: Record, windows: Windows, run: Run) -> Iterator[tuple[Any, np.ndarray]]:
    """Blocks of the windows, each as its index and its predictions' derivatives: [steps, lanes, outputs, weights].

    They are carried forward in time, which gives all rows of the Jacobian for the price of one backward pass a state.
    """
    lanes = max(_LEAST_LANES, _VALUES_IN_CACHE // (len(model.weights) * (model.states + model.hidden.shape[2])))
    for part in np.array_split(np.arange(windows.row.shape[1]), -(-windows.row.shape[1] // lanes)):
        index = np.s_[:, part[0] : part[-1] + 1]
        yield index, _jacobian(model, record, Windows(*(a[index] for a in windows)), Run(*(a[index] for a in run)))


def _jacobian(model: StateSpace, record: Record, windows: Windows, run: Run) -> np.ndarray:
    (hidden,), (output,), states, outputs = model.hidden, model.output, model.states, model.outputs
    (width, units), (steps, lanes), count = hidden.shape, windows.row.shape, len(model.weights)
    first_hidden, first_output, first_limit = np.cumsum([model.initial.size, hidden.size, output.size])
    by_unit = (1 - run.features[..., None, width:] ** 2) * output[width:].T  # [steps, lanes, states, units]
    by_feature = output[:width].T + (by_unit.reshape(steps * lanes * states, units) @ hidden.T).reshape(
        steps, lanes, states, width
    )
    by_innovation = (
        by_feature[..., -2 * outputs : -outputs] + model.early(windows.age)[..., None] * by_feature[..., -outputs:]
    )
    by_state = np.eye(states) + by_feature[..., :states]
    by_state[..., :outputs] -= by_innovation * ((windows.free == 0)[..., None, None] * model.observed)
    slopes, features = np.concatenate([by_state, by_unit], axis=3, dtype=np.float32), run.features.astype(np.float32)
    begins, clipped = windows.age == 0, run.next_states[:, :, None] == model.limits[0]  # [steps, lanes, 2, states]
    learned = np.diag(np.r_[1 - model.observed, np.ones(states - outputs)])
    # Two buffers take turns. Each holds the derivatives of the state, and below them those of the units' sums.
    buffers = np.zeros((2, lanes, states + units, count), np.float32)
    of_hidden = _diagonal(buffers[:, :, states:, first_hidden:first_output], width)
    of_output = _diagonal(buffers[:, :, :states, first_output:first_limit], width + units)
    result = np.empty((steps, lanes, outputs, count))
    for step, (any_begins, any_clipped) in enumerate(zip(begins.any(axis=1), clipped.any(axis=(1, 2, 3)), strict=True)):
        now, following = buffers[step % 2], buffers[1 - step % 2, :, :states]
        if any_begins:
            rows = windows.row[step, begins[step]]
            first = (
                model.first_features(record.outputs[rows], record.at_start[rows])[:, None, :, None] * learned[:, None]
            )
            now[begins[step], :states] = 0
            now[begins[step], :states, :first_hidden] = first.reshape(len(rows), states, first_hidden)
        of_hidden[step % 2] = features[step, :, None, :width]
        np.matmul(slopes[step], now, out=following)
        of_output[1 - step % 2] += features[step, :, None]
        if any_clipped:
            lane, side, state = clipped[step].nonzero()
            following[lane, state] = 0
            following[lane, state, first_limit + side * states + state] = state >= outputs  # an output's are known
        result[step] = following[:, :outputs]
    return result


def _diagonal(derivatives: np.ndarray, rows: int) -> np.ndarray:
    """A view of how each entry of a product changes with its own column of a matrix of `rows` rows."""
    shape = (*derivatives.shape[:3], rows, derivatives.shape[2])
    return np.einsum("abiri->abir", derivatives.reshape(shape, copy=False))
