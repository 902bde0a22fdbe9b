"""The dynamics of a wrapped env, as its played steps show them."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.collect import collect
from worldmodels.envs.grid import ExactOutcome

_MOST_STEPS, _MOST_BYTES = 300_000, 1 << 27
_LEAST_VISITS = 100  # below this, chance alone adds over 0.1 to the L1 of a pair
_SIGMAS = 5


class Played:
    """The outcomes of each (state, action) under random play."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        self.steps = min(_MOST_STEPS, _MOST_BYTES // np.asarray(env.reset(seed=seed)[0]).nbytes)
        data = collect(env, self.steps, seed=seed, progress=False)
        keys, next_keys = batches.row_keys(data.obs), batches.row_keys(data.next_obs)
        self._obs = dict(zip(keys, data.obs, strict=True)) | dict(zip(next_keys, data.next_obs, strict=True))
        self._dtype = data.obs.dtype
        self._counts: dict[tuple[bytes, int], Counter[tuple[bytes, float, bool]]] = defaultdict(Counter)
        outcomes = zip(next_keys, data.reward.tolist(), data.terminated.tolist(), strict=True)
        for key, action, outcome in zip(keys, data.action.tolist(), outcomes, strict=True):
            self._counts[key, action][outcome] += 1

    def agrees_with(self, outcomes: Callable[[Any, int], list[ExactOutcome]]) -> bool:
        """Whether every step was possible under `outcomes`, and Pearson's statistic over all pairs is ordinary."""
        excess = variance = 0.0
        for (key, action), counts in self._counts.items():
            claimed: dict[tuple[bytes, float, bool], float] = defaultdict(float)
            for probability, next_obs, reward, terminated in outcomes(self._obs[key], action):
                claimed[self._key(next_obs), reward, terminated] += probability
            if not counts.keys() <= claimed.keys():
                return False
            n, k = counts.total(), len(claimed)
            excess += sum((counts[outcome] - n * p) ** 2 / (n * p) for outcome, p in claimed.items()) - (k - 1)
            # This mean and variance are exact for any n (Haldane 1937), so rare pairs raise no false alarm.
            variance += 2 * (k - 1) + (sum(1 / p for p in claimed.values()) - k * k - 2 * k + 2) / n
        return bool(excess <= _SIGMAS * max(variance, 1.0) ** 0.5)

    def observations(self) -> np.ndarray:
        return np.stack(list(self._obs.values()))

    def is_measured(self, obs: Any, action: int) -> bool:
        return self._counts.get((self._key(obs), action), Counter()).total() >= _LEAST_VISITS

    def outcomes(self, obs: Any, action: int) -> list[ExactOutcome]:
        counts = self._counts[self._key(obs), action]
        total = counts.total()
        return [ExactOutcome(n / total, self._obs[key], reward, end) for (key, reward, end), n in counts.items()]

    def _key(self, obs: Any) -> bytes:
        return batches.row_keys(np.asarray(obs, self._dtype)[None])[0]
