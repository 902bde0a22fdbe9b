"""A first, linear state-space model by canonical variate analysis (Larimore 1990), which needs no iteration."""

import numpy as np

from worldmodels.memory.windows import Record
from worldmodels.nets.state_space import FAR, StateSpace

_ROWS, _MOST_REGRESSORS = 20_000, 600
_ROWS_A_REGRESSOR = 10


def least_squares(design: np.ndarray, target: np.ndarray, ridge: float = 1e-12) -> np.ndarray:
    gram = design.T @ design
    return np.linalg.solve(gram + ridge * np.diag(np.diag(gram) + 1e-6 * len(design)), design.T @ target)


def kalman_gain(dynamics: np.ndarray, seen: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """[states, seen], by the Riccati recursion. Unlike a gain that is fitted freely, it makes a stable filter.

    `covariance` is that of the states' noise and the sensors' together.
    """
    states, error = len(dynamics), np.eye(len(dynamics))
    covariance = covariance + np.diag(1e-3 * covariance.diagonal() + 1e-14)
    for _ in range(200):
        cross = dynamics @ error[:, seen] + covariance[:states, states:]
        gain = np.linalg.solve(error[np.ix_(seen, seen)] + covariance[states:, states:], cross.T).T
        error = dynamics @ error @ dynamics.T + covariance[:states, :states] - gain @ cross.T
        error = ((error + error.T) / 2).clip(-1e12, 1e12)
    return gain


class Subspace:
    """The directions of the past that say most about the future, from which a model of any order is read off."""

    def __init__(self, record: Record, observed: np.ndarray, limits: np.ndarray, lags: int) -> None:
        self.record, self.observed, self.limits = record, observed, limits
        outputs, width = len(observed), len(observed) + 2 * record.inputs.shape[1]
        room = min(_MOST_REGRESSORS, len(record) // _ROWS_A_REGRESSOR) // width
        self.lags = max(1, min(lags, room, record.usual_length // 3))
        usable = np.flatnonzero(
            (record.behind >= min(self.lags, record.usual_length // 6)) & (record.ahead >= self.lags)
        )
        self.rows = rows = usable[:: len(usable) // _ROWS + 1]
        past, later = self._past(rows), rows[:, None] + np.arange(self.lags)
        design = np.c_[past, record.inputs[later].reshape(len(rows), -1)]
        future = record.next_outputs[later].reshape(len(rows), -1)
        slopes = least_squares(design, future)
        self._levels = least_squares(past, record.outputs[rows])
        # What the predicted outputs already say is left out, and the rest is weighed against the noise.
        levels = np.c_[self._levels, np.eye(len(self._levels))[:, -1]]
        hidden = slopes[: past.shape[1]] - levels @ least_squares(past @ levels, past @ slopes[: past.shape[1]])
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov((future - design @ slopes).T)))
        hidden = hidden @ (axes / np.sqrt(variances.clip(0) + 1e-6 * variances[-1] + 1e-14))
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov((past @ hidden).T)))
        kept = np.flatnonzero(variances > 1e-12 * max(variances[-1], 1))[::-1]
        self._hidden = hidden @ (axes[:, kept] / np.sqrt(variances[kept]))
        self.most_states = outputs + len(kept)

    def model(self, states: int) -> StateSpace:
        record, rows, outputs = self.record, self.rows, len(self.observed)
        to_state = np.c_[self._levels, self._hidden[:, : states - outputs]]
        state, following = self._past(rows) @ to_state, self._past(rows, 1) @ to_state
        innovation = (record.outputs[rows] - state[:, :outputs]) * self.observed
        output = least_squares(np.c_[state, record.inputs[rows], np.ones(len(rows)), innovation], following - state)
        seen, driven = np.flatnonzero(self.observed), np.c_[state, record.inputs[rows], np.ones(len(rows))]
        noise = np.c_[following - state - driven @ output[:-outputs], innovation[:, seen]]
        output[-outputs + seen] = kalman_gain(np.eye(states) + output[:states].T, seen, noise.T @ noise / len(rows)).T
        output = np.r_[output, np.zeros((outputs, states))]
        initial = least_squares(np.c_[record.outputs[rows] * self.observed, np.ones(len(rows))], state, 1e-6)
        starts = initial * (np.arange(states) < outputs) if record.at_start.sum() > 1 else initial
        limits = np.c_[self.limits, np.full((2, states - outputs), [[-FAR], [FAR]])][None]
        return StateSpace(
            np.r_[initial, starts][None], np.zeros((1, len(output), 0)), output[None], limits, self.observed
        )

    def _past(self, rows: np.ndarray, later: int = 0) -> np.ndarray:
        """All before `rows + later`. Before a chain began, its first output stands in, with ordinary inputs."""
        record, lags = self.record, np.arange(1, self.lags + 1) - later
        earlier = rows[:, None] - np.minimum(lags, record.behind[rows, None])
        inputs = record.inputs[earlier] * (lags <= record.behind[rows, None])[..., None]
        seen = record.outputs[earlier][..., self.observed > 0]
        return np.c_[seen.reshape(len(rows), -1), inputs.reshape(len(rows), -1), np.ones(len(rows))]
