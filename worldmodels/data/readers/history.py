"""Put the recent past into each observation of a table."""

import dataclasses

import numpy as np

from worldmodels.data.inference import typed_columns
from worldmodels.data.transitions import Transitions


def with_history(data: Transitions, history: int) -> Transitions:
    """Append each past step's state and action, newest first. Given columns stay last.

    Before an episode's start, its first state and the least action stand in. After a gap nothing can, so the
    rows whose past lies in the gap are left out.
    """
    index, old = np.arange(len(data)), data.description
    first = np.searchsorted(data.episode, data.episode)
    obs, next_obs = (array.reshape(len(data), -1) for array in (data.obs, data.next_obs))
    action = data.action.reshape(len(data), -1)[:, : len(old.action_names)]

    def past(lag: int) -> list[np.ndarray]:
        rows = np.maximum(index - lag, first)
        return [obs[rows], np.where((index - lag >= first)[:, None], action[rows], action.min(axis=0))]

    lags, own = range(1, history), len(old.obs_names) - old.given
    space, (obs, next_obs) = typed_columns(
        np.hstack([obs[:, :own], *(part for lag in lags for part in past(lag)), obs[:, own:]]),
        np.hstack([next_obs[:, :own], *(part for lag in lags for part in past(lag - 1)), next_obs[:, own:]]),
    )
    added = {f"{name}[t-{lag}]": name for lag in lags for name in (*old.obs_names, *old.action_names)}
    labels = {**old.labels, **{new: old.labels[name] for new, name in added.items() if name in old.labels}}
    description = dataclasses.replace(
        old, obs_names=(*old.obs_names[:own], *added, *old.obs_names[own:]), labels=labels
    )
    stacked = dataclasses.replace(data, obs=obs, next_obs=next_obs, observation_space=space, description=description)
    return stacked[data.is_start[first] | (index - first >= history - 1)]
