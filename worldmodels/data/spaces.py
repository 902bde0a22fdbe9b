"""The spaces that can be modelled, and the checks that a batch belongs to one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from worldmodels.data import batches
from worldmodels.data.batches import Batch

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_VALUES_A_PASS = 1 << 16


def leaf_spaces(space: spaces.Space, name: str = "obs") -> dict[str, Any]:
    """The array spaces inside `space` by path, in batch order. Refuses a space of no fixed shape."""
    if isinstance(space, ARRAY_SPACES):
        return {name: space}
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space.spaces):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return {path: leaf for key, part in parts for path, leaf in leaf_spaces(part, f"{name}[{key!r}]").items()}
    remedy = (
        "gymnasium.wrappers.TransformAction to build it from a fixed-size action"
        if name.startswith("action")
        else "gymnasium.wrappers.FilterObservation to drop it, or TransformObservation to give it a fixed size"
    )
    raise TypeError(f"{name} is a {type(space).__name__} space, which has no fixed shape to model. Use {remedy}.")


def assemble(space: spaces.Space, arrays: Iterator[np.ndarray]) -> Batch:
    """The inverse of `batches.leaves`."""
    if type(space) in ARRAY_SPACES:
        return next(arrays)
    if isinstance(space, spaces.Dict):
        return {key: assemble(part, arrays) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(part, arrays) for part in space)
    return next(arrays)


def bounds(leaf: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest value of each element of an array space."""
    if isinstance(leaf, spaces.Box):
        return leaf.low, leaf.high
    if isinstance(leaf, spaces.MultiBinary):
        return np.zeros(leaf.shape, leaf.dtype), np.ones(leaf.shape, leaf.dtype)
    count = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    return np.asarray(leaf.start), np.asarray(leaf.start + count - 1)


def mask_space(action_space: spaces.Space) -> spaces.Box:
    """The space of one action mask: a flag for each choice of each part of the action, side by side."""
    if not isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete):
        raise ValueError(f"Action masks need Discrete or MultiDiscrete actions, not {action_space}. Leave them out.")
    choices = action_space.n if isinstance(action_space, spaces.Discrete) else action_space.nvec.sum()
    return spaces.Box(0, 1, (int(choices),), np.bool_)  # type: ignore[arg-type]


