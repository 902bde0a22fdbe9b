"""How long an env lets an episode run: what it declares, and what its episodes show."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

_TELLING_TIES = 3  # episodes truncated at the very same step are no coincidence
_NEAR = 0.8  # of the longest episode: a limit on inner steps ends outer episodes at slightly different lengths


def time_limit_of(env: Any) -> int | None:
    """The tightest time limit that an env declares, registered or not."""
    if isinstance(env, VectorEnv):
        base: Any = env.unwrapped
        if isinstance(base, gym.vector.SyncVectorEnv):
            return time_limit_of(base.envs[0])
        if isinstance(base, gym.vector.AsyncVectorEnv):
            return (
                base.get_attr("_max_episode_steps")[0]
                if base.call("has_wrapper_attr", "_max_episode_steps")[0]
                else None
            )
        return getattr(base, "max_episode_steps", None) or getattr(env.spec, "max_episode_steps", None)
    limits = [getattr(env.unwrapped, "max_episode_steps", None)]
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    return min((int(limit) for limit in limits if limit), default=None)


def time_limit_shown(lengths: np.ndarray, truncated: np.ndarray, declared: int | None) -> int | None:
    """The time limit, given each episode's length and whether it was truncated.

    A wrapper may take several inner steps for one, and an env may truncate itself, so the episodes overrule what
    is declared. Truncations at scattered lengths have some other cause than time, and set no limit.
    """
    longest, cut = int(lengths.max(initial=0)), lengths[truncated]
    if len(cut) and (np.median(cut) >= _NEAR * longest or np.count_nonzero(cut == longest) >= _TELLING_TIES):
        return longest
    return declared if declared and longest <= declared else None


def episode_ends(episode: np.ndarray, truncated: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's length and whether it was truncated, from a number and a flag for each step."""
    return np.bincount(episode), np.bincount(episode, truncated) > 0
