"""Memory: when it is chosen, how well it does, and that it reaches every user of a model."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same, check_both, fit, rng, rollout
from stable_baselines3 import PPO

import worldmodels as wm
from worldmodels.benchmarks import plants
from worldmodels.benchmarks.hidden_worlds import LateAction, NoisyChain, PDController, cartpole_positions, pushed_mass

WORLD = LateAction(delay=2, pole=0.7, noise=0.05, sensor=0.1)


@pytest.fixture(scope="module")
def late():
    return fit(WORLD.log(3000, 0), steps=300)


def test_memory_is_chosen_and_comes_near_the_kalman_filter(late):
    assert "it has a memory, since the past explains" in late.reason
    test = WORLD.log(1500, 1)
    origins = np.arange(50, 1490, 12)
    draws = np.array([plants.forecast_at(late, test, origin, 5)[:, -1] for origin in origins])
    exact, spread = WORLD.kalman_forecast(test, origins, 5)
    assert np.std(draws.mean(axis=1) - exact) < 0.25 * spread
    assert draws.std(axis=1).mean() == pytest.approx(spread, rel=0.2)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1", "Pendulum-v1", "Blackjack-v1"])
def test_a_world_that_shows_its_state_gets_the_model_that_it_would_without_the_test(env_id):
    data, options = wm.collect(env_id, 2000, seed=0), {} if env_id == "FrozenLake-v1" else {"steps": 100}
    auto, without = (fit(data, memory=memory, **options) for memory in ("auto", False))
    assert auto.memory is None
    assert_same(auto.sample(data.obs, data.action, rng()), without.sample(data.obs, data.action, rng()))


def test_symbols_are_predicted_nearly_as_well_as_by_the_exact_filter():
    world = NoisyChain()
    model, test = fit(world.log(8000, 0), steps=400), world.log(2000, 1)
    assert wm.evaluate(model, test).log_likelihood > world.log_likelihood(test) - 0.015
    assert model.log_prob(test.obs, test.action, test.next_obs).mean() < world.log_likelihood(test) - 0.02


@pytest.mark.slow
@pytest.mark.parametrize("family", ["density", "sgan"])
def test_two_modes_survive_behind_a_hidden_speed(family):
    r, position, speed, rows = rng(), 0.0, 0.0, []
    for _ in range(5000):
        rows.append((position, action := r.uniform(-1, 1)))
        speed = 0.8 * speed + action
        position = 0.5 * position + speed + (r.random() < 0.3) + 0.03 * r.normal()
    obs, action = np.array(rows).T[..., None]
    data = wm.Transitions.from_arrays(obs=obs, action=action)
    draws = fit(data, family, steps=1200).forecast(data[:200], data.action[200:201], draws=2000, seed=0).obs.ravel()
    draws -= np.median(draws)
    assert np.mean(draws > 0.7) == pytest.approx(0.3, abs=0.07)
    assert np.mean((draws > 0.3) & (draws < 0.7)) < 0.05


def test_envs_carry_the_memory_through_copies_pickles_and_files(late, tmp_path):
    env, action = wm.LearnedTransitionEnv(late), np.float64([0.9])
    check_both(env)
    env.reset(seed=0)
    for _ in range(3):
        env.step(action)
    twins = [copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    expected = env.step(action)[:4]
    for twin in twins:
        assert_same(twin.step(action)[:4], expected)
    late.save(tmp_path / "model")
    assert_same(rollout(wm.LearnedTransitionEnv(tmp_path / "model")), rollout(env))


@pytest.mark.parametrize("face", [wm.LearnedTransitionVectorEnv, wm.make_sb3_env])
def test_an_action_arrives_late_in_each_episode_and_never_in_the_next(late, face):
    env, means = face(late, 400, max_episode_steps=5), []
    env.reset()
    for step in range(10):
        means.append(env.step(np.full((400, 1), 0.9 * (step in (0, 4))))[0].mean())
    assert means[2] - means[1] == pytest.approx(0.45, abs=0.15)
    assert np.abs(means[5:]).max() < 0.3


def test_mpc_uses_the_memory_whether_or_not_its_state_is_passed_back(late):
    task = late.with_task(reward_fn=lambda obs, action, next_obs: -np.abs(next_obs[:, 0] - 0.8))
    for passes_state in (True, False):
        env = wm.LearnedTransitionEnv(task)
        planner = wm.MPC(task, horizon=8, outcomes=4, seed=0)
        state = None
        levels = []
        obs, _ = env.reset(seed=0)
        for _ in range(40):
            action, state = planner.predict(obs, state if passes_state else None)
            levels.append((obs := env.step(action)[0])[0])
        assert np.mean(levels[10:]) == pytest.approx(0.8, abs=0.12)
    assert wm.estimate_return(planner, task, episodes=2, max_episode_steps=3).length == 3


def test_evaluate_gives_the_free_run_beside_a_linear_model(late):
    test = WORLD.log(3000, 1)
    report, blind = wm.evaluate(late, test), wm.evaluate(fit(WORLD.log(3000, 0), memory=False, steps=300), test)
    assert report.free_run[10].error < 1.15 * report.free_run[10].linear < blind.free_run[10].error
    assert np.mean([run.covered for run in report.free_run.values()]) == pytest.approx(0.9, abs=0.05)
    assert report.warnings == ["no rewarded steps in the training data; collect with a better policy, or use with_task"]
    assert "a linear model with lags forecasts" in str(blind)


def test_a_continued_model_keeps_its_memory(late):
    model = fit(WORLD.log(1000, 2), init=late, steps=100)
    assert wm.evaluate(model, WORLD.log(1000, 1)).free_run[5].error < 0.18


def test_memory_that_cannot_be_had_is_refused():
    pictures, lake = wm.collect("SGANGrid2D-v0", 100, seed=0), wm.collect("FrozenLake-v1", 300, seed=0)
    for data, family, memory, message in (
        (pictures, "auto", True, "no pictures"),
        (lake, "tabular", True, "a table"),
        (lake[::2], "density", True, "follow another"),
        (lake, "auto", "yes", "'auto', True or False"),
    ):
        with pytest.raises(ValueError, match=message):
            fit(data, family, memory=memory)


@pytest.mark.slow
def test_a_pd_controller_balances_an_imagined_pole_that_shows_only_positions():
    env = cartpole_positions()
    model = fit(wm.collect(env, 10_000, seed=0), steps=1200)
    result = wm.compare(PDController(), model, env, episodes=10)
    assert result.real.mean == 500
    assert result.imagined.mean > 400


def test_dyna_runs_on_a_model_with_memory():
    env, options = gym.wrappers.TimeLimit(cartpole_positions(), 100), {"memory": True, "steps": 5}
    earlier = wm.collect(env, 300, seed=0)
    result = wm.dyna(
        PPO, env, real_steps=350, data=earlier, imagined_steps=1, model_options=options, seed=0, progress=False
    )
    assert result.model.memory is not None
    assert len(result.data) == 350


@pytest.mark.slow
def test_a_rounded_position_is_forecast_far_beyond_the_logged_range():
    model, test = fit(pushed_mass(10_000, 0), steps=800), pushed_mass(3000, 1)
    moved = wm.Transitions.from_arrays(obs=test.obs + 5, action=test.action)  # the log spans a few decimetres
    result = model.forecast(moved[:100], moved.action[100:], draws=40, seed=0)
    np.testing.assert_allclose(result.obs / 5e-5, np.rint(result.obs / 5e-5), atol=1e-6)
    assert np.abs(result.mean - moved.next_obs[100:]).max() < 0.05 * np.ptp(test.obs)


@pytest.mark.slow
def test_a_cue_is_remembered_until_it_decides_the_reward():
    cue, choice = np.repeat(rng().choice([-1, 1], 300), 4), rng(1).integers(2, size=1200)
    clock = np.tile(np.arange(4), 300)
    data = wm.Transitions.from_arrays(
        obs=np.c_[cue * (clock == 0), clock],
        next_obs=np.c_[0 * cue, clock + 1],
        action=choice,
        reward=(clock == 3) & (choice == (cue > 0)),
        terminated=clock == 3,
    )
    model = fit(data, steps=400)
    paid = [model.forecast(np.array([sign, 0]), [0, 0, 0, 1], seed=0).reward[:, 3].mean() for sign in (-1, 1)]
    assert paid[1] - paid[0] > 0.25  # 0 without memory, and 1 in truth; some members of the ensemble miss the cue
