"""The spaces that Stable-Baselines3 does not take, turned into ones that it does. All others stay as they are."""

from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import as_batch, assemble, bounds, leaf_spaces, one_row

_UNBOUNDED_ACTION = 10.0  # stands in for a missing bound where there is no data
_NO_BOUND = 1e18  # the largest number of a dtype is often written for "none"
LEAST_CNN_SIDE = 36


class ObservationAdapter:
    """Anything nested or numbered from other than 0 becomes one flat Box, with categories one-hot.

    A Dict stays one. With `default_extractor`, it loses what SB3's own features extractor fails on: keys that torch
    refuses as names of modules, and images too small for its CNN, which become the floats that a CNN would be given.
    """

    def __init__(self, space: gym.Space, *, default_extractor: bool = True) -> None:
        self.original, self.space = space, space
        self.flattens = not all(map(_sb3_takes, space.values() if isinstance(space, spaces.Dict) else [space]))
        self._parts: dict[Any, tuple[str, tuple[int, ...] | None]] = {}  # each key's new name, and an image's axes
        if self.flattens:
            self.space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(space),), np.float32)
        elif isinstance(space, spaces.Dict) and default_extractor:
            parts = {key: (_module_name(key, list(space)), _small_image_axes(part)) for key, part in space.items()}
            if any(name != key or axes for key, (name, axes) in parts.items()):
                self._parts, self.space = parts, spaces.Dict()
                for key, (name, axes) in parts.items():
                    shape: Any = space[key].shape
                    self.space[name] = spaces.Box(0, 1, [shape[axis] for axis in axes]) if axes else space[key]

    @classmethod
    def for_agent(cls, space: gym.Space, agent: Any) -> Self:
        """The adapter that gives `agent` the observations that it was trained on."""
        adapter, known = cls(space), getattr(agent, "observation_space", None)
        if known is None:
            return adapter
        # Bounds may differ, and SB3 turns large images round, so the spaces need not be equal.
        adapter.flattens &= isinstance(known, spaces.Box) and known.shape == adapter.space.shape
        adapted: Any = adapter.space
        parts = dict(known.items()) if isinstance(known, spaces.Dict) else {}
        if any(name not in parts or (axes and parts[name] != adapted[name]) for name, axes in adapter._parts.values()):
            adapter._parts = {}
        return adapter

    def __call__(self, obs: Batch) -> Batch:
        if self._parts:
            return {
                name: obs[key].transpose(0, *np.add(axes, 1)).astype(np.float32) / 255 if axes else obs[key]
                for key, (name, axes) in self._parts.items()
            }
        if not self.flattens:
            return obs
        columns = []
        for space, array in zip(leaf_spaces(self.original).values(), batches.leaves(obs), strict=True):
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                ranges = zip(batches.flat(array).T, *(bound.ravel().tolist() for bound in bounds(space)), strict=True)
                columns += [column[:, None] == np.arange(low, high + 1) for column, low, high in ranges]
            else:
                columns.append(batches.flat(array))
        return np.concatenate(columns, axis=1, dtype=np.float32)


