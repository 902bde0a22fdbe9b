"""The spaces that Stable-Baselines3 does not take, turned into ones that it does. All others stay as they are."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import as_batch, assemble, bounds, leaf_spaces, one_row, single

_UNBOUNDED_ACTION = 10.0


class ObservationAdapter:
    """Anything nested or numbered from other than 0 becomes one flat Box, with categories one-hot."""

    def __init__(self, space: gym.Space) -> None:
        self.original = space
        parts = list(space.values()) if isinstance(space, spaces.Dict) else [space]
        self.needed = not all(map(_sb3_takes, parts))
        self.space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(space),), np.float32) if self.needed else space

    def __call__(self, obs: Batch) -> Batch:
        if not self.needed:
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
    """Whole-number actions become one Discrete or MultiDiscrete from 0, and any others one flat, bounded Box."""

    def __init__(self, space: gym.Space) -> None:
        self.original, self.leaves = space, list(leaf_spaces(space, "action").values())
        low, high = (
            np.concatenate([bounds(leaf)[side].ravel() for leaf in self.leaves], dtype=float) for side in (0, 1)
        )
        self.low, self.high = low, high
        whole = np.concatenate([np.full(bounds(leaf)[0].size, leaf.dtype.kind != "f") for leaf in self.leaves])
        is_box = isinstance(space, spaces.Box)
        self.needed = not _sb3_takes(space) or (is_box and (whole.any() or not np.isfinite([low, high]).all()))
        self.space: gym.Space = space
        if self.needed and whole.all() and (high - low).max() < 1000:
            counts = (high - low + 1).astype(np.int64)
            self.space = spaces.Discrete(counts[0]) if len(counts) == 1 else spaces.MultiDiscrete(counts)
        elif self.needed:
            least = np.where(np.isfinite(low), low, np.minimum(high, 0) - _UNBOUNDED_ACTION)
            most = np.where(np.isfinite(high), high, np.maximum(low, 0) + _UNBOUNDED_ACTION)
            self.space = spaces.Box(least.astype(np.float32), most.astype(np.float32))

    def __call__(self, action: Any) -> Batch:
        """From a batch of SB3's actions to the env's."""
        if not self.needed:
            # SB3 rescales squashed actions in float32, which can overshoot a bound by a rounding error.
            return action.clip(self.space.low, self.space.high) if isinstance(self.space, spaces.Box) else action
        values = batches.flat(np.asarray(action, np.float64))
        values = values.clip(self.low, self.high) if isinstance(self.space, spaces.Box) else values + self.low
        parts = np.split(values, np.cumsum([bounds(leaf)[0].size for leaf in self.leaves])[:-1], axis=1)
        arrays = (
            (part if leaf.dtype.kind == "f" else np.rint(part)).astype(leaf.dtype).reshape(-1, *leaf.shape)
            for leaf, part in zip(self.leaves, parts, strict=True)
        )
        return assemble(self.original, arrays)


class RawAgent:
    """An SB3 agent trained in `make_sb3_env(model)`, taking and giving the real env's own observations and actions."""

    def __init__(self, agent: Any, env: Any) -> None:
        """`env` is anything with the real spaces: the model, the data or the env."""
        self.agent = agent
        self.observations, self.actions = ObservationAdapter(env.observation_space), ActionAdapter(env.action_space)

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[Any, Any]:
        obs, is_single = as_obs_batch(self.observations.original, observation)
        action, state = self.agent.predict(self.observations(obs), state, episode_start, deterministic)
        action = self.actions(action)
        return (single(self.actions.original, action) if is_single else action), state


def for_raw_spaces(policy: Any, env: Any) -> Any:
    """`policy`, inside a `RawAgent` if it is an SB3 agent that was trained on this env's adapted spaces."""
    if hasattr(policy, "predict") and hasattr(policy, "action_space"):
        raw = RawAgent(policy, env)
        adapted = policy.action_space == raw.actions.space
        if adapted and (not raw.observations.needed or policy.observation_space == raw.observations.space):
            return raw
    return policy


def as_obs_batch(space: gym.Space, observation: Any) -> tuple[Batch, bool]:
    """SB3's `predict` takes one observation or a batch. Returns a batch, and whether it was one observation."""
    leaf: Any = space
    value = observation
    while isinstance(leaf, spaces.Dict | spaces.Tuple):
        key, leaf = next(iter(leaf.items() if isinstance(leaf, spaces.Dict) else enumerate(leaf)))
        value = value[key]
    is_single = np.ndim(value) == len(leaf.shape)
    return as_batch(space, one_row(space, observation) if is_single else observation, "obs", bounded=False), is_single


def _sb3_takes(space: gym.Space) -> bool:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return len(space.shape or ()) <= 1 and not np.any(space.start)
    if isinstance(space, spaces.MultiBinary):
        return isinstance(space.n, int)
    return isinstance(space, spaces.Box) and space.shape != ()
