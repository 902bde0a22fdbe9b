"""Drawn futures of one past, and their picture."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from tabulate import tabulate

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.names import value_names
from worldmodels.data.transitions import Description

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN_STEPS, _SHOWN_COLUMNS = 12, 4


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Forecast:
    """`obs`, `reward`, `terminated` and `known` are (draws, steps, ...). A path that has ended stays where it was."""

    obs: Batch
    reward: np.ndarray
    terminated: np.ndarray
    known: np.ndarray  # false for a step that the model has no ground for
    actions: Batch  # (steps, ...)
    past_obs: Batch  # ending with the observation that the forecast starts from
    past_actions: Batch  # one fewer
    observation_space: gym.Space
    action_space: gym.Space
    description: Description

    @property
    def mean(self) -> Batch:
        """(steps, ...), as floats."""
        return batches.map_leaves(lambda leaf: leaf.mean(axis=0, dtype=np.float64), self.obs)

    def quantile(self, q: Any) -> Batch:
        """(steps, ...): what a share `q` of the draws stay below."""
        return batches.map_leaves(lambda leaf: np.quantile(leaf.astype(np.float64), q, axis=0), self.obs)

    @property
    def obs_names(self) -> tuple[str, ...]:
        return self.description.obs_names or value_names(self.observation_space, "obs")

    def plot(self, path: str | Path | None = None, truth: Any = None) -> Figure:
        """Draw the past and each column's bands. `truth` is what really followed, as `Transitions` or observations."""
        from worldmodels.model.forecast_plot import plot_forecast  # matplotlib is slow to import

        return plot_forecast(self, path, truth)

    def __repr__(self) -> str:
        (draws, steps) = self.known.shape
        names = self.obs_names[: len(self.obs_names) - self.description.given][:_SHOWN_COLUMNS]
        mean, low, high = map(batches.as_matrix, (self.mean, self.quantile(0.05), self.quantile(0.95)))
        rows = [
            [
                step + 1,
                *(self._cell(name, i, step, mean, low, high) for i, name in enumerate(names)),
                f"{1 - self.known[:, step].mean():.0%}",
            ]
            for step in np.unique(np.linspace(0, steps - 1, _SHOWN_STEPS).round().astype(int))
        ]
        table = tabulate(rows, ["step", *names, "unknown"], disable_numparse=True)
        return f"Forecast of {steps:,} steps from {draws:,} draws, as the mean and its 90% band\n{table}"

    def column(self, index: int) -> np.ndarray:
        """(draws, steps): one of the observation's numbers."""
        for leaf in batches.leaves(self.obs):
            if index < leaf[0, 0].size:
                return leaf.reshape(*self.known.shape, -1)[..., index]
            index -= leaf[0, 0].size
        raise IndexError("The observation has no such column.")

    def _cell(self, name: str, index: int, step: int, mean: np.ndarray, low: np.ndarray, high: np.ndarray) -> str:
        if labels := self.description.labels.get(name):  # the mean of codes says nothing
            counts = np.bincount(self.column(index)[:, step].astype(np.int64))
            return f"{labels[counts.argmax()]} ({counts.max() / counts.sum():.0%})"
        return f"{mean[step, index]:.5g} ({low[step, index]:.5g} to {high[step, index]:.5g})"
