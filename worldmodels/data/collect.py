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
from worldmodels.data.masks import MaskReader, mask_reader, masks_in
from worldmodels.data.policies import PolicyRunner, spaces_of
from worldmodels.data.randomness import seeded_globals, spawn_seeds
from worldmodels.data.spaces import ARRAY_SPACES, leaf_spaces, mask_space, one_row
from worldmodels.data.time_limits import episode_ends, time_limit_of, time_limit_shown
from worldmodels.data.transitions import Description, Transitions

SIMULATED = "simulated footage"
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
    which is passed `deterministic`. The env's action masks are logged, and random actions keep to them.
    If the env raises, returns a NaN or is interrupted, the exception carries the transitions so far as `partial`.
    """
    if not isinstance(steps, int | np.integer) or steps < 1:
        raise ValueError(f"steps must be a whole number of at least 1, got {steps!r}.")
    env_seed, action_seed, policy_seed = spawn_seeds(seed, 3)
    # SB3 agents explore with the global generators. A call that cannot need them does not queue behind other threads.
    with opened(env) as real, seeded_globals(policy_seed, wait=seed is not None and policy is not None):
        recorder, walk = _Recorder(real, steps), _walk_vector if isinstance(real, VectorEnv) else _walk_single
        act = PolicyRunner(policy, real, seed=action_seed, deterministic=deterministic)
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


def is_simulated_footage(env: Any) -> bool:
    return getattr(env.unwrapped, "simulated", None) is True


class _Recorder:
    """Preallocated rows. Writing into them copies, so an env may reuse its buffers."""

    def __init__(self, env: Any, steps: int) -> None:
        self.spaces = spaces_of(env)
        leaf_spaces(self.spaces[0])
        leaf_spaces(self.spaces[1], "action")
        self.steps, self.rows, self.checked, self.time_limit = steps, 0, 0, time_limit_of(env)
        self.source = SIMULATED if is_simulated_footage(env) else ""
        self.obs: Batch = create_empty_array(self.spaces[0], steps)
        self.next_obs: Batch = create_empty_array(self.spaces[0], steps)
        self.action: Batch = create_empty_array(self.spaces[1], steps)
        self.reward, self.episode = np.zeros(steps), np.zeros(steps, np.int64)
        self.terminated, self.truncated = np.zeros(steps, bool), np.zeros(steps, bool)
        self.masks: dict[str, np.ndarray] = {}

    def expect_masks(self, env: Any, info: dict[str, Any]) -> MaskReader | None:
        """Make room for the env's action masks, if it has any."""
        if read := mask_reader(env, info):
            shape = self.steps, *mask_space(self.spaces[1]).shape
            self.masks = {name: np.ones(shape, bool) for name in ("action_mask", "next_action_mask")}
        return read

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
        rows |= {name: masks[order] for name, masks in self.masks.items()}
        episode = np.cumsum(is_start) - 1
        return Transitions(
            **rows,
            episode=episode,
            is_start=is_start,
            observation_space=self.spaces[0],
            action_space=self.spaces[1],
            time_limit=time_limit_shown(*episode_ends(episode, rows["truncated"]), self.time_limit),
            description=Description(frames=stacked_frames(rows["obs"], rows["next_obs"]), source=self.source),
        )


class _Slots:
    """Lets one nested observation or action be written to a row of its batch, as an array does by itself."""

    def __init__(self, space: gym.Space, batch: Batch) -> None:
        self.space, self.batch = space, batch

    def __setitem__(self, row: int, value: Any) -> None:
        batches.put(self.batch, slice(row, row + 1), one_row(self.space, value))


def _walk_single(env: gym.Env, runner: PolicyRunner, into: _Recorder, seed: int) -> Iterator[None]:
    observations, actions, next_observations = (
        batch if isinstance(space, ARRAY_SPACES) else _Slots(space, batch)
        for space, batch in zip((*into.spaces, into.spaces[0]), (into.obs, into.action, into.next_obs), strict=True)
    )
    # Resetting after every end also clears an Autoreset wrapper, so its false step never happens.
    obs, info = env.reset(seed=seed)
    act, read_masks = runner.for_one_env(), into.expect_masks(env, info)
    episode, start, masks = 0, True, read_masks(info) if read_masks else None
    for row in range(into.steps):
        observations[row] = obs
        actions[row] = action = act(obs, start, masks)
        obs, into.reward[row], terminated, truncated, info = env.step(action)
        if read_masks:
            into.masks["action_mask"][row] = masks
            into.masks["next_action_mask"][row] = masks = read_masks(info)
        next_observations[row], into.episode[row], into.rows = obs, episode, row + 1
        if start := bool(terminated or truncated):
            into.terminated[row], into.truncated[row] = terminated, truncated
            episode += 1
            if into.rows < into.steps:
                obs, info = env.reset()
                masks = read_masks(info) if read_masks else None
        if into.rows % _ROWS_A_CHECK == 0:
            yield


def _walk_vector(env: VectorEnv, act: PolicyRunner, into: _Recorder, seed: int) -> Iterator[None]:
    # Sync and async envs share their metadata dict with every env of the class, so trust the attribute first.
    mode = AutoresetMode(
        getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    )
    returned: Batch
    returned, info = env.reset(seed=seed)
    obs, read_masks = batches.copy(returned), into.expect_masks(env, info)
    masks: Any = read_masks(info) if read_masks else None
    episode, live, starts = np.arange(env.num_envs), np.ones(env.num_envs, bool), np.ones(env.num_envs, bool)
    columns = [into.obs, into.action, into.reward, into.next_obs, into.terminated, into.truncated, into.episode]
    columns += into.masks.values()
    ends, overwritten = 0, 0
    while into.rows < into.steps:
        action = act(obs, starts=starts, masks=masks)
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
        step = [obs, action, reward, next_obs, terminated, truncated, episode]
        if read_masks:
            step += [masks, (masks := read_masks(info)).copy()]
            if mode is AutoresetMode.SAME_STEP:  # these copies already show the masks of their next episode
                step[-1][ended] = masks_in(info.get("final_info", {}), *masks.shape)[ended]
        for column, values in zip(columns, step, strict=True):
            batches.put(column, rows, batches.take(values, real))
        into.rows += len(real)
        episode += env.num_envs * ended  # each copy counts in a series of its own
        starts = ended
        if mode is AutoresetMode.NEXT_STEP:
            starts, live = ~live, ~ended
            if read_masks:
                masks[ended] = True  # the action is ignored, and a final state may allow none
        elif mode is AutoresetMode.DISABLED and ended.any():
            returned, info = env.reset(options={"reset_mask": ended})
            if read_masks:
                masks[ended] = read_masks(info)[ended]
        obs = batches.copy(returned)
        yield
