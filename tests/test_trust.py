"""A model must say when it is wrong, and keep quiet when it is right."""

import dataclasses
import warnings

import gymnasium as gym
import numpy as np
import pytest
from helpers import fit, rng

import worldmodels as wm
from worldmodels.benchmarks import trust
from worldmodels.evaluation.diagnosis import ModelWarning


@pytest.fixture(scope="module")
def pole():
    return fit(wm.collect("CartPole-v1", 3000, seed=0), steps=400)


@pytest.fixture(scope="module")
def lake():
    return fit(wm.collect("FrozenLake-v1", 30_000, seed=0), "tabular")


def balance(obs):
    return int(obs[2] + 0.3 * obs[3] > 0)


def test_a_right_model_passes_on_any_env(pole):
    report = wm.evaluate(pole, "CartPole-v1")
    assert report.warnings == []
    assert max(report.step_test.auc, report.path_test.auc) < 0.57


def test_the_policy_decides_which_steps_are_played(lake):
    assert wm.evaluate(lake, "FrozenLake-v1", policy=lambda obs: 3, steps=300).reward_error.baseline == 0
    with pytest.raises(ValueError, match="how to play an env"):
        wm.evaluate(lake, wm.collect("FrozenLake-v1", 10), policy=lambda obs: 3)


def test_actions_that_answer_to_the_state_are_not_replayed(pole):
    assert wm.evaluate(pole, wm.collect("CartPole-v1", 2000, policy=balance, seed=0)).path_test is None
    assert wm.evaluate(pole, "CartPole-v1", policy=balance, steps=2000).path_test is not None


def test_the_column_that_gives_a_model_away_is_named():
    def log(spread):
        obs = rng().normal(size=(2001, 3)) * [1, spread, 1]
        return wm.Transitions.from_arrays(obs=obs[:-1].clip(-1, 1), next_obs=obs[1:])

    (warning,) = (text for text in wm.evaluate(fit(log(1), steps=100), log(4)).warnings if "real steps" in text)
    assert "by obs[1];" in warning


def test_fit_and_estimate_return_warn_of_hidden_state():
    env = gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda obs: obs[[0, 2]], gym.spaces.Box(-5, 5, (2,))
    )
    with pytest.warns(ModelWarning, match="does not hold the whole state"):
        model = wm.fit(wm.collect(env, 3000, seed=0), steps=300, memory=False, seed=0, progress=False)
    assert "whole state" in wm.estimate_return(None, model).warnings[0]


def test_fit_warns_of_a_model_that_loses_to_stillness_and_not_of_a_good_one():
    data = wm.collect("FrozenLake-v1", 3000, seed=0)
    with pytest.warns(ModelWarning, match="real steps from imagined|no better than 'nothing changes'"):
        wm.fit(data, "deterministic", steps=100, seed=0, progress=False)
    with warnings.catch_warnings(action="error"):
        wm.fit(data, "tabular")


def test_the_logging_policy_gets_a_narrow_interval_that_holds_the_truth(pole):
    estimate = wm.estimate_return(None, pole)
    assert estimate.warnings == []
    assert estimate.low < 22.2 < estimate.high < estimate.low + 10
    assert "should lie in this interval" in str(estimate)


def test_less_data_gives_a_wider_interval():
    few, many = (fit(wm.collect("Blackjack-v1", steps, seed=0), "tabular") for steps in (3000, 60_000))
    narrow, wide = (wm.estimate_return(None, model, episodes=20_000) for model in (many, few))
    assert wide.high - wide.low > 2 * (narrow.high - narrow.low)


def test_a_reward_too_rare_to_show_in_the_rollouts_is_still_inside_the_interval(lake):
    estimates = [wm.estimate_return(None, lake, episodes=20, seed=seed) for seed in range(4)]
    assert min(estimate.mean for estimate in estimates) == 0
    assert all(estimate.low < 0.014 < estimate.high for estimate in estimates)


def test_a_policy_far_from_the_data_is_warned_of(pole):
    estimate = wm.estimate_return(balance, pole, episodes=10)
    assert "collect some episodes with this policy" in estimate.warnings[0]
    assert estimate.to_dict()["warnings"] == estimate.warnings


def test_compare_gives_a_verdict_and_a_corrupted_model_gives_itself_away(lake):
    assert "agree" in wm.compare(wm.ValueIteration(lake), lake, "FrozenLake-v1").verdict
    sure_footed = fit(wm.collect(gym.make("FrozenLake-v1", is_slippery=False), 10_000, seed=0), "tabular")
    corrupted = dataclasses.replace(lake, dynamics=sure_footed.dynamics)
    result = wm.compare(wm.ValueIteration(corrupted), corrupted, "FrozenLake-v1")
    assert "wrong about this policy: it promises 0.9" in str(result)
    assert "tells real steps from imagined" in result.warnings[0]
    assert any("L1 of over" in text for text in wm.evaluate(corrupted, "FrozenLake-v1").warnings)


def test_a_point_off_the_datas_surface_is_unknown(quick_model):
    model = quick_model("Pendulum-v1", "density")
    assert model.sample([[0.6, 0.8, 0], [0, 0, 0]], [[0.0], [0.0]], rng()).known.tolist() == [True, False]


def test_the_posterior_is_wide_where_the_data_is_thin():
    obs = np.r_[rng().uniform(0, 1, 2000), 3.0][:, None]
    model = fit(
        wm.Transitions.from_arrays(obs=obs, next_obs=np.sin(3 * obs) + rng(1).normal(0, 0.1, obs.shape)), steps=300
    )
    step, stream = (np.array([[0.5], [2.0]]), np.zeros(2, int)), rng()
    drawn = [model.dynamics.resampled(stream).sample(*step, rng()).next_obs[:, 0] for _ in range(8)]
    inside, outside = np.std(drawn, axis=0)
    assert outside > 3 * inside > 0
    assert (model.dynamics.novelty(*step) > 1).tolist() == [False, True]


def test_false_alarms_are_rare_from_little_data():
    assert trust.false_alarms(1000, seed=2)["held-out steps flagged in 10,000"] <= 10