def as_batch(space: spaces.Space, batch: Batch, name: str, *, bounded: bool = True) -> Batch:
    """`batch` in the space's own structure and dtypes, or an error that says what does not fit."""
    if type(space) in ARRAY_SPACES:  # asking whether a space is a Dict goes through a slow abstract class
        return _as_array(space, batch, name, bounded)
    if isinstance(space, spaces.Dict):
        if not isinstance(batch, Mapping) or set(batch) != set(space.keys()):
            raise ValueError(f"{name} must be a dict with the keys {list(space.keys())}, got {_brief(batch)}.")
        return {key: as_batch(part, batch[key], f"{name}[{key!r}]", bounded=bounded) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        if not isinstance(batch, tuple | list) or len(batch) != len(space):
            raise ValueError(f"{name} must be a tuple of {len(space)} parts, got {_brief(batch)}.")
        return tuple(as_batch(part, batch[i], f"{name}[{i}]", bounded=bounded) for i, part in enumerate(space))
    return _as_array(space, batch, name, bounded)


def one_row(space: spaces.Space, value: Any) -> Batch:
    """One observation or action as an unchecked batch of one."""
    if type(space) in ARRAY_SPACES:
        return np.asarray(value)[None]
    if isinstance(space, spaces.Dict) and isinstance(value, Mapping) and set(value) == set(space.keys()):
        return {key: one_row(part, value[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple) and isinstance(value, tuple | list) and len(value) == len(space):
        return tuple(one_row(part, item) for part, item in zip(space, value, strict=True))
    return np.asarray(value)[None] if isinstance(space, ARRAY_SPACES) else value


def observed_row(space: spaces.Space, obs: Any) -> Batch:
    """An env's observation as a checked batch of one. It is a copy, since the env may reuse its buffer."""
    return batches.copy(as_batch(space, one_row(space, obs), "obs", bounded=False))


def single(space: Any, batch: Batch, row: int = 0) -> Any:
    """One row as an env hands it out: fresh arrays, and a Python int for Discrete, which can index toy-text tables."""
    if isinstance(batch, dict):
        return {key: single(space[key], item, row) for key, item in batch.items()}
    if isinstance(batch, tuple):
        return tuple(single(part, item, row) for part, item in zip(space, batch, strict=True))
    return int(batch[row]) if isinstance(space, spaces.Discrete) else batch[row, ...].copy()


def require_same_spaces(first: Any, second: Any, first_name: str, second_name: str, remedy: str | None = None) -> None:
    """Check that two envs, models or data sets can stand in for each other."""
    for kind in ("observation_space", "action_space"):
        ours, theirs = getattr(first, kind), getattr(second, kind)
        if _form(ours) != _form(theirs):
            raise ValueError(
                f"The {kind.replace('_', ' ')} of {first_name} is {ours}, but that of {second_name} is {theirs}. "
                + (remedy or "Use the same env arguments and wrappers for both.")
            )


def _form(space: spaces.Space) -> list[Any]:
    """What two spaces must share. A Box's bounds may differ: those inferred from a log are not the env's."""
    return [(path, leaf.shape if isinstance(leaf, spaces.Box) else leaf) for path, leaf in leaf_spaces(space).items()]


def _as_array(space: Any, batch: Any, name: str, bounded: bool) -> np.ndarray:
    array = np.asarray(batch)
    if type(space) is spaces.Discrete and array.ndim == 1 and array.size and array.dtype == space.dtype:
        # Most envs' every step, of which the general checks would take a fifth.
        low, high = (array.item(),) * 2 if array.size == 1 else (array[array.argmin()], array[array.argmax()])
        if (start := int(space.start)) <= low and high < start + int(space.n):
            return array
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers for {space}, got {_brief(batch)}.")
    if array.ndim == 0 or array.shape[1:] != space.shape:
        raise ValueError(
            f"{name} does not have the shape of {space}: each must be {space.shape} and a batch has one axis more, "
            f"but the batch is {array.shape}."
        )
    if array.dtype.kind == "f" and (row := _first_row(lambda part: ~np.isfinite(part), array)) is not None:
        raise ValueError(f"{name} holds a NaN or an infinity in row {row}. Remove or replace it at its source.")
    cast = array.astype(space.dtype, copy=False)
    row = _first_row(np.not_equal, cast, array) if cast is not array and cast.dtype.kind != "f" else None
    if row is None and (bounded or not isinstance(space, spaces.Box)):
        low, high = bounds(space)
        row = _first_row(lambda part: (part < low) | (part > high), cast)
    if row is not None:
        raise ValueError(
            f"{name} {_brief(array[row].tolist())} is outside {space}. "
            "Pass a value that the space contains, or correct the space."
        )
    return cast


def _first_row(flags_of: Callable[..., np.ndarray], *arrays: np.ndarray) -> int | None:
    """The first row in which anything is flagged. A long array goes in parts, so that the flags stay in cache."""
    if len(arrays[0]) > 1 and arrays[-1].strides[0] == 0:  # one row, broadcast
        return _first_row(flags_of, *(array[:1] for array in arrays))
    if arrays[0].size <= _VALUES_A_PASS or len(arrays[0]) == 1:
        flags = flags_of(*arrays)
        return int(batches.flat(flags).any(axis=1).argmax()) if np.count_nonzero(flags) else None
    half = len(arrays[0]) // 2
    for start, stop in ((0, half), (half, None)):
        if (row := _first_row(flags_of, *(array[start:stop] for array in arrays))) is not None:
            return start + row
    return None


def _brief(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 80 else text[:77] + "..."
