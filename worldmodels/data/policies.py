"""Every kind of policy that users pass, behind one batched call."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import as_batch, one_row, single

BatchPolicy = Callable[[Batch], Batch]


def batch_policy(
    policy: Any, observation_space: gym.Space, action_space: gym.Space, *, seed: int, deterministic: bool
) -> BatchPolicy:
    """`policy` is None for random actions, a callable for one observation, or anything with SB3's `predict`."""
    if policy is None:
        return _random_policy(action_space, seed)
    if not hasattr(policy, "predict") and not callable(policy):
        raise TypeError(f"policy must be None, a callable obs -> action, or have SB3's predict; got {policy!r}.")

    def act(obs: Batch) -> Batch:
        if hasattr(policy, "predict"):
            action = policy.predict(obs, deterministic=deterministic)[0]
        else:
            rows = (single(observation_space, obs, row) for row in range(batches.size(obs)))
            action = batches.concatenate(one_row(action_space, policy(row)) for row in rows)
        return as_batch(action_space, action, "The policy's action")

    return act


def random_actions(space: Any, count: int, rng: np.random.Generator) -> Batch:
    """`count` draws of `space.sample()`, made in one call."""
    if isinstance(space, gym.spaces.Dict):
        return {key: random_actions(part, count, rng) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(random_actions(part, count, rng) for part in space)
    batched = gym.vector.utils.batch_space(copy.deepcopy(space), count)
    batched.seed(int(rng.integers(1 << 31)))
    return batched.sample().astype(space.dtype, copy=False)


def _random_policy(space: gym.Space, seed: int) -> BatchPolicy:
    rng = np.random.default_rng(seed)
    block, used, drawn = None, 0, 0

    def act(obs: Batch) -> Batch:
        nonlocal block, used, drawn
        count = batches.size(obs)
        if used + count > drawn:  # sampling a space costs as much as a step of a small env, so draw ahead
            used, drawn = 0, max(count, 4096)
            block = random_actions(space, drawn, rng)
        used += count
        return batches.take(block, slice(used - count, used))

    return act
