import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from helpers import FAMILIES, Counter, assert_same, check_both, check_contract, fit, rng, rollout, share
from stable_baselines3 import PPO

import worldmodels as wm
from worldmodels.model.world_model import WorldModel

CASES = [(env_id, family) for env_id in ("SGANGrid2D-v0", "FrozenLake-v1") for family in FAMILIES]
CASES += [("Pendulum-v1", family) for family in ("sgan", "deterministic", "density")]


@pytest.fixture(scope="module")
def counter():
    return fit(wm.collect(gym.wrappers.TimeLimit(Counter(), 3), 3000, seed=0), "tabular")


@pytest.mark.parametrize(("env_id", "family"), CASES)
def test_every_learned_env_keeps_the_contract(quick_model, env_id, family):
    check_contract(quick_model(env_id, family), env_id)


def test_a_rollout_is_the_same_in_a_new_process(quick_model, tmp_path):
    for index, case in enumerate(CASES):
        quick_model(*case).save(tmp_path / f"{index}.wm")
    code = (
        "import sys, pathlib, gymnasium as gym, worldmodels as wm\n"
        "for path in pathlib.Path(sys.argv[1]).glob('*.wm'):\n"
        "    wm.collect(gym.make('LearnedTransition-v0', model=path), 60, seed=3).save(path.with_suffix('.wmd'))"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    for index, case in enumerate(CASES):
        there = wm.Transitions.load(tmp_path / f"{index}.wmd")
        here = rollout(wm.LearnedTransitionEnv(quick_model(*case)))
        assert_same((there.obs, there.action, there.reward, there.next_obs), here[:4])


def test_real_and_learned_envs_run_in_spawned_workers(quick_model):
    makers = [
        partial(wm.LearnedTransitionEnv, quick_model("SGANGrid2D-v0", "sgan")),
        partial(gym.make, "worldmodels:SGANGrid2D-v0"),
    ]
    workers = gym.vector.AsyncVectorEnv(makers, context="spawn")
    assert_same(rollout(workers), rollout(gym.vector.SyncVectorEnv(makers)))
    workers.close()


def test_the_shipped_env():
    check_both(gym.make("SGANGrid2DLearned-v0"))
    assert gym.make_vec("SGANGrid2DLearned-v0", 3, max_episode_steps=7).max_episode_steps == 7
    assert wm.collect(gym.make("SGANGrid2DLearned-v0", max_episode_steps=300), 5).time_limit == 300


def test_starts_limits_and_rendering(counter, quick_model):
    assert np.mean(counter.sample_starts(5000, rng()) == 30) == pytest.approx(0.1, abs=0.04)
    env = wm.LearnedTransitionEnv(counter, max_episode_steps=1, render_mode="rgb_array", render_fn=lambda obs: obs + 1)
    assert env.reset(options={"obs": [41]})[0].tolist() == [41]
    assert env.render().tolist() == [42]
    obs, _, _, truncated, info = env.step(0)
    assert (obs.tolist(), truncated, info) == ([42], True, {"known": True})
    env = wm.LearnedTransitionEnv(quick_model("SGANGrid2D-v0", "tabular"), render_mode="rgb_array")
    assert_same(np.uint8(255 * env.reset()[0]).repeat(3, axis=2), env.render())


def test_an_observation_handed_out_is_the_callers_to_change(counter):
    env = wm.LearnedTransitionVectorEnv(counter.with_task(termination_fn=lambda o, a, n: 0 * a), 2)
    obs = env.reset(options={"obs": [10]})[0]
    for expected in (11, 12):
        obs[:] = 999
        obs = env.step(np.zeros(2, int))[0]
        assert (obs == expected).all()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_vector_env_resets_as_its_mode_says(counter, mode):
    data = wm.collect(wm.LearnedTransitionVectorEnv(counter, 5, autoreset_mode=mode), 3000, seed=0)
    assert (data.next_obs == data.obs + 1).all()
    assert ((data.obs[:, 0] % 10 == 0) == data.is_start).all()
    assert (data.truncated == (data.next_obs[:, 0] % 10 == 3)).all()


def test_a_vector_step_is_one_model_call(counter, monkeypatch):
    calls, original = [], WorldModel.sample_unchecked
    monkeypatch.setattr(WorldModel, "sample_unchecked", lambda *step: calls.append(1) or original(*step))
    for env in (gym.make_vec("LearnedTransition-v0", 16, model=counter), wm.make_sb3_env(counter, 16)):
        env.reset()
        for _ in range(10):
            env.step(np.zeros(16, int))
    assert len(calls) == 20


def test_the_sb3_env_follows_sb3s_rules(counter):
    env = wm.make_sb3_env(counter, 2000, seed=0)
    before = env.reset()
    obs, reward, ended, infos = env.step(np.ones(2000, int))
    assert ended.mean() == share(0.3, 500)
    assert reward.flags.writeable
    assert (obs[ended] % 10 == 0).all()
    for row in np.flatnonzero(ended):
        assert infos[row]["terminal_observation"] == before[row] + 1
        assert (infos[row]["TimeLimit.truncated"], infos[row]["episode"]["r"]) == (False, 1)
    env.step(np.ones(2000, int))
    assert any(info["TimeLimit.truncated"] for info in env.step(np.ones(2000, int))[3])


def test_an_agent_from_the_model_loads_into_the_real_env(quick_model, tmp_path):
    PPO("MlpPolicy", wm.make_sb3_env(quick_model("Pendulum-v1", "density"), 2)).save(tmp_path / "agent")
    assert PPO.load(tmp_path / "agent", env=gym.make("Pendulum-v1")).n_envs == 1


def test_bad_use_is_named(counter):
    env = wm.LearnedTransitionEnv(counter, render_mode="rgb_array")
    with pytest.raises(gym.error.ResetNeeded, match="before step"):
        env.step(0)
    env.reset()
    for action in (2, -1, 0.5, "left", [0, 1]):
        with pytest.raises(ValueError, match="action"):
            env.step(action)
    with pytest.raises(ValueError, match="render_fn"):
        env.render()
    with pytest.raises(ValueError, match=r"options\['obs'\]"):
        env.reset(options={"obs": [1, 2]})


def test_threads_may_share_a_model(quick_model):
    model = quick_model("CartPole-v1", "density")

    def play(seed):
        return rollout(wm.LearnedTransitionEnv(model), seed, steps=2000)

    with ThreadPoolExecutor(4) as pool:
        assert_same(tuple(pool.map(play, range(4))), tuple(map(play, range(4))))
