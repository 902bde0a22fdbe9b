"""The yardstick of forecasts: a linear model with lags (ARX), fitted by least squares."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from worldmodels.memory.subspace import least_squares
from worldmodels.model.memory import Steps

_LAGS, _ROWS, _ROWS_A_WEIGHT, _MOST_WEIGHTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32), 20_000, 5, 400
_JUDGED_STEPS, _ORIGINS = 20, 200


@dataclass(frozen=True, eq=False)
class LaggedLinear:
    lags: int
    own: int  # the columns that are not given
    weights: np.ndarray

    @classmethod
    def fit(cls, log: Any, given: int | None = None) -> Self:
        """The lags are those that forecast the log's last fifth best, from the rest."""
        steps = Steps.of(log)
        count, own = len(steps.chain), steps.obs.shape[1] - (log.description.given if given is None else given)
        cut, width = count * 4 // 5, 2 * steps.obs.shape[1] + steps.action.shape[1]
        ahead = np.searchsorted(steps.chain, steps.chain, "right") - np.arange(count)
        horizon = int(min(_JUDGED_STEPS, np.median(ahead[cut:])))
        origins = cut + np.flatnonzero(ahead[cut:] >= horizon)
        origins, unit = origins[:: len(origins) // _ORIGINS + 1], steps.obs[:, :own].std(axis=0).clip(1e-12)

        def fitted(lags: int, end: int) -> Any:
            rows = np.arange(0, end, end // _ROWS + 1)
            past, drivers = _windows(steps, rows, lags, own)
            return cls(lags, own, least_squares(_design(past, drivers), steps.next_obs[rows, :own], 1e-14))

        def error(lags: int) -> float:
            truth = steps.next_obs[origins[:, None] + np.arange(horizon), :own]
            return float(np.abs((fitted(lags, cut)._forecast(steps, origins, horizon) - truth) / unit).mean())

        affordable = [lags for lags in _LAGS if lags == 1 or lags * width <= min(_MOST_WEIGHTS, cut / _ROWS_A_WEIGHT)]
        return fitted(min(affordable, key=error), count)

    def forecast(self, log: Any, origins: np.ndarray, horizon: int) -> np.ndarray:
        """(origins, horizon, columns), under the logged actions and given columns."""
        return self._forecast(Steps.of(log), origins, horizon)

    def _forecast(self, steps: Steps, origins: np.ndarray, horizon: int) -> np.ndarray:
        past, means = _windows(steps, origins, self.lags, self.own)[0], []
        for step in range(horizon):
            drivers = _windows(steps, np.minimum(origins + step, len(steps.chain) - 1), self.lags, self.own)[1]
            means.append((_design(past, drivers) @ self.weights).clip(-1e100, 1e100))  # it may be unstable
            past = np.concatenate([means[-1][:, None], past[:, :-1]], axis=1)
        return np.stack(means, axis=1)


def _windows(steps: Steps, rows: np.ndarray, lags: int, own: int) -> tuple[np.ndarray, np.ndarray]:
    """The latest observations and the latest drivers, newest first. A chain's first row stands for those before it."""
    earlier = np.maximum(rows[:, None] - np.arange(lags), np.searchsorted(steps.chain, steps.chain[rows])[:, None])
    return steps.obs[earlier, :own], np.concatenate([steps.action[earlier], steps.next_obs[earlier, own:]], axis=2)


def _design(past: np.ndarray, drivers: np.ndarray) -> np.ndarray:
    return np.c_[past.reshape(len(past), -1), drivers.reshape(len(past), -1), np.ones(len(past))]
