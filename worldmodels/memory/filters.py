"""Identified models as filters: with features that their members share, and the drift of their innovations."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from worldmodels.memory.identify import Identified
from worldmodels.memory.signals import Signals
from worldmodels.memory.subspace import least_squares
from worldmodels.model.memory import DRIFT_RATES, Filter, Steps
from worldmodels.nets.state_space import StateSpace

_MOST_ROWS, _SAMPLE, _WARM_UP = 60_000, 4000, 256
_MOST_DRIFT = 0.95  # of a lasting innovation; at 1 it would never fade


class Filters(NamedTuple):
    final: Filter
    judging: Filter  # whose member k is new to fold k
    rows: np.ndarray  # those that it can judge


def make_filters(signals: Signals, found: Identified, predicted: np.ndarray, given: int) -> Filters:
    steps, outputs = signals.steps, found.members.outputs
    rows = np.flatnonzero(found.fold < found.judges.members)[-_MOST_ROWS:]
    sample = rows[:: len(rows) // _SAMPLE + 1]

    def bare(model: StateSpace) -> Filter:
        return Filter(
            outputs=signals.outputs,
            inputs=signals.inputs,
            given=given,
            model=model,
            readout=np.zeros((model.members, model.states + 1, 0)),
            drift=np.zeros((len(DRIFT_RATES) * outputs, outputs)),
            usual_miss=np.full(outputs, np.inf),
            predicted=predicted,
            warm_up=_WARM_UP,
        )

    def states(filter_: Filter) -> list[np.ndarray]:
        count = filter_.model.members
        memory = following(filter_, steps, np.tile(sample, count), np.arange(count).repeat(len(sample)))
        state = filter_.parts(memory)[0]
        state[:, np.flatnonzero(found.integrates)] = 0  # their levels must not reach the network
        return np.split(np.c_[state, np.ones(len(memory))], count)

    def misses(filter_: Filter) -> tuple[np.ndarray, np.ndarray]:
        state, means, age = filter_.parts(following(filter_, steps, rows, found.fold[rows]))
        settled = age >= min(8, np.median(age))
        return (signals.record.next_outputs[rows] - state[:, :outputs])[settled], means[settled]

    final, judging = bare(found.members), bare(found.judges)
    own, judges = states(final), states(judging)
    shared = _shared_features(own, outputs)
    usual_miss = np.quantile(np.abs(misses(judging)[0]), 0.995, axis=0)
    drift = _drift(*misses(replace(judging, usual_miss=usual_miss)), usual_miss)
    final, judging = (
        replace(
            each, readout=np.stack([least_squares(x, shared, 1e-6) for x in xs]), drift=drift, usual_miss=usual_miss
        )
        for each, xs in ((final, own), (judging, judges))
    )
    return Filters(final, judging, rows)


def following(filter_: Filter, steps: Steps, rows: np.ndarray, member: np.ndarray) -> np.ndarray:
    """The filter's state after each of `rows`."""
    memory = filter_.recall(steps, rows, member)
    return filter_.advance(memory, steps.obs[rows], steps.action[rows], filter_.given_of(steps.next_obs[rows]))


def _shared_features(states: list[np.ndarray], outputs: int) -> np.ndarray:
    """The directions of the hidden state that the members agree on, beyond what their predictions say."""
    levels = np.c_[np.mean([each[:, :outputs] for each in states], axis=0), np.ones(len(states[0]))]
    bases = []
    for each in states:
        hidden = each[:, outputs:-1]
        axes, sizes, _ = np.linalg.svd(hidden - levels @ least_squares(levels, hidden), full_matrices=False)
        bases.append(axes[:, sizes > 1e-4 * max(sizes[0], 1e-3)])
    axes, agreement, _ = np.linalg.svd(np.hstack(bases), full_matrices=False)
    return axes[:, agreement**2 > 0.8 * len(states)] * np.sqrt(len(levels))


def _drift(misses: np.ndarray, means: np.ndarray, usual_miss: np.ndarray) -> np.ndarray:
    """A model's errors on new data come in runs. Drawn as if they did not, its long forecasts would be too sure."""
    outputs = misses.shape[1]
    drift = np.zeros((means.shape[1], outputs))
    for output, miss in enumerate(misses.clip(-usual_miss, usual_miss).T):
        slopes = nnls(means[:, output::outputs], miss)[0]
        drift[output::outputs, output] = slopes / max(1, slopes.sum() / _MOST_DRIFT)
    return drift
