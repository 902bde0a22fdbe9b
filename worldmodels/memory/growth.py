"""Richer state-space models that begin as the same function, or nearly."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from worldmodels.nets.state_space import FAR, StateSpace

_UNITS = 4
Move = Callable[[StateSpace, np.ndarray, np.random.Generator], StateSpace]  # given the features of a run


def with_state(model: StateSpace, rng: np.random.Generator) -> StateSpace:
    """One more state: a fading sum of the other states and the inputs, which nothing reads yet."""
    states, fade = model.states, 0.9 * 30 ** -rng.random()
    hidden, output = (np.insert(weights, states, 0, axis=1) for weights in (model.hidden, model.output))
    own, driving = np.zeros(output.shape[1]), hidden.shape[1] - 2 * model.outputs - 1
    slopes = rng.normal(size=driving) ** 3
    own[:driving], own[states] = fade * slopes / np.linalg.norm(slopes), -fade
    initial, limits = np.insert(model.initial, states, 0, axis=2), np.insert(model.limits, states, [-FAR, FAR], axis=2)
    return StateSpace(initial, hidden, np.insert(output, states, own, axis=2), limits, model.observed)


def more_states(model: StateSpace, features: np.ndarray, rng: np.random.Generator) -> StateSpace:
    return with_state(model, rng)


def more_units(model: StateSpace, features: np.ndarray, rng: np.random.Generator) -> StateSpace:
    """More hidden units, each of which bends at one of the rows of `features`, along a few of its columns."""
    units, width, one = _UNITS, model.hidden.shape[1], model.hidden.shape[1] - 2 * model.outputs - 1
    points, slopes = features[rng.integers(len(features), size=units), :one], rng.normal(size=(one, units)) ** 3
    slopes /= features[:, :one].std(axis=0).clip(0.1)[:, None]
    slopes /= (features[:, :one] @ slopes).std(axis=0).clip(0.1)
    hidden = np.zeros((1, width, units))
    hidden[0, :one], hidden[0, one] = slopes, -(points.T * slopes).sum(axis=0)
    output = np.pad(model.output, ((0, 0), (0, units), (0, 0)))
    return replace(model, hidden=np.concatenate([model.hidden, hidden], axis=2), output=output)


def saturating(model: StateSpace, features: np.ndarray, rng: np.random.Generator) -> StateSpace:
    """A hidden state that saturates on one side or both, just inside the range that it has in `features`."""
    unread = ~model.output[0, model.outputs : model.states, : model.outputs].any(axis=1)  # as a new state is
    state = model.outputs + int((unread + rng.random(unread.shape)).argmax())
    limits, share = model.limits.copy(), 0.2 * 10 ** -rng.random()
    sides = [[0], [1], [0, 1]][rng.integers(3)]
    limits[0, sides, state] = np.quantile(features[:, state], [share, 1 - share])[sides]
    return replace(model, limits=limits)


MOVES: list[tuple[Move, ...]] = [(saturating,), (more_units,), (more_states, saturating), (more_states,)]


def level_weights(model: StateSpace, outputs: np.ndarray) -> np.ndarray:
    """Which of the weights let the level of the masked `outputs` bear on anything but themselves."""
    marked = model.with_weights(np.zeros(len(model.weights)))
    rows = np.flatnonzero(outputs)
    marked.initial[0, np.r_[rows, model.outputs + 1 + rows]] = marked.hidden[0, rows] = marked.output[0, rows] = 1
    return marked.weights > 0


def padded(model: StateSpace, states: int, units: int) -> StateSpace:
    """The same function, with idle states and units."""
    more, places = states - model.states, [model.states] * (states - model.states)
    hidden, output = (np.insert(weights, places, 0, axis=1) for weights in (model.hidden, model.output))
    idle = (0, units - hidden.shape[2])
    initial, limits = (np.pad(each, ((0, 0), (0, 0), (0, more))) for each in (model.initial, model.limits))
    hidden, output = np.pad(hidden, ((0, 0), (0, 0), idle)), np.pad(output, ((0, 0), idle, (0, more)))
    return StateSpace(initial, hidden, output, limits, model.observed)
