"""Dyna's real steps: how they are spent, and how they are kept."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.collect import collect
from worldmodels.data.time_limits import episode_ends, time_limit_of, time_limit_shown
from worldmodels.data.transitions import Transitions

_LEAST_EPISODES = 5  # in a round that cuts them short
_VARIED = 0.5  # the spread of the starts, over that of all states


class RealSteps:
    """The real data, on disk as well if there is a checkpoint."""

    def __init__(self, data: Any, checkpoint: str | Path | None) -> None:
        self.data, self.checkpoint = data, checkpoint
        self.time_limit: int | None = None  # once an episode has shown it

    def __len__(self) -> int:
        return 0 if self.data is None else len(self.data)

    def extend(self, env: gym.Env, count: int, policy: Any, seed: int, *, whole_episodes: bool) -> float | None:
        """Take `count` more steps. Returns the mean return of the episodes that ran their course, if any did.

        Where starts differ widely, one long episode tries the agent from one of them, and a shortcut that only the
        model has goes unnoticed. So unless `whole_episodes` is set, the steps go to several short ones.
        """
        limit, length = self.time_limit or time_limit_of(env), math.ceil(count / _LEAST_EPISODES)
        cut = not whole_episodes and length < (limit or math.inf) and self._starts_may_vary()
        try:
            fresh = collect(
                gym.wrappers.TimeLimit(env, length) if cut else env, count, policy=policy, seed=seed, progress=False
            )
        except (Exception, KeyboardInterrupt) as error:
            self._keep(getattr(error, "partial", None), limit)
            raise
        lengths, truncated = episode_ends(fresh.episode, fresh.truncated)
        truncated &= ~(cut & (lengths == length))
        self.time_limit = time_limit_shown(lengths, truncated, self.time_limit)
        self._keep(fresh, self.time_limit or limit)
        ended = truncated | (np.bincount(fresh.episode, fresh.terminated) > 0)
        return float(np.bincount(fresh.episode, fresh.reward)[ended].mean()) if ended.any() else None

    def _starts_may_vary(self) -> bool:
        if not self.data or self.data.is_start.sum() < 2:
            return True
        states = batches.as_matrix(self.data.obs)
        spread = states.std(axis=0)
        shares = states[self.data.is_start].std(axis=0)[spread > 0] / spread[spread > 0]
        return bool(shares.sum() > _VARIED * len(shares))

    def _keep(self, fresh: Transitions | None, time_limit: int | None) -> None:
        if fresh:
            fresh = dataclasses.replace(fresh, time_limit=time_limit)
            self.data = self.data + fresh if self.data else fresh
            if self.time_limit:  # earlier rounds knew only the declared one
                self.data = dataclasses.replace(self.data, time_limit=self.time_limit)
            if self.checkpoint is not None:
                self.data.save(self.checkpoint)
