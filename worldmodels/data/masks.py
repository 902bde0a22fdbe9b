"""The legal actions that a real env announces, through `action_masks()` or `info["action_mask"]`."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from worldmodels.data.spaces import mask_space

MaskReader = Callable[[dict[str, Any]], np.ndarray]


def mask_reader(env: Any, info: dict[str, Any]) -> MaskReader | None:
    """A function from the env's latest info to its masks, as bool (copies, k). None for an env that has no masks.

    `info` is that of the first reset. A copy that leaves its mask out of a later info allows every action.
    """
    method, vector = _mask_method(env), isinstance(env, VectorEnv)
    if method is None and "action_mask" not in info:
        return None

    def read(info: dict[str, Any]) -> np.ndarray:
        if method is None and vector:
            return masks_in(info, env.num_envs, width)
        given: Any = method() if method else info.get("action_mask")
        return np.array([_checked(mask, width) for mask in (given if vector else [given])])

    try:
        width = mask_space(env.single_action_space if vector else env.action_space).shape[0]
        read(info)
    except ValueError as error:  # a wrapper that changes the actions still shows the inner env's masks
        warnings.warn(f"The env's action masks do not fit its actions, and are ignored. {error}", stacklevel=2)
        return None
    return read


def masks_in(info: dict[str, Any], count: int, width: int) -> np.ndarray:
    """The masks in a vector env's info."""
    masks = np.ones((count, width), bool)
    if "action_mask" in info:
        for row in np.flatnonzero(info.get("_action_mask", np.ones(count))):
            masks[row] = _checked(info["action_mask"][row], width)
    return masks


def random_legal_actions(space: Any, masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each row of `masks`, one of its legal actions, all equally likely."""
    tickets, choices = (1 - rng.random(masks.shape)) * masks, []
    for count in [space.n] if isinstance(space, gym.spaces.Discrete) else space.nvec.flat:
        part, tickets = tickets[:, :count], tickets[:, count:]
        if not part.any(axis=1).all():
            raise ValueError("The env's action mask allows no action. End the episode there, or allow a no-op.")
        choices.append(part.argmax(axis=1))
    actions: np.ndarray = np.array(choices, space.dtype).T.reshape(-1, *space.shape) + space.start
    return actions


def _mask_method(env: Any) -> Any:
    if not isinstance(env, VectorEnv):
        return env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
    while isinstance(env, gym.vector.VectorWrapper) and not hasattr(env, "action_masks"):
        env = env.env
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv) and all(env.call("has_wrapper_attr", "action_masks")):
        return partial(env.call, "action_masks")
    return getattr(env, "action_masks", None)


def _checked(mask: Any, width: int) -> np.ndarray:
    if mask is None:
        return np.ones(width, bool)
    # Gymnasium gives a MultiDiscrete space one mask for each part, and sb3-contrib puts them side by side.
    flags = np.asarray(np.hstack(mask) if isinstance(mask, tuple | list) else mask, bool).ravel()
    if len(flags) != width:
        raise ValueError(f"An action mask has {len(flags)} flags for {width} choices. Give each choice one flag.")
    return flags