class ActionAdapter:
    """Whole-number actions become one Discrete or MultiDiscrete from 0, and any others one flat, bounded Box.

    `logged` is the least and the greatest action in the data, as (2, values). It stands in for missing bounds.
    """

    def __init__(self, space: gym.Space, logged: np.ndarray | None = None) -> None:
        self.original, self.leaves = space, list(leaf_spaces(space, "action").values())
        low, high = (
            np.concatenate([bounds(leaf)[side].ravel() for leaf in self.leaves], dtype=float) for side in (0, 1)
        )
        self.low, self.high = low, high
        whole = np.concatenate([np.full(bounds(leaf)[0].size, leaf.dtype.kind != "f") for leaf in self.leaves])
        bounded = np.abs([low, high]) < _NO_BOUND
        is_box = isinstance(space, spaces.Box)
        self.reshapes = not _sb3_takes(space) or (is_box and (whole.any() or not bounded.all()))
        self.space: gym.Space = space
        if self.reshapes and whole.all() and (high - low).max() < 1000:
            counts = (high - low + 1).astype(np.int64)
            self.space = spaces.Discrete(counts[0]) if len(counts) == 1 else spaces.MultiDiscrete(counts)
        elif self.reshapes or (is_box and (low == high).any()):
            if logged is None:
                logged = np.array([np.minimum(high, 0) - _UNBOUNDED_ACTION, np.maximum(low, 0) + _UNBOUNDED_ACTION])
            limits = np.where(bounded, [low, high], logged).astype(np.float32)
            # SB3 divides by each range. What an agent makes of the room given to a constant is clipped away.
            limits[1] += (limits[0] == limits[1]) * np.maximum(1, np.abs(limits[1]))
            least, most = limits if self.reshapes else limits.reshape(2, *self.leaves[0].shape)
            self.space = spaces.Box(least, most)

    def gives(self, space: gym.Space) -> bool:
        """Whether an agent with this action space acts in the adapted one. Only made-up bounds may differ."""
        if not all(isinstance(each, spaces.Box) and each.shape == space.shape for each in (space, self.space)):
            return space == self.space
        real = np.array([self.low, self.high])
        made_up = (np.abs(real) >= _NO_BOUND) | (self.low == self.high)
        return bool((made_up | np.isclose(np.reshape(bounds(space), real.shape), real)).all())

    def __call__(self, action: Any) -> Batch:
        """From a batch of SB3's actions to the env's."""
        if not self.reshapes:
            # SB3 rescales squashed actions in float32, which can overshoot a bound by a rounding error.
            return action.clip(*bounds(self.original)) if isinstance(self.original, spaces.Box) else action
        values = batches.flat(np.asarray(action, np.float64))
        values = values.clip(self.low, self.high) if isinstance(self.space, spaces.Box) else values + self.low
        parts = np.split(values, np.cumsum([bounds(leaf)[0].size for leaf in self.leaves])[:-1], axis=1)
        arrays = (
            (part if leaf.dtype.kind == "f" else np.rint(part)).astype(leaf.dtype).reshape(-1, *leaf.shape)
            for leaf, part in zip(self.leaves, parts, strict=True)
        )
        return assemble(self.original, arrays)


def as_obs_batch(space: gym.Space, observation: Any) -> tuple[Batch, bool]:
    """SB3's `predict` takes one observation or a batch. Returns a batch, and whether it was one observation."""
    leaf: Any = space
    value = observation
    while isinstance(leaf, spaces.Dict | spaces.Tuple):
        key, leaf = next(iter(leaf.items() if isinstance(leaf, spaces.Dict) else enumerate(leaf)))
        value = value[key]
    is_single = np.ndim(value) == len(leaf.shape)
    return as_batch(space, one_row(space, observation) if is_single else observation, "obs", bounded=False), is_single


def _module_name(key: Any, taken: list[Any]) -> str:
    from torch.nn import ModuleDict

    name = str(key).replace(".", "_")
    while not name or hasattr(ModuleDict(), name) or (name != key and name in taken):
        name += "_" * (1 + taken.index(key))  # so that no two keys end up alike
    return name


def _small_image_axes(space: Any) -> tuple[int, ...] | None:
    """For what SB3 takes for an image and its CNN cannot read, the order of axes that puts channels first."""
    from stable_baselines3.common.preprocessing import is_image_space

    if not is_image_space(space):
        return None
    axes = (0, 1, 2) if np.argmin(space.shape) == 0 else (2, 0, 1)
    return axes if min(space.shape[axis] for axis in axes[1:]) < LEAST_CNN_SIDE else None


def _sb3_takes(space: gym.Space) -> bool:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return len(space.shape or ()) <= 1 and not np.any(space.start)
    if isinstance(space, spaces.MultiBinary):
        return isinstance(space.n, int)
    return isinstance(space, spaces.Box) and space.shape != ()
