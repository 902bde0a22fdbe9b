"""Gather transitions from a real env."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import create_empty_array
from tqdm.auto import tqdm

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.inference import stacked_frames
from worldmodels.data.policies import BatchPolicy, SinglePolicy, batch_policy, single_policy
from worldmodels.data.randomness import seeded_globals, spawn_seeds
from worldmodels.data.spaces import ARRAY_SPACES, leaf_spaces, one_row
from worldmodels.data.transitions import Description, Transitions

_TELLING_ENDS = 5
_ROWS_A_CHECK = 256


def collect(
    env: str | gym.Env | VectorEnv,
    steps: int,
    *,
    policy: Any = None,
    seed: int | None = None,
    deterministic: bool = False,
    progress: bool = True,
) -> Transitions:
    """Step `env` and return exactly `steps` transitions, none of which crosses a reset.

    `policy` is None for random actions, a callable `obs -> action`, or anything with SB3's `predict`,
    which is passed `deterministic`. If the env raises, returns a NaN or is interrupted, the exception
    carries the transitions so far as `error.partial`.
    """
    if not isinstance(steps, int | np.integer) or steps < 1:
        raise ValueError(f"steps must be a whole number of at least 1, got {steps!r}.")
    env_seed, action_seed, policy_seed = spawn_seeds(seed, 3)
    with opened(env) as real, seeded_globals(policy_seed):  # SB3 agents explore with the global generators
        recorder = _Recorder(real, steps)
        walk, adapt = (_walk_vector, batch_policy) if isinstance(real, VectorEnv) else (_walk_single, single_policy)
        act = adapt(policy, *recorder.spaces, seed=action_seed, deterministic=deterministic)
        try:
            with tqdm(total=steps, desc="collect", unit="step", disable=not progress, delay=2, leave=False) as bar:
                for _ in walk(real, act, recorder, env_seed):
                    if recorder.rows - recorder.checked >= _ROWS_A_CHECK:
                        recorder.require_finite()
                        bar.update(recorder.rows - bar.n)
            recorder.require_finite()
        except (Exception, KeyboardInterrupt) as error:
            with contextlib.suppress(ValueError):
                recorder.require_finite()
            error.partial = recorder.transitions()  # type: ignore[union-attr]
            error.add_note(f"The {recorder.rows:,} transitions so far are in this exception's `partial` attribute.")
            raise
    return recorder.transitions()


@contextlib.contextmanager
def opened(env: Any) -> Iterator[Any]:
    """The env itself, or one made from an id and closed afterwards."""
    if isinstance(env, str):
        with gym.make(env) as made:
            yield made
    elif isinstance(env, gym.Env | VectorEnv):
        yield env
    else:
        raise TypeError(f"Expected an env id, a gymnasium.Env or a gymnasium.vector.VectorEnv, got {env!r}.")


def time_limit_of(env: Any) -> int | None:
    """The tightest time limit on an env, registered or not."""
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
    limits += [layer._max_episode_steps for layer in _wrappers(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    return min((int(limit) for limit in limits if limit), default=None)


def is_simulated_footage(env: Any) -> bool:
    return getattr(env.unwrapped, "simulated", None) is True


def _wrappers(env: gym.Env) -> Iterator[gym.Wrapper]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


class _Recorder:
    """Preallocated rows. Writing into them copies, so an env may reuse its buffers."""

    def __init__(self, env: Any, steps: int) -> None:
        prefix = "single_" if isinstance(env, VectorEnv) else ""
        self.spaces = getattr(env, f"{prefix}observation_space"), getattr(env, f"{prefix}action_space")
        leaf_spaces(self.spaces[0])
        leaf_spaces(self.spaces[1], "action")
        self.steps, self.rows, self.checked, self.time_limit = steps, 0, 0, time_limit_of(env)
        self.source = "simulated footage" if is_simulated_footage(env) else ""
        self.obs: Batch = create_empty_array(self.spaces[0], steps)
        self.next_obs: Batch = create_empty_array(self.spaces[0], steps)
        self.action: Batch = create_empty_array(self.spaces[1], steps)
        self.reward, self.episode = np.zeros(steps), np.zeros(steps, np.int64)
        self.terminated, self.truncated = np.zeros(steps, bool), np.zeros(steps, bool)

    def require_finite(self) -> None:
        """Check the rows since the last call. On a fault, keep only those before it."""
        start, self.checked = self.checked, self.rows
        fresh = batches.take((self.obs, self.next_obs, self.reward), slice(start, self.rows))
        finite = np.all([batches.flat(np.isfinite(leaf)).all(axis=1) for leaf in batches.leaves(fresh)], axis=0)
        if not finite.all():
            self.rows = self.checked = start + int(finite.argmin())
            raise ValueError(
                f"The env returned a NaN or an infinity at step {self.rows + 1:,}. "
                "Fix the env, or wrap it so that the episode ends before its state blows up."
            )

    def transitions(self) -> Transitions:
        episode = self.episode[: self.rows]
        order = np.argsort(episode, kind="stable") if (np.diff(episode) < 0).any() else slice(self.rows)
        names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
        is_start = np.diff(episode[order], prepend=-1) != 0
        rows = {name: batches.take(getattr(self, name), order) for name in names}
        return Transitions(
            **rows,
            episode=np.cumsum(is_start) - 1,
            is_start=is_start,
            observation_space=self.spaces[0],
            action_space=self.spaces[1],
            time_limit=self.time_limit,
            description=Description(frames=stacked_frames(rows["obs"], rows["next_obs"]), source=self.source),
        )


class _Slots:
    """Lets one nested observation or action be written to a row of its batch, as an array does by itself."""

    def __init__(self, space: gym.Space, batch: Batch) -> None:
        self.space, self.batch = space, batch

    def __setitem__(self, row: int, value: Any) -> None:
        batches.put(self.batch, slice(row, row + 1), one_row(self.space, value))


def _walk_single(env: gym.Env, act: SinglePolicy, into: _Recorder, seed: int) -> Iterator[None]:
    observations, actions, next_observations = (
        batch if isinstance(space, ARRAY_SPACES) else _Slots(space, batch)
        for space, batch in zip((*into.spaces, into.spaces[0]), (into.obs, into.action, into.next_obs), strict=True)
    )
    # Resetting after every end also clears an Autoreset wrapper, so its false step never happens.
    obs, _ = env.reset(seed=seed)
    episode = 0
    for row in range(into.steps):
        observations[row] = obs
        actions[row] = action = act(obs)
        obs, into.reward[row], terminated, truncated, _ = env.step(action)
        next_observations[row], into.episode[row], into.rows = obs, episode, row + 1
        if terminated or truncated:
            into.terminated[row], into.truncated[row] = terminated, truncated
            episode += 1
            if into.rows < into.steps:
                obs, _ = env.reset()
        if into.rows % _ROWS_A_CHECK == 0:
            yield


def _walk_vector(env: VectorEnv, act: BatchPolicy, into: _Recorder, seed: int) -> Iterator[None]:
    # Sync and async envs share their metadata dict with every env of the class, so trust the attribute first.
    mode = AutoresetMode(
        getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    )
    obs: Batch = batches.copy(env.reset(seed=seed)[0])
    episode, live = np.arange(env.num_envs), np.ones(env.num_envs, bool)
    columns = into.obs, into.action, into.reward, into.next_obs, into.terminated, into.truncated, into.episode
    ends, overwritten = 0, 0
    while into.rows < into.steps:
        action = act(obs)
        returned: Batch
        returned, reward, terminated, truncated, info = env.step(batches.copy(action))
        next_obs, ended = batches.copy(returned), terminated | truncated
        if mode is AutoresetMode.SAME_STEP:
            for index in np.flatnonzero(ended):
                batches.put(next_obs, slice(index, index + 1), one_row(into.spaces[0], info["final_obs"][index]))
            moved = ended & ~batches.rows_equal(obs, next_obs)
            ends, overwritten = ends + moved.sum(), overwritten + (moved & batches.rows_equal(next_obs, returned)).sum()
            if overwritten == ends >= _TELLING_ENDS:
                into.rows = 0
                raise ValueError(
                    "Every final_obs of this vector env equals the observation after the reset, as happens when an env "
                    "reuses its buffer under SAME_STEP. Use autoreset_mode='NextStep', or have the env return copies."
                )
        real = live.nonzero()[0][: into.steps - into.rows]
        rows = slice(into.rows, into.rows + len(real))
        step = obs, action, reward, next_obs, terminated, truncated, episode
        for column, values in zip(columns, step, strict=True):
            batches.put(column, rows, batches.take(values, real))
        into.rows += len(real)
        episode += env.num_envs * ended  # each copy counts in a series of its own
        if mode is AutoresetMode.NEXT_STEP:
            live = ~ended
        elif mode is AutoresetMode.DISABLED and ended.any():
            returned, _ = env.reset(options={"reset_mask": ended})
        obs = batches.copy(returned)
        yield
