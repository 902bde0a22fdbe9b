import copy
import math
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3.common.env_checker import check_env as sb3_check

import worldmodels as wm
from worldmodels import families
from worldmodels.data import batches

FAMILIES = list(families.FAMILIES)
NEURAL = [name for name in FAMILIES if name != "tabular"]


def rng(seed=0):
    return np.random.default_rng(seed)


def fit(data, family="auto", **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(too few to score|not to be trusted)")
        return wm.fit(data, family, seed=0, progress=False, **options)


def share(p, draws):
    """Four standard errors: a correct sampler fails on about 1 seed in 16,000."""
    return pytest.approx(p, abs=4 * math.sqrt(p * (1 - p) / draws))


def assert_same(first, second):
    for one, other in zip(batches.leaves(first), batches.leaves(second), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def rows_of(data):
    return data.obs, data.action, data.reward, data.next_obs, data.terminated, data.truncated, data.episode


def check_both(env):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # advice on infinite bounds and picture sizes
        gymnasium_check(env.unwrapped)
        sb3_check(env.unwrapped, skip_render_check=True)


def rollout(env, seed=3, steps=60):
    return rows_of(wm.collect(env, steps, seed=seed))


def check_contract(model, env_id):
    """What every learned env promises, whatever its family."""
    env, real = wm.LearnedTransitionEnv(model), gym.make(env_id)
    assert (env.observation_space, env.action_space) == (real.observation_space, real.action_space)
    assert env.max_episode_steps == real.spec.max_episode_steps
    check_both(env)
    env.reset(seed=1)
    action = env.action_space.sample()
    twins = [copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    expected = env.step(action)[:4]
    for twin in twins:
        assert_same(twin.step(action)[:4], expected)
    assert_same(rollout(env), rollout(env))


class Counter(gym.Env):
    """Counts up from a multiple of 10 and ends at a random count. It reuses its buffer, as some real envs do."""

    metadata = {}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 1000, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, fail_at=None, failure=None):
        self.buffer, self.steps, self.fail_at, self.failure = np.zeros(1, np.float32), 0, fail_at, failure

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[0] = 10 * self.np_random.integers(10)
        return self.buffer, {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.fail_at and self.failure:
            raise self.failure
        self.buffer += np.nan if self.steps == self.fail_at else 1
        return self.buffer, float(action), bool(self.np_random.random() < 0.3 or self.buffer[0] % 10 == 8), False, {}
