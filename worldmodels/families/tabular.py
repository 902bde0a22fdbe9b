"""The tabular family: it counts what followed each (obs, action)."""

import numpy as np

from worldmodels.data import batches
from worldmodels.data.transitions import Transitions
from worldmodels.families.base import Family, FitOptions
from worldmodels.model.counts import Counts
from worldmodels.training.job import Job

_FEW_VALUES, _LEAST_REPEATS = 16, 4


class Tabular(Family):
    name = "tabular"
    accumulates = True

    def fit(self, data: Transitions, options: FitOptions, job: Job, previous: Counts | None) -> Counts:
        if not is_countable(data):
            raise ValueError(
                "'tabular' counts repeated states, but these observations or actions are continuous. Fit 'density', "
                "or bin them with gymnasium.wrappers.DiscretizeObservation and DiscretizeAction."
            )
        rows = (data.obs, data.action, data.next_obs, data.reward, data.terminated, np.ones(len(data), np.int64))
        return Counts.of(*(batches.concatenate([previous.rows(), rows]) if previous else rows))


def is_countable(data: Transitions) -> bool:
    """Whether the floats among the observations and actions take few values, or keep coming back to the same ones."""
    for leaf in batches.leaves((data.obs, data.action, data.next_obs)):
        if leaf.dtype.kind == "f":
            sample = batches.flat(leaf[:: len(leaf) // 20_000 + 1])[:, :: leaf[0].size // 64 + 1]
            values = (np.diff(np.sort(sample, axis=0), axis=0) != 0).sum(axis=0) + 1
            fractional = (sample != np.rint(sample)).any(axis=0)
            if (fractional & (values > max(_FEW_VALUES, len(sample) / _LEAST_REPEATS))).any():
                return False
    return True
