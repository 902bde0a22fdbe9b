"""Every space under every family."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import FAMILIES, assert_same, fit, rng, rows_of
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from stable_baselines3 import PPO

import worldmodels as wm
from worldmodels.data import batches
from worldmodels.data.policies import random_actions
from worldmodels.data.spaces import leaf_spaces, single
from worldmodels.families.tabular import is_countable

SHAPES = st.sampled_from([(), (1,), (3,), (2, 2), (2, 3, 2)])
LEAVES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.sampled_from([spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[-1, 0], [5, 0]])]),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 4, (2, 2)])),
    st.builds(spaces.Box, st.just(0), st.just(1), SHAPES, st.just(np.bool_)),
    st.builds(
        spaces.Box, st.just(1), st.sampled_from([3, 120]), SHAPES, st.sampled_from([np.uint8, np.int16, np.int64])
    ),
    st.builds(
        spaces.Box,
        st.sampled_from([-1, -np.inf]),
        st.sampled_from([2, np.inf]),
        SHAPES,
        st.sampled_from([np.float16, np.float32, np.float64]),
    ),
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple),
        st.lists(inner, min_size=1, max_size=2).map(lambda parts: spaces.Dict(list(zip("za", parts, strict=False)))),
    ),
    max_leaves=3,
)
SEEDED = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}


def random_data(observation_space, action_space, rows=120):
    source = rng()
    frames = random_actions(observation_space, rows + 1, source)
    return wm.Transitions.from_arrays(
        obs=batches.take(frames, slice(-1)),
        next_obs=batches.take(frames, slice(1, None)),
        action=random_actions(action_space, rows, source),
        reward=source.integers(-1, 2, rows),
        terminated=source.random(rows) < 0.1,
        observation_space=observation_space,
        action_space=action_space,
    )


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=14, **SEEDED)
@given(observation_space=SPACES, action_space=SPACES)
def test_a_model_stays_in_its_spaces_and_survives_its_file(tmp_path, family, observation_space, action_space):
    data = random_data(observation_space, action_space)
    if family == "tabular" and not is_countable(data):
        with pytest.raises(ValueError, match="DiscretizeObservation"):
            fit(data, family)
        return
    model = fit(data, family, **({} if family == "tabular" else {"steps": 2}))
    outcome = model.sample(data.obs, data.action, rng())
    assert all(observation_space.contains(single(observation_space, outcome.next_obs, row)) for row in range(len(data)))
    assert [leaf.dtype for leaf in batches.leaves(outcome.next_obs)] == [
        leaf.dtype for leaf in batches.leaves(data.obs)
    ]
    assert set(outcome.reward) <= {-1, 0, 1}
    assert outcome.known.all()

    model.save(tmp_path / "model")
    loaded = wm.load_model(tmp_path / "model")
    assert (loaded.observation_space, loaded.action_space) == (observation_space, action_space)
    assert_same(tuple(loaded.sample(data.obs, data.action, rng())), tuple(outcome))


@settings(max_examples=40, **SEEDED)
@given(observation_space=SPACES, action_space=SPACES)
def test_a_data_set_survives_its_file(tmp_path, observation_space, action_space):
    data = random_data(observation_space, action_space)[::2] + random_data(observation_space, action_space)
    data.save(tmp_path / "data")
    loaded = wm.Transitions.load(tmp_path / "data")
    assert_same(rows_of(loaded), rows_of(data))
    assert leaf_spaces(loaded.observation_space) == leaf_spaces(observation_space)
    assert list(leaf_spaces(loaded.action_space)) == list(leaf_spaces(action_space))


@settings(max_examples=15, **SEEDED)
@given(observation_space=SPACES, action_space=SPACES)
def test_ppo_trains_on_any_space_and_then_acts_on_raw_observations(observation_space, action_space):
    data = random_data(observation_space, action_space)
    model = fit(data, "deterministic", steps=1)
    env = wm.make_sb3_env(model, 2)
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    agent = PPO(policy, env, n_steps=16, batch_size=32, n_epochs=1, seed=0).learn(32)
    action, _ = wm.RawAgent(agent, model).predict(single(observation_space, data.obs))
    assert action_space.contains(action)
    assert wm.compare(agent, model, wm.LearnedTransitionEnv(model), episodes=2).real_length >= 1
