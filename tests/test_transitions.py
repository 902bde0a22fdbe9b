import numpy as np
import pytest
from gymnasium import spaces

import worldmodels as wm

from_arrays = wm.Transitions.from_arrays


def test_spaces_are_inferred():
    data = from_arrays(obs=np.array([3, 4, 5], np.int8), next_obs=[4, 5, 7], action=[[0.5], [-1.0], [2.0]])
    assert data.observation_space == spaces.Discrete(5, start=3)
    assert data.obs.dtype == np.int64
    assert data.action_space == spaces.Box(-1, 2, (1,), np.float64)
    data = from_arrays(obs=[[0.1, 2.0]], next_obs=[[0.2, 2.0]])
    assert data.observation_space == spaces.Box(-np.inf, np.inf, (2,), np.float64)
    assert data.action_space == spaces.Discrete(1)


def test_episodes_come_from_flags_ids_and_breaks():
    data = from_arrays(obs=[0, 1, 2, 7, 8], next_obs=[1, 2, 3, 8, 9], terminated=[0, 1, 0, 0, 0])
    assert (data.episode.tolist(), data.time_limit) == ([0, 0, 1, 2, 2], 2)
    data = from_arrays(obs=[0, 5, 1, 6], next_obs=[1, 6, 2, 7], episode=["b", "a", "b", "a"])
    assert (data.obs.tolist(), data.is_start.tolist()) == ([0, 1, 5, 6], [True, False, True, False])


def test_split_keeps_episodes_whole():
    data = wm.collect("CartPole-v1", 3000, seed=0)
    rest, held_out = data.split(0.2, seed=0)
    assert len(rest) + len(held_out) == 3000
    assert len(held_out) == pytest.approx(600, abs=60)
    assert held_out.is_start.sum() == held_out.episode.max() + 1
    assert not set(map(bytes, rest.obs)) & set(map(bytes, held_out.obs))


def test_one_long_episode_splits_into_blocks_that_are_not_joined():
    data = from_arrays(obs=np.arange(1000.0), next_obs=np.arange(1000.0) + 1)
    rest, held_out = data.split(0.2, seed=0)
    assert len(held_out) == 200
    assert ((np.diff(rest.obs) == 1) == (np.diff(rest.episode) == 0)).all()


def test_adding_keeps_episodes_apart():
    data = wm.collect("Pendulum-v1", 50, seed=0)
    assert (data + data).episode.tolist() == [0] * 50 + [1] * 50
    assert "100 steps in 2 episodes" in str(data + data)
    with pytest.raises(ValueError, match="same env arguments"):
        data + wm.collect("CartPole-v1", 5)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"obs": [], "next_obs": []}, "no transitions"),
        ({"obs": [0.0, np.nan], "next_obs": [1.0, 1.0]}, "obs holds a NaN or an infinity in row 1"),
        ({"obs": [0, 1], "next_obs": [1, 2], "reward": [1.0]}, "lengths"),
        ({"obs": ["a"], "next_obs": ["b"]}, "read_table"),
        ({"obs": [0], "next_obs": [1], "terminated": [2]}, "terminated 2 is outside"),
        ({"obs": [0.5], "next_obs": [1], "observation_space": spaces.Discrete(2)}, "outside Discrete"),
    ],
)
def test_bad_arrays_are_named(arrays, message):
    with pytest.raises(ValueError, match=message):
        from_arrays(**arrays)


def masked(**changes):
    legal = np.eye(3, dtype=np.int8)[[0, 1, 2, 0]]
    arrays = {"obs": [0, 5, 1, 6], "next_obs": [1, 6, 2, 7], "action": [0, 1, 2, 0], "episode": [0, 1, 0, 1]}
    return from_arrays(**arrays | {"action_mask": legal, "next_action_mask": 1 - legal} | changes)


def test_masks_stay_with_their_rows(tmp_path):
    masked().save(tmp_path / "data")
    for data in (wm.Transitions.load(tmp_path / "data"), masked()[::-1], masked() + masked(), *masked().split(0.5)):
        assert data.action_mask.dtype == bool
        assert data.action_mask.argmax(axis=1).tolist() == data.action.tolist()
        assert (data.next_action_mask == ~data.action_mask).all()


def test_a_sum_with_unmasked_data_has_no_masks():
    with pytest.warns(UserWarning, match="sum has none"):
        assert (masked() + masked(action_mask=None, next_action_mask=None)).action_mask is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"next_action_mask": None}, "Pass both"),
        ({"action_mask": np.ones((4, 2))}, "action_mask does not have the shape"),
        ({"action": [0.5, 1, 2, 0]}, "Discrete or MultiDiscrete"),
    ],
)
def test_bad_masks_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        masked(**changes)


@pytest.mark.parametrize("action", [[0.5, 1.5], [0.5, 1.5, 9.0], [0.5, 1.5, np.nan]])
def test_without_next_obs_the_next_row_is_used(action):
    data = from_arrays(obs={"x": [3, 4, 6]}, action=action)
    assert (data.obs["x"].tolist(), data.next_obs["x"].tolist(), data.action.tolist()) == ([3, 4], [4, 6], [0.5, 1.5])


def test_the_next_row_stays_inside_its_episode():
    legal = np.eye(2)[[0, 1, 1, 0]]
    data = from_arrays(obs=[0, 5, 1, 6], action=[0, 1, 1, 0], episode=list("abab"), action_mask=legal)
    assert (data.obs.tolist(), data.next_obs.tolist(), data.is_start.all()) == ([0, 5], [1, 6], True)
    assert data.next_action_mask.argmax(axis=1).tolist() == [1, 0]


def test_a_time_limit_of_minus_one_is_none():
    assert from_arrays(obs=[0, 1], next_obs=[1, 2], time_limit=-1).time_limit is None
    assert from_arrays(obs=[0, 1], time_limit=-1).time_limit is None


def test_an_idle_log_adds_to_a_driven_one():
    idle, driven = from_arrays(obs=[0.0, 1], action=[0]), from_arrays(obs=[0.0, 1, 2], action=[1, 2])
    assert (idle + driven).action_space == (driven + idle).action_space == spaces.Discrete(3)


def test_a_sum_has_spaces_that_hold_both():
    def within(low, high, action):
        return from_arrays(obs=[[low], [high]], action=action, observation_space=spaces.Box(low, high, (1,)))

    both = within(0, 1, [0]) + within(-2, 5, [[0.5]]) + within(0, 1, [[1.5]])
    assert (both.observation_space, both.action_space) == (spaces.Box(-2, 5, (1,)), spaces.Box(0, 1.5, (1,), float))
