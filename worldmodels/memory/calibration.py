"""Setting the network's noise so that forecasts keep the filter's mean, and their bands hold on new data."""

from dataclasses import replace
from typing import Any

import numpy as np

from worldmodels.data import batches
from worldmodels.data.transitions import Transitions
from worldmodels.memory.filters import Filters
from worldmodels.model.forecasting import paths
from worldmodels.model.memory import Memory, Steps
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
        if column in predicted and len(options.scale) == 1 and (options.carry[0] or column in relative):
            origins[index], shares[index] = -options.centre[0] / options.scale[0], 0
    return _with(network, Calibration(origins.tolist(), shares.tolist(), [1.0] * len(columns)))


def calibrated(
    model: WorldModel, data: Transitions, filters: Filters, fold: np.ndarray, reacts: bool, rng: np.random.Generator
) -> Memory:
    """Scale the noise until the bands are as wide as the errors of forecasts from members that had not seen them.

    The network keeps its own mean where the filter is clearly too weak for the plant.
    """
    memory: Any = model.memory
    calibration, steps = memory.network.architecture.generator.calibration, Steps.of(data)
    ahead, behind = (
        np.searchsorted(steps.chain, steps.chain, "right") - np.arange(len(data)),
        np.arange(len(data)) - np.searchsorted(steps.chain, steps.chain),
    )
    horizons = _HORIZONS[: max(1, np.searchsorted(_HORIZONS, 1 if reacts else np.median(ahead), "right"))]
    rows = filters.rows[(ahead[filters.rows] >= horizons[-1]) & (behind[filters.rows] >= min(16, np.median(behind)))]
    if calibration is None or not memory.network.stochastic or len(rows) < _DRAWS:
        return memory
    rows, columns = rng.permutation(rows)[:_ORIGINS].repeat(_DRAWS), memory.network.codec.columns.real_columns
    later = rows[:, None] + np.arange(horizons[-1])
    truth, supplied = steps.next_obs[later[::_DRAWS]][:, horizons - 1][..., columns], given_of(model, steps.next_obs)

    def drawn(memory: Memory, member: np.ndarray) -> np.ndarray:
        """(origins, draws, horizons, columns)."""
        world = replace(
            model,
            memory=memory,
            unknown="flag",
            termination_fn=lambda obs, action, next_obs: np.zeros(batches.size(obs)),
        )
        state = State(
            batches.take(data.obs, rows), memory.filter.recall(steps, rows, member), 0 * rows if model.replay else None
        )
        obs = paths(world, state, batches.take(data.action, later), None if supplied is None else supplied[later], rng)[
            0
        ]
        values = np.concatenate(
            [leaf[:, horizons - 1].reshape(len(rows), len(horizons), -1) for leaf in batches.leaves(obs)], axis=2
        )
        return values[..., columns].reshape(-1, _DRAWS, len(horizons), len(columns))

    own = replace(calibration, mean_share=[1.0] * len(columns))
    errors, own_errors = (
        np.abs(
            truth
            - drawn(replace(memory, filter=filters.judging, network=_with(memory.network, each)), fold[rows]).mean(
                axis=1
            )
        )
        for each in (calibration, own)
    )
    is_free = np.equal(calibration.mean_share, 0)
    if np.median(own_errors[:, -1].mean(axis=0) / errors[:, -1].mean(axis=0).clip(1e-300)) < _CLEARLY:
        calibration, errors, memory = own, own_errors, replace(memory, network=_with(memory.network, own))
    members, gains = rng.integers(memory.filter.model.members, size=len(rows)), np.ones(len(columns))

    def shortfall(memory: Memory) -> np.ndarray:
        """(origins, horizons, columns): each error over half the width of its band."""
        draws = drawn(memory, members)
        reach = np.quantile(np.abs(draws - draws.mean(axis=1, keepdims=True)), _LEVEL, axis=1, method="weibull")
        return errors / reach.clip(1e-300)

    def tilt(memory: Memory) -> float:
        """How differently the bands of short and of long forecasts are off, which no one gain could mend."""
        short, long = (
            np.quantile(part, _LEVEL, axis=(0, 1)).clip(1e-3, 1e3)
            for part in np.array_split(shortfall(memory), 2, axis=1)
        )
        return float(np.abs(np.log(long / short)).mean())

    if len(horizons) > 1 and memory.filter.drift.any():
        memory = min(
            (
                replace(memory, filter=replace(memory.filter, drift=share * memory.filter.drift))
                for share in (1, 0.5, 0)
            ),
            key=tilt,
        )
    for _ in range(2):
        needed = np.quantile(shortfall(memory), _LEVEL, axis=(0, 1))
        gains = np.where(is_free & (needed > 0), gains * needed.clip(0.5, 2), 1).clip(*_GAINS)
        memory = replace(memory, network=_with(memory.network, replace(calibration, spread_gain=gains.tolist())))
    return memory


def _with(network: NeuralDynamics, calibration: Calibration) -> NeuralDynamics:
    architecture: Any = network.architecture
    return replace(
        network, architecture=replace(architecture, generator=replace(architecture.generator, calibration=calibration))
    )
