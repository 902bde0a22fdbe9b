import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest
from helpers import rng
from minari.data_collector import EpisodeBuffer

import worldmodels as wm

pytestmark = pytest.mark.filterwarnings("error:.*JPEG")


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def record(lengths, space, end="terminations", **options):
        episodes = [
            EpisodeBuffer(
                observations=rng().integers(0, 2, (length + 1, *space.shape)).astype(space.dtype),
                actions=np.zeros(length, np.int64),
                rewards=np.ones(length),
                **{name: (np.arange(length) == length - 1) & (name == end) for name in ("terminations", "truncations")},
            )
            for length in lengths
        ]
        with warnings.catch_warnings(action="ignore"):  # of the missing author and so on
            minari.create_dataset_from_buffers(
                "made-v0", episodes, observation_space=space, action_space=gym.spaces.Discrete(2), **options
            )
        return wm.read_minari("made-v0")

    return record


@pytest.mark.parametrize(
    ("lengths", "end", "limit"),
    [
        ([20, 51], "terminations", 500),
        ([20, 51], "truncations", 500),
        ([30, 30, 30], "truncations", 30),
        ([20, 600], "terminations", 600),
    ],
)
def test_the_time_limit_is_the_envs_unless_the_episodes_show_another(record, lengths, end, limit):
    assert record(lengths, gym.spaces.Box(-9, 9, (4,)), end, env="CartPole-v1").time_limit == limit


def test_jpeg_images_get_a_warning(record):
    with pytest.warns(UserWarning, match="lossy"):
        record([3], gym.spaces.Box(0, 255, (32, 32, 3), np.uint8))


def test_exact_images_get_none(record):
    assert record([3], gym.spaces.Box(0, 255, (32, 32, 3), np.uint8), jpeg_encoding=False).obs.max() == 1
