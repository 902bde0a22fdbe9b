"""Every kind of policy that users pass, behind one call: for a batch, or for one observation."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import as_batch, observed_row, one_row, single

BatchPolicy = Callable[[Batch], Batch]
SinglePolicy = Callable[[Any], Any]

_AHEAD = 4096  # sampling a space costs as much as a step of a small env, so random actions are drawn in blocks
_NAME = "The policy's action"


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
        return as_batch(action_space, action, _NAME)

    return act


def single_policy(
    policy: Any, observation_space: gym.Space, action_space: gym.Space, *, seed: int, deterministic: bool
) -> SinglePolicy:
    """`batch_policy` for one env, without the cost of batching where the policy needs none."""
    if policy is None:
        draws = _random_singles(action_space, seed)
        return lambda obs: next(draws)
    if callable(policy) and not hasattr(policy, "predict"):
        return lambda obs: single(action_space, as_batch(action_space, one_row(action_space, policy(obs)), _NAME))
    act = batch_policy(policy, observation_space, action_space, seed=seed, deterministic=deterministic)
    return lambda obs: single(action_space, act(observed_row(observation_space, obs)))


def random_actions(space: Any, count: int, rng: np.random.Generator) -> Batch:
    """`count` draws of `space.sample()`, made in one call."""
    if isinstance(space, gym.spaces.Dict):
        return {key: random_actions(part, count, rng) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(random_actions(part, count, rng) for part in space)
    batched = gym.vector.utils.batch_space(copy.deepcopy(space), count)
    batched.seed(int(rng.integers(1 << 31)))
    return batched.sample().astype(space.dtype, copy=False)


def _random_singles(space: gym.Space, seed: int) -> Iterator[Any]:
    rng = np.random.default_rng(seed)
    while True:
        block = random_actions(space, _AHEAD, rng)
        yield from (single(space, block, row) for row in range(_AHEAD))


def _random_policy(space: gym.Space, seed: int) -> BatchPolicy:
    rng = np.random.default_rng(seed)
    block, used, drawn = None, 0, 0

    def act(obs: Batch) -> Batch:
        nonlocal block, used, drawn
        count = batches.size(obs)
        if used + count > drawn:
            used, drawn = 0, max(count, _AHEAD)
            block = random_actions(space, drawn, rng)
        used += count
        return batches.take(block, slice(used - count, used))

    return act
