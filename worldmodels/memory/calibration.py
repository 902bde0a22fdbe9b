"""Setting the network's noise so that forecasts keep the filter's mean, and their bands hold on new data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from worldmodels.data import batches
from worldmodels.memory.filters import Filters
from worldmodels.memory.identify import Identified
from worldmodels.memory.signals import Signals
from worldmodels.model.forecasting import paths
from worldmodels.model.memory import Memory
from worldmodels.model.neural import NeuralDynamics
from worldmodels.model.state import State, given_of
from worldmodels.model.world_model import WorldModel
from worldmodels.nets.config import Calibration

_CLEARLY = 0.7  # the network is trusted with the mean if that cuts the error of forecasts to this share
_ORIGINS, _DRAWS, _HORIZONS, _LEVEL = 200, 40, np.array([1, 2, 5, 10, 20, 50]), 0.9
_GAINS = 0.7, 4.0


def centred(network: NeuralDynamics, predicted: np.ndarray, relative: np.ndarray) -> NeuralDynamics:
    """The filter was fitted to many steps and the network to one, whose small biases would add up over a rollout."""
    codec = network.codec.columns
    if not (columns := codec.real_columns):
        return network
    origins, shares = np.zeros(len(columns)), np.ones(len(columns))
    for index, column in enumerate(columns):
        options = codec.options(column)
        # Where far modes weigh enough to pull the prediction off the main one, only the network knows where each lies.
        is_one_mode = len(options.scale) == 1 or abs(options.centre[0]) < options.scale[0] / 4
        if column in predicted and is_one_mode and (options.carry[0] or column in relative):
            origins[index], shares[index] = -options.centre[0] / options.scale[0], 0
    return _with(network, Calibration(origins.tolist(), shares.tolist(), [1.0] * len(columns)))


def calibrated(
    memory: Memory, model: WorldModel, signals: Signals, filters: Filters, found: Identified, rng: np.random.Generator
) -> Memory:
    """Scale the noise until the bands are as wide as the errors of forecasts from members that had not seen them."""
    generator: Any = memory.network.architecture.generator
    ahead, behind, calibration = signals.record.ahead, signals.record.behind, generator.calibration
    horizons = _HORIZONS[(1 if found.reacts else np.median(ahead)) >= _HORIZONS]
    rows = filters.rows[(ahead[filters.rows] >= horizons[-1]) & (behind[filters.rows] >= min(16, np.median(behind)))]
    if calibration is None or not memory.network.stochastic or len(rows) < _DRAWS:
        return memory
    trial = _Trial(model, signals, rng.permutation(rows)[:_ORIGINS].repeat(_DRAWS), horizons, rng)

    # The network keeps its own mean where the filter is clearly too weak for the plant.
    is_centred = np.equal(calibration.mean_share, 0)
    own = replace(calibration, mean_share=[1.0] * len(calibration.origin))
    judges = (
        replace(memory, filter=filters.judging, network=_with(memory.network, each)) for each in (calibration, own)
    )
    errors, own_errors = (trial.errors(judge, found.fold[trial.rows]) for judge in judges)
    if np.median(own_errors[:, -1].mean(axis=0) / errors[:, -1].mean(axis=0).clip(1e-300)) < _CLEARLY:
        calibration, errors, memory = own, own_errors, replace(memory, network=_with(memory.network, own))
    members, gains = rng.integers(memory.filter.model.members, size=len(trial.rows)), np.ones(len(is_centred))

    def tilt(memory: Memory) -> float:
        """How differently the bands of short and of long forecasts are off, which no one gain could mend."""
        short, long = map(_needed, np.array_split(errors / trial.half_widths(memory, members), 2, axis=1))
        return float(np.abs(np.log(long.clip(1e-3, 1e3) / short.clip(1e-3, 1e3))).mean())

    if len(horizons) > 1 and memory.filter.drift.any():
        weaker = (replace(memory.filter, drift=share * memory.filter.drift) for share in (1, 0.5, 0))
        memory = min((replace(memory, filter=each) for each in weaker), key=tilt)
    for _ in range(2):
        needed = _needed(errors / trial.half_widths(memory, members))
        gains = np.where(is_centred & (needed > 0), gains * needed.clip(0.5, 2), 1).clip(*_GAINS)
        memory = replace(memory, network=_with(memory.network, replace(calibration, spread_gain=gains.tolist())))
    return memory


@dataclass(frozen=True)
class _Trial:
    """Forecasts from logged steps. Results are (origins, horizons, real columns)."""

    model: WorldModel
    signals: Signals
    rows: np.ndarray  # each origin once for each draw
    horizons: np.ndarray
    rng: np.random.Generator

    def errors(self, memory: Memory, member: np.ndarray) -> np.ndarray:
        truth = self.signals.steps.next_obs[self.rows[::_DRAWS, None] + self.horizons - 1]
        return np.abs(truth[..., memory.network.codec.columns.real_columns] - self._draws(memory, member).mean(axis=1))

    def half_widths(self, memory: Memory, member: np.ndarray) -> np.ndarray:
        draws = self._draws(memory, member)
        return np.quantile(np.abs(draws - draws.mean(axis=1, keepdims=True)), _LEVEL, axis=1, method="weibull").clip(
            1e-100
        )

    def _draws(self, memory: Memory, member: np.ndarray) -> np.ndarray:
        data, steps, rows = self.signals.data, self.signals.steps, self.rows
        model = replace(self.model, memory=memory, unknown="flag", termination_fn=lambda *_: np.zeros(len(rows)))
        state = State(
            batches.take(data.obs, rows), memory.filter.recall(steps, rows, member), 0 * rows if model.replay else None
        )
        later = rows[:, None] + np.arange(self.horizons[-1])
        actions, given = batches.take((data.action, given_of(model, steps.next_obs)), later)
        obs = paths(model, state, actions, given, self.rng, self.horizons - 1)[0]
        values = np.concatenate(
            [leaf.reshape(-1, _DRAWS, len(self.horizons), leaf[0, 0].size) for leaf in batches.leaves(obs)], axis=3
        )
        return values[..., memory.network.codec.columns.real_columns]


def _needed(ratios: np.ndarray) -> np.ndarray:
    """For each column, by how much bands must grow to hold their share of the errors."""
    return np.quantile(ratios, _LEVEL, axis=(0, 1))


def _with(network: NeuralDynamics, calibration: Calibration) -> NeuralDynamics:
    architecture: Any = network.architecture
    return replace(
        network, architecture=replace(architecture, generator=replace(architecture.generator, calibration=calibration))
    )
