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


def mask_parts(space: Any) -> list[slice]:
    """Where the choices of each part of an action lie in a mask."""
    ends = np.cumsum(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec).tolist()
    return list(map(slice, [0, *ends[:-1]], ends, strict=True))


def chosen(space: Any, values: np.ndarray, action: np.ndarray) -> np.ndarray:
    """From a value for each choice, such as a mask, those of the choices that `action` makes, as (rows, parts)."""
    places = (action - space.start).reshape(len(action), -1).astype(np.int64, copy=False)
    if places.shape[1] > 1:
        places = places + [part.start for part in mask_parts(space)]
    return values[np.arange(len(action))[:, None], places]


def as_masks(space: gym.Space, masks: Any, count: int) -> np.ndarray:
    """A caller's masks for `count` observations, checked, as bool (count, k)."""
    width = mask_space(space).shape[0]
    flags = np.asarray(np.hstack(masks) if isinstance(masks, tuple | list) else masks, bool)
    if flags.size != count * width:
        raise ValueError(f"action_masks needs {width} flags for each of {count} observation(s), not {flags.shape}.")
    flags = flags.reshape(count, width)
    _require_a_choice(space, flags)
    return flags


def random_legal_actions(space: Any, masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each row of `masks`, one of its legal actions, all equally likely."""
    _require_a_choice(space, masks)
    tickets = (1 - rng.random(masks.shape)) * masks
    return _actions(space, [tickets[:, part].argmax(axis=1) for part in mask_parts(space)])


def next_legal_actions(space: Any, masks: np.ndarray, action: np.ndarray) -> np.ndarray:
    """`action`, with each illegal choice moved on to the next legal one, going round."""
    choices = []
    for part, wanted in zip(mask_parts(space), (action - space.start).reshape(len(action), -1).T, strict=True):
        count = part.stop - part.start
        choices.append(np.where(masks[:, part], (np.arange(count) - wanted[:, None]) % count, count).argmin(axis=1))
    return _actions(space, choices)


def _actions(space: Any, choices: list[np.ndarray]) -> np.ndarray:
    actions: np.ndarray = np.array(choices, space.dtype).T.reshape(-1, *space.shape) + space.start
    return actions


def _require_a_choice(space: gym.Space, masks: np.ndarray) -> None:
    if not all(masks[:, part].any(axis=1).all() for part in mask_parts(space)):
        raise ValueError("The env's action mask allows no action. End the episode there, or allow a no-op.")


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
