"""Dyna's real steps: how they are spent, and how they are kept."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.collect import collect
from worldmodels.data.randomness import spawn_seeds
from worldmodels.data.time_limits import episode_ends, time_limit_of, time_limit_shown
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.returns import DEFAULT_TIME_LIMIT

_FIRST_EPISODES, _LEAST_EPISODES = 5, 10  # in the first round, and in a run whose starts differ widely
_LONG_ENOUGH = 300  # what an early agent does after this many steps, it has mostly done before
_LATE_EPISODES = 20  # a late episode may last for one such part of the budget
_STRETCH = 50  # steps over which rewards are compared
_VARIED = 0.5  # the spread of the starts, over that of all states


class _Resumable(gym.Wrapper):
    """An env whose `reset` takes up the episode under way, unless that was abandoned."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.latest: Any = None
        self.elapsed = 0

    def reset(self, **options: Any) -> Any:
        if self.latest is None:
            self.elapsed = 0
        return self.latest or self.env.reset(**options)

    def step(self, action: Any) -> Any:
        obs, _, terminated, truncated, info = step = self.env.step(action)
        self.latest, self.elapsed = None if terminated or truncated else (obs, info), self.elapsed + 1
        return step


class RealSteps:
    """The real data, on disk as well if there is a checkpoint. An episode goes on from one round to the next."""

    def __init__(self, env: gym.Env, budget: int, data: Any, checkpoint: str | Path | None) -> None:
        self.env, self.budget, self.data, self.checkpoint = _Resumable(env), budget, data, checkpoint
        self._own = len(self)  # the first row that this run took

    def __len__(self) -> int:
        return 0 if self.data is None else len(self.data)

    def extend(self, count: int, policy: Any, seed: int, *, deterministic: bool) -> float | None:
        """Take `count` more steps. Returns the mean return of the episodes that ran their course in them, if any."""
        first, goal = len(self), len(self) + count
        while len(self) < goal:
            longest = self._longest_episode() if first else math.ceil(count / _FIRST_EPISODES)
            watched = self._may_be_stuck()
            if self.env.elapsed >= longest or (watched and self._is_stuck()):
                self.env.latest = None
            resumes = self.env.latest is not None
            steps = min(goal - len(self), longest - self.env.elapsed * resumes, _STRETCH if watched else count)
            piece_seed = spawn_seeds(seed + len(self), 1)[0]
            try:
                fresh = collect(
                    self.env, steps, policy=policy, seed=piece_seed, deterministic=deterministic, progress=False
                )
            except (Exception, KeyboardInterrupt) as error:
                self._keep(getattr(error, "partial", None), resumes)
                raise
            self._keep(fresh, resumes)
        data = self.data
        ended = data.episode[first:][(data.terminated | data.truncated)[first:]]
        if self._may_be_stuck() and (self.env.elapsed > 2 * _STRETCH or np.bincount(data.episode).max() > 2 * _STRETCH):
            return None  # only the better episodes get to their end
        return float(np.bincount(data.episode, data.reward)[ended].mean()) if len(ended) else None

    def _longest_episode(self) -> int:
        """Where starts differ widely, one long episode tries the agent from only one, and so hides the model's faults.

        Even there, one early episode goes on for longer, which may show the time limit and what comes late.
        """
        usual = time_limit_of(self.env) or DEFAULT_TIME_LIMIT
        if not self._starts_vary():
            longest = max(_LONG_ENOUGH, self.budget // _LATE_EPISODES * (len(self) > self.budget / 2))
            return min(usual, longest) if np.ptp(self.data.reward) > 0 else usual
        has_had_one = np.bincount(self.data.episode)[:-1].max(initial=0) > self.budget / _LEAST_EPISODES + 1
        return min(usual, math.ceil(self.budget / (_LEAST_EPISODES if has_had_one or self.data.truncated.any() else 4)))

    def _may_be_stuck(self) -> bool:
        """Where nothing ends an episode, a fallen agent spends the rest of it on the floor. Early ones often fall."""
        return 0 < len(self) <= self.budget / 2 and not self.data.terminated.any()

    def _is_stuck(self) -> bool:
        """Whether starting afresh has paid better than the episode does now."""
        rewards, starts = self.data.reward, np.flatnonzero(self.data.is_start)[-_FIRST_EPISODES:]
        best = max(rewards[start : start + _STRETCH].mean() for start in starts)
        return self.env.elapsed >= 2 * _STRETCH and rewards[-_STRETCH:].mean() < best

    def _starts_vary(self) -> bool:
        states = batches.as_matrix(self.data.obs)
        spread, starts = states.std(axis=0), states[self.data.is_start]
        return (
            len(starts) > 1
            and (starts.std(axis=0)[spread > 0] / spread[spread > 0]).sum() > _VARIED * (spread > 0).sum()
        )

    def _keep(self, fresh: Transitions | None, resumes: bool) -> None:
        if not fresh:
            return
        data, is_fresh = self.data + fresh if self.data else fresh, np.arange(len(self) + len(fresh)) >= len(self)
        episode, is_start = data.episode - resumes * is_fresh, data.is_start.copy()
        is_start[len(self)] = not resumes
        own = slice(self._own, None)  # a truncation in earlier data may have had any cause
        ends = episode_ends(episode[own] - episode[self._own], data.truncated[own])
        time_limit = time_limit_shown(*ends, time_limit_of(self.env))
        self.data = dataclasses.replace(data, episode=episode, is_start=is_start, time_limit=time_limit)
        if self.checkpoint is not None:
            self.data.save(self.checkpoint)
