import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import Counter, assert_same, rows_of, share

import worldmodels as wm


def assert_all_real(data, steps):
    assert len(data) == steps
    assert (data.next_obs == data.obs + 1).all()
    assert (data.reward == data.action).all()
    assert ((data.obs[:, 0] % 10 == 0) == data.is_start).all()
    assert data.is_start[1:][data.terminated[:-1]].all()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("copy", [True, False])
def test_no_transition_crosses_a_reset_in_a_vector_env(mode, copy):
    def make():
        env = gym.wrappers.TimeLimit(Counter(), 4)
        return gym.wrappers.TransformObservation(env, np.copy, None) if mode is AutoresetMode.SAME_STEP else env

    env = SyncVectorEnv([make] * 3, copy=copy, autoreset_mode=mode)
    SyncVectorEnv([Counter])  # shares the class's metadata, and overwrites the mode in it
    data = wm.collect(env, 500, seed=0)
    assert_all_real(data, 500)
    assert data.time_limit == 4


def test_final_observations_that_a_reset_overwrote_are_refused():
    with pytest.raises(ValueError, match="reuses its buffer"):
        wm.collect(SyncVectorEnv([Counter] * 3, autoreset_mode=AutoresetMode.SAME_STEP), 500, seed=0)


@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.Autoreset])
def test_no_transition_crosses_a_reset_in_a_single_env(wrap):
    data = wm.collect(wrap(Counter()), 500, seed=0)
    assert_all_real(data, 500)
    assert data.time_limit is None


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_an_overridden_time_limit_is_found(mode):
    env = gym.make_vec("CartPole-v1", 2, vectorization_mode=mode, max_episode_steps=7)
    assert wm.collect(env, 30, seed=0).time_limit == 7


def test_the_env_and_the_actions_draw_from_different_streams():
    class Coin(Counter):
        def reset(self, *, seed=None, options=None):
            gym.Env.reset(self, seed=seed)
            return self.buffer, {}

        def step(self, action):
            return self.buffer, float(self.np_random.integers(2)), False, False, {}

    data = wm.collect(Coin(), 2000, seed=0)
    assert np.mean(data.reward == data.action) == share(0.5, 2000)


def test_a_seed_fixes_the_data():
    first, again, other = (wm.collect("Blackjack-v1", 200, seed=seed) for seed in (1, 1, 2))
    assert_same(rows_of(first), rows_of(again))
    assert (first.reward != other.reward).any()


def test_both_kinds_of_policy_drive_frozenlake():
    class Agent:
        def predict(self, obs, deterministic):
            return np.full(len(obs), 2), None

    for policy in (Agent(), lambda obs: np.array(2)):
        assert (wm.collect("FrozenLake-v1", 50, policy=policy).action == 2).all()


@pytest.mark.parametrize("failure", [RuntimeError("the rig broke"), KeyboardInterrupt()])
def test_a_failure_keeps_the_steps_so_far(failure):
    with pytest.raises(type(failure)) as caught:
        wm.collect(Counter(fail_at=301, failure=failure), 1000, seed=0)
    assert_all_real(caught.value.partial, 300)


def test_a_nan_names_its_step_and_keeps_those_before():
    with pytest.raises(ValueError, match="NaN or an infinity at step 301") as caught:
        wm.collect(Counter(fail_at=301), 1000, seed=0)
    assert_all_real(caught.value.partial, 300)


@pytest.mark.parametrize(
    "space",
    [gym.spaces.Text(5), gym.spaces.Sequence(gym.spaces.Discrete(2)), gym.spaces.Graph(gym.spaces.Discrete(2), None)],
)
def test_a_space_of_no_fixed_shape_names_the_wrapper(space):
    env = Counter()
    env.observation_space = gym.spaces.Dict({"mission": space})
    with pytest.raises(TypeError, match=r"obs\['mission'\].*FilterObservation"):
        wm.collect(env, 10)


def test_bad_arguments():
    with pytest.raises(ValueError, match="at least 1"):
        wm.collect("CartPole-v1", 0)
    with pytest.raises(ValueError, match="policy's action 5 is outside Discrete"):
        wm.collect("CartPole-v1", 5, policy=lambda obs: 5)
