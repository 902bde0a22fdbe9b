"""A policy's imagined return beside its real one."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from tabulate import tabulate

from worldmodels.data.collect import opened
from worldmodels.data.masks import mask_reader
from worldmodels.data.policies import PolicyRunner
from worldmodels.data.randomness import seeded_globals, spawn_seeds
from worldmodels.data.spaces import observed_row, require_same_spaces, single
from worldmodels.data.time_limits import time_limit_of, time_limit_shown
from worldmodels.evaluation.report import Report
from worldmodels.model.rollout import Rollout, following
from worldmodels.model.world_model import WorldModel, as_model
from worldmodels.scores import Estimate, estimate_mean
from worldmodels.training.torch_state import standard_torch

DEFAULT_TIME_LIMIT = 1000  # for envs that have none, where a poor policy would never stop


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    """Undiscounted returns, with 95% confidence intervals."""

    imagined: Estimate
    real: Estimate
    imagined_length: float
    real_length: float
    unknown_steps: float  # the share of imagined steps that the model had no ground for
    episodes: int

    def __str__(self) -> str:
        rows = [
            ("imagined", str(self.imagined), f"{self.imagined_length:.1f}"),
            ("real", str(self.real), f"{self.real_length:.1f}"),
        ]
        table = tabulate(
            rows, [f"{self.episodes:,} episodes", "return (95% interval)", "length"], disable_numparse=True
        )
        note = f"\n{self.unknown_steps:.2%} of imagined steps were outside the data." if self.unknown_steps else ""
        return table + note


def compare(
    policy: Any,
    model: WorldModel | str | Path,
    real: str | gym.Env,
    *,
    episodes: int = 100,
    seed: int | None = 0,
    deterministic: bool = True,
) -> Comparison:
    """Run `policy` in the model and in the real env, under the same time limit and the model's task, if it has one."""
    if episodes < 2:
        raise ValueError(f"A confidence interval needs at least 2 episodes, got {episodes}.")
    model = as_model(model)
    model_seed, env_seed, action_seed, policy_seed = spawn_seeds(seed, 4)
    with opened(real) as env, seeded_globals(policy_seed), standard_torch():
        if not isinstance(env, gym.Env):
            raise TypeError("compare needs a single env or its id, not a vector env.")
        require_same_spaces(model, env, "the model", "the real env")
        limit = time_limit_of(env) or model.time_limit or DEFAULT_TIME_LIMIT
        act = PolicyRunner(policy, model, seed=action_seed, deterministic=deterministic)
        returns, lengths, cut = real_returns(act, env, episodes, limit, env_seed, task=model)
        limit = time_limit_shown(lengths, cut, limit) or limit
        imagined, steps, unknown = _imagine(act, model, episodes, limit, np.random.default_rng(model_seed))
    return Comparison(
        estimate_mean(imagined),
        estimate_mean(returns),
        steps / episodes,
        float(lengths.mean()),
        unknown / steps,
        episodes,
    )


def imagined_return(policy: Any, model: WorldModel, *, episodes: int, seed: int | None) -> Estimate:
    """The imagined half of `compare`, for when there is no real env or no step of it to spare."""
    model_seed, action_seed, policy_seed = spawn_seeds(seed, 3)
    act, limit = PolicyRunner(policy, model, seed=action_seed), model.time_limit or DEFAULT_TIME_LIMIT
    with seeded_globals(policy_seed), standard_torch():
        return estimate_mean(_imagine(act, model, episodes, limit, np.random.default_rng(model_seed))[0])


def _imagine(
    act: PolicyRunner, model: WorldModel, episodes: int, limit: int, rng: np.random.Generator
) -> tuple[np.ndarray, int, int]:
    """Each episode's return, the number of steps, and how many of those were unknown. Episodes run side by side."""
    rollout = Rollout(model, episodes, max_episode_steps=limit)
    rollout.reset(rng)
    returns, steps, unknown = np.zeros(episodes), 0, 0
    for turn, outcome in rollout.run(following(act, episodes), rng):
        returns[turn.rows] += outcome.reward
        steps, unknown = steps + len(turn.rows), unknown + int((~outcome.known).sum())
    return returns, steps, unknown


def real_returns(
    act: PolicyRunner, env: gym.Env, episodes: int, limit: int, seed: int, *, task: WorldModel | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each episode's return and length, and whether the env truncated it.

    A `task` may replace the env's reward, and end episodes sooner.
    """
    as_row = partial(observed_row, env.observation_space)
    returns, lengths, cut = np.zeros(episodes), np.zeros(episodes, np.int64), np.zeros(episodes, bool)
    for episode in range(episodes):
        first, info = env.reset(seed=None if episode else seed)
        if episode == 0:
            read_masks = mask_reader(env, info)
        obs, ended = as_row(first), False
        while not ended and lengths[episode] < limit:
            action = act(obs, starts=lengths[[episode]] == 0, masks=read_masks(info) if read_masks else None)
            next_obs, reward, terminated, cut[episode], info = env.step(single(env.action_space, action))
            step = obs, action, (obs := as_row(next_obs))
            returns[episode] += task.reward_fn(*step)[0] if task and task.reward_fn else reward
            lengths[episode] += 1
            ended = terminated or cut[episode] or bool(task and task.termination_fn and task.termination_fn(*step)[0])
    return returns, lengths, cut
