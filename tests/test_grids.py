import copy
import pickle
import subprocess
import sys
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same, check_both, rng, rollout, share
from scipy import ndimage

import worldmodels as wm
from worldmodels.evaluation.exact_dynamics import exact_return

GRIDS = ["SGANGrid1D-v0", "SGANGrid2D-v0", "SGANGrid2DObstacle-v0", "SGANGrid2DRandomBackground-v0"]


@pytest.mark.parametrize("env_id", GRIDS)
@pytest.mark.parametrize("controlled", [True, False])
@pytest.mark.parametrize("observation", ["image", "vector"])
def test_every_grid_keeps_the_contract(env_id, controlled, observation):
    env = gym.make(env_id, controlled=controlled, observation=observation)
    check_both(env)
    env.reset(seed=1)
    twins = [copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    expected = env.step(0)[0]
    for twin in twins:
        assert_same(twin.step(0)[0], expected)
    assert_same(rollout(env), rollout(env))


@pytest.mark.parametrize(
    ("env_id", "shape"), list(zip(GRIDS, [(5,), (20, 20, 1), (20, 20, 1), (20, 20, 2)], strict=True))
)
def test_default_shapes(env_id, shape):
    env = gym.make(env_id)
    assert (env.observation_space.shape, env.observation_space.dtype) == (shape, np.float32)
    assert env.spec.max_episode_steps == 100


def cell_odds(env, cell, action):
    grid = env.unwrapped
    obs = np.float32(0.5) * grid.walls.ravel()
    obs[cell] = 1
    return {
        int(outcome.next_obs.argmax()): pytest.approx(outcome.probability) for outcome in grid.outcomes(obs, action)
    }


def test_outcomes_match_the_paper():
    assert cell_odds(gym.make(GRIDS[0], controlled=False), 2, 0) == {3: 2 / 3, 1: 1 / 3}
    assert cell_odds(gym.make(GRIDS[1], observation="vector"), 12, 0) == {7: 0.8, 11: 0.1, 13: 0.1}
    assert cell_odds(gym.make(GRIDS[1], observation="vector"), 0, 0) == {0: 0.9, 1: 0.1}
    assert cell_odds(gym.make(GRIDS[2], observation="vector", dynamics="uniform"), 17, 1) == dict.fromkeys(
        [17, 16, 18, 22], 0.25
    )


def test_steps_follow_the_exact_distribution():
    data = wm.collect(gym.make(GRIDS[1], observation="vector", max_episode_steps=1), 8000, policy=lambda _: 1, seed=0)
    counts = Counter(data.next_obs.argmax(axis=1).tolist())
    assert {cell: n / 8000 for cell, n in counts.items()} == {
        21: share(0.8, 8000),
        15: share(0.1, 8000),
        20: share(0.1, 8000),
    }


def test_random_fences_leave_a_path_that_avoids_the_pit():
    env = gym.make(GRIDS[3])
    for seed in range(200):
        free = env.reset(seed=seed)[0][::4, ::4, 1] == 0
        free[4, 2] = False
        regions = ndimage.label(free)[0]
        assert regions[4, 0] == regions[4, 4] != 0


def test_chain_fences_fill_half_of_the_other_cells():
    states = gym.make(GRIDS[3], controlled=False).unwrapped.states(rng())
    assert states[:, ::4, ::4, 1].sum() / 2400 == share(0.5, 2400)


def test_ignoring_the_slip_misses_the_mark():
    env = gym.make(GRIDS[1], observation="vector")

    def shortest_path(obs):  # up first, which is the safest of the shortest paths
        row, column = divmod(int(obs.argmax()), 5)
        return 2 if column == 4 or row < 3 else 0 if row == 4 and column < 2 else 1

    naive, best, random = (exact_return(env, policy, horizon=100) for policy in (shortest_path, "optimal", "random"))
    assert (naive - random) / (best - random) < 0.95


def test_rendering():
    env = gym.make(GRIDS[2], render_mode="ansi")
    env.reset()
    assert env.render() == ".....\n.....\n..#..\n.....\nA.X.G\n"
    env = gym.make(GRIDS[2], render_mode="rgb_array")
    env.reset()
    assert env.render()[-1, 0].tolist() == [255, 255, 255]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="'russell-norvig', 'uniform'"):
        gym.make(GRIDS[1], dynamics="icy")
    with pytest.raises(ValueError, match="at least 3"):
        gym.make(GRIDS[1], size=2)
    env = gym.make(GRIDS[1]).unwrapped
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    env.reset()
    with pytest.raises(ValueError, match="outside Discrete"):
        env.step(4)


def test_import_is_light():
    code = (
        "import sys, gymnasium; gymnasium.make('worldmodels:SGANGrid2D-v0').reset(); import worldmodels.cli;"
        "print([name for name in ('torch', 'stable_baselines3', 'cv2', 'matplotlib') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_public_name_loads():
    assert all(callable(getattr(wm, name)) for name in wm.__all__)
