"""Two logs of one system, read apart, get their own codes and ranges. This gives them the same ones."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.spaces import bounds, require_same_spaces

Data = TypeVar("Data")
Labels = Mapping[str, tuple[str, ...]]

_REFIT = "Add the two logs with +, and fit a new model."


def in_terms_of(reference: Any, data: Data) -> Data:
    """`data` in the codes and spaces of a data set or model with the same columns, grown to hold what is new.

    Data that has other columns, or did not come from a table, is returned as it is.
    """
    log: Any = data
    old, wanted = log.description, reference.description
    if not old.obs_names or _columns(old) != _columns(wanted):
        return data
    labels = {name: tuple(dict.fromkeys([*known, *old.labels[name]])) for name, known in wanted.labels.items()}
    obs, next_obs = (_recoded(array, old.obs_names, old.labels, labels) for array in (log.obs, log.next_obs))
    action = _recoded(log.action, old.action_names, old.labels, labels)
    matched: Data = dataclasses.replace(
        log,
        obs=obs,
        next_obs=next_obs,
        action=action,
        observation_space=_holding(reference.observation_space, log.observation_space, obs, next_obs),
        action_space=_holding(reference.action_space, log.action_space, action),
        description=dataclasses.replace(old, labels=labels),
    )
    return matched


def matched_to(model: Any, data: Data, name: str) -> Data:
    """`data` in the model's codes and spaces, which cannot grow."""
    matched: Any = in_terms_of(model, data)
    for column, labels in matched.description.labels.items():
        if unseen := [label for label in labels if label not in model.description.labels.get(column, ())]:
            raise ValueError(f"Column {column!r} of {name} holds {unseen[0]!r}, which is new to the model. {_REFIT}")
    remedy = _REFIT if matched is not data else None
    require_same_spaces(model, matched, "the model", name, remedy)
    return matched  # type: ignore[no-any-return]


def _columns(description: Any) -> tuple[Any, ...]:
    return description.obs_names, description.action_names, set(description.labels)


def _recoded(array: np.ndarray, names: tuple[str, ...], old: Labels, new: Labels) -> np.ndarray:
    table = batches.flat(array).copy()
    for column, name in zip(table.T, names, strict=False):
        if name in old:
            column[:] = np.array([new[name].index(label) for label in old[name]])[column.astype(np.int64)]
    return table.reshape(array.shape)


def _holding(wanted: Any, own: Any, *arrays: np.ndarray) -> gym.Space:
    """`wanted`, grown to hold the arrays. If it is of another kind, `own` is grown, and the two stay unequal."""
    start = wanted if (type(wanted), wanted.shape, wanted.dtype) == (type(own), own.shape, own.dtype) else own
    limits = np.concatenate([bounds(start), *arrays])
    low, high = limits.min(axis=0), limits.max(axis=0)
    if isinstance(own, gym.spaces.Box):
        return gym.spaces.Box(low, high, dtype=own.dtype)
    kind: Any = type(own)
    space: gym.Space = kind(high - low + 1, start=low)
    return space
