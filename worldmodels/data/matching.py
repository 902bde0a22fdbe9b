"""Two logs of one system, read apart, get their own codes and ranges. This gives them the same ones."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.inference import MAX_DISCRETE_SPAN
from worldmodels.data.spaces import ARRAY_SPACES, bounds, require_same_spaces

Names = tuple[str, ...]
Labels = Mapping[str, Names]

_REFIT = "Add the two logs with +, and fit a new model."


def in_terms_of[Data](reference: Any, data: Data) -> Data:
    """`data` in the column order, codes and spaces of a data set or model, grown to hold what is new.

    Data that has other columns, or did not come from a table, keeps its observations as they are.
    """
    log: Any = data
    old, wanted = log.description, reference.description
    _require_same_given(old, wanted)
    if not old.obs_names or _columns(old) != _columns(wanted):
        _require_same_places(old, wanted)
        return data if old.obs_names and wanted.obs_names else _with_actions_of(reference, data)
    labels = {name: tuple(dict.fromkeys([*known, *old.labels[name]])) for name, known in wanted.labels.items()}
    states = [_recoded(array, old.obs_names, wanted.obs_names, old.labels, labels) for array in (log.obs, log.next_obs)]
    action = _recoded(log.action, old.action_names, wanted.action_names, old.labels, labels)
    own = _reordered(log.observation_space, old.obs_names, wanted.obs_names)
    observation_space, (obs, next_obs) = _holding(reference.observation_space, own, *states)
    own = _reordered(log.action_space, old.action_names, wanted.action_names)
    action_space, (action,) = _holding(reference.action_space, own, action)
    matched: Data = dataclasses.replace(
        log,
        obs=obs,
        next_obs=next_obs,
        action=action,
        observation_space=observation_space,
        action_space=action_space,
        description=dataclasses.replace(
            old,
            obs_names=wanted.obs_names,
            action_names=wanted.action_names,
            labels=labels,
            given=wanted.given or old.given * (old.obs_names == wanted.obs_names),
        ),
    )
    return matched


def matched_to[Data](model: Any, data: Data, name: str) -> Data:
    """`data` in the model's codes and spaces, which cannot grow."""
    matched: Any = in_terms_of(model, data)
    for column, labels in matched.description.labels.items():
        if unseen := sorted(set(labels).difference(model.description.labels.get(column, ()))):
            raise ValueError(f"Column {column!r} of {name} holds {unseen[0]!r}, which is new to the model. {_REFIT}")
    remedy = _REFIT if matched is not data else None
    require_same_spaces(model, matched, "the model", name, remedy)
    return matched


def _columns(description: Any) -> tuple[Any, ...]:
    return sorted(description.obs_names), sorted(description.action_names), set(description.labels)


def _require_same_given(first: Any, second: Any) -> None:
    """Data with none may go with any: an env does not say which of its columns are given."""
    ours, theirs = (sorted(about.obs_names[-about.given :]) for about in (first, second))
    if first.given and second.given and (first.given != second.given or (ours and theirs and ours != theirs)):
        raise ValueError(
            f"The given columns differ: {ours or first.given} and {theirs or second.given}. Name the same for both."
        )


def _require_same_places(first: Any, second: Any) -> None:
    """Columns that cannot be matched by name go by their place, which must not mix up those that do share a name."""
    ours, theirs = ((*about.obs_names, *about.action_names) for about in (first, second))
    if any(name in theirs and theirs.index(name) != ours.index(name) for name in ours):
        raise ValueError(f"The columns {list(theirs)} do not match {list(ours)}. Read the same columns of both.")


def _with_actions_of[Data](reference: Any, data: Data) -> Data:
    """An idle log's one action says nothing of the space that it came from."""
    log: Any = data
    own, wanted = log.action_space, reference.action_space
    if not all(isinstance(space, ARRAY_SPACES) for space in (own, wanted)) or own == wanted:
        return data
    if np.array_equal(*bounds(own)) and log.action_mask is None:
        space, (action,) = _holding(wanted, own, log.action)
    elif np.array_equal(*bounds(wanted)) and log.action_mask is None and _can_hold(own, wanted, bounds(wanted)):
        space, action = _holding(own, wanted, bounds(wanted)[0][None])[0], log.action
    else:
        return data
    matched: Data = dataclasses.replace(log, action=action, action_space=space)
    return matched


def _recoded(array: np.ndarray, names: Names, order: Names, old: Labels, new: Labels) -> np.ndarray:
    table = batches.flat(array)[:, _places(names, order)].copy()
    for column, name in zip(table.T, order, strict=False):
        if name in old:
            codes = {label: code for code, label in enumerate(new[name])}
            column[:] = np.array([codes[label] for label in old[name]])[column.astype(np.int64)]
    return table.reshape(array.shape)


def _places(names: Names, order: Names) -> Any:
    return slice(None) if names == order else [names.index(name) for name in order]


def _reordered(space: Any, names: Names, order: Names) -> gym.Space:
    return space if names == order else _spanning(space, *(bound[_places(names, order)] for bound in bounds(space)))


def _holding(wanted: Any, own: Any, *arrays: np.ndarray) -> tuple[gym.Space, list[np.ndarray]]:
    """`wanted`, grown to hold the arrays, and the arrays in its form. If it cannot hold them, `own` is grown."""
    start = wanted if _can_hold(wanted, own, arrays) else own
    cast = [array.astype(start.dtype, copy=False).reshape(len(array), *start.shape) for array in arrays]
    limits = np.concatenate([bounds(start), *cast])
    return _spanning(start, limits.min(axis=0), limits.max(axis=0)), cast


def _can_hold(wanted: Any, own: Any, arrays: Sequence[np.ndarray]) -> bool:
    if not isinstance(wanted, ARRAY_SPACES) or bounds(wanted)[0].size != bounds(own)[0].size:
        return False
    if isinstance(wanted, gym.spaces.MultiBinary):
        return False
    if isinstance(own, gym.spaces.Box) and not isinstance(wanted, gym.spaces.Box):
        # A short log may hold too few ids to show that they are ids, but a count that outgrows its range is a Box.
        low, high = bounds(wanted)
        if (high - low).max() < MAX_DISCRETE_SPAN and not np.array_equal(own.low, own.high):
            return False
    with np.errstate(invalid="ignore"):
        return all(np.array_equal(array.astype(wanted.dtype).astype(array.dtype), array) for array in arrays)


def _spanning(like: Any, low: np.ndarray, high: np.ndarray) -> gym.Space:
    if isinstance(like, gym.spaces.Box):
        return gym.spaces.Box(np.asarray(low), np.asarray(high), dtype=low.dtype.type)
    space: gym.Space = type(like)(high - low + 1, start=low)
    return space
