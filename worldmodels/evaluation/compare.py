"""A policy's imagined return beside its real one."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from tabulate import tabulate

from worldmodels.data.arguments import require_count
from worldmodels.data.collect import opened
from worldmodels.data.masks import mask_reader
from worldmodels.data.policies import PolicyRunner
from worldmodels.data.randomness import seeded_globals, spawn_seeds
from worldmodels.data.spaces import observed_row, require_same_spaces, single
from worldmodels.data.time_limits import time_limit_of, time_limit_shown
from worldmodels.evaluation.report import Report, warning_lines
from worldmodels.evaluation.returns import DEFAULT_TIME_LIMIT, estimate_return
from worldmodels.model.world_model import WorldModel, as_model
from worldmodels.scores import Estimate, estimate_mean
from worldmodels.training.torch_state import standard_torch


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    """Undiscounted returns, with 95% intervals. The imagined one is that of `estimate_return`."""

    imagined: Estimate
    real: Estimate
    imagined_length: float
    real_length: float
    unknown_steps: float  # the share of imagined steps that the model had no ground for
    episodes: int
    warnings: list[str]

    @property
    def verdict(self) -> str:
        gap = self.imagined.mean - self.real.mean
        if abs(gap) <= math.hypot(*(each.high - each.mean for each in (self.imagined, self.real))) + 1e-3 * abs(
            self.real.mean
        ):
            return "The model and the real env agree on this policy, within their intervals."
        return (
            f"The model is wrong about this policy: it promises {abs(gap):.3g} {'more' if gap > 0 else 'less'} than "
            "the real env pays. Collect some episodes with this policy, and fit again."
        )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"verdict": self.verdict}

    def __str__(self) -> str:
        rows = [
            ("imagined", str(self.imagined), f"{self.imagined_length:.1f}"),
            ("real", str(self.real), f"{self.real_length:.1f}"),
        ]
        table = tabulate(
            rows, [f"{self.episodes:,} episodes", "return (95% interval)", "length"], disable_numparse=True
        )
        note = [f"{self.unknown_steps:.2%} of imagined steps were outside the data."] if self.unknown_steps else []
        return "\n".join([table, self.verdict, *note, *warning_lines(self.warnings)])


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
    require_count("episodes", episodes, least=2, most=100_000_000)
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
    ours = estimate_return(
        policy, model, episodes=episodes, seed=model_seed, deterministic=deterministic, max_episode_steps=limit
    )
    return Comparison(
        imagined=Estimate(ours.mean, ours.low, ours.high),
        real=estimate_mean(returns),
        imagined_length=ours.length,
        real_length=float(lengths.mean()),
        unknown_steps=ours.unknown_steps,
        episodes=episodes,
        warnings=ours.warnings,
    )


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
            returns[episode] += task.reward_fn(*step)[0] if task and task.reward_fn else np.asarray(reward)
            lengths[episode] += 1
            ended = bool(terminated or cut[episode] or (task and task.termination_fn and task.termination_fn(*step)[0]))
    return returns, lengths, cut
