"""Time limits, starts, tasks and exact plans in a learned env."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from helpers import fit, rng, share

import worldmodels as wm
from worldmodels.data.transitions import Description

from_arrays = wm.Transitions.from_arrays


@pytest.mark.parametrize(("limit", "length"), [(None, 100), (1000, 1000), (7, 7), (-1, None)])
def test_gym_make_sets_any_time_limit(limit, length):
    model = fit(from_arrays(obs=[0], next_obs=[0], time_limit=100), "tabular")
    env = gym.make("LearnedTransition-v0", model=model, max_episode_steps=limit)
    for each in (env, env.spec.make()) if length else (env,):
        each.reset()
        assert next((step for step in range(1, 1500) if each.step(0)[3]), None) == length
    assert wm.collect(env, 5).time_limit == length


def test_a_start_functions_keys_may_come_in_any_order():
    obs = {"a": np.array([1, 2]), "b": np.array([2, 1])}
    model = fit(from_arrays(obs=obs, next_obs=obs, time_limit=1), "tabular")
    env = wm.make_sb3_env(model, start_fn=lambda count, _: {"b": np.full(count, 2), "a": np.full(count, 1)})
    rollout = env.unwrapped.rollout
    env.reset()
    assert env.step(np.zeros(1, int))[3][0]["known"]
    assert [(key, value.item()) for key, value in rollout.obs.items()] == [("a", 1), ("b", 2)]


def test_value_iteration_reads_a_tables_odds_exactly():
    reward = np.r_[np.arange(1000) < 500, np.arange(1000) < 501]
    zeros = np.zeros(2000, int)
    data = from_arrays(obs=zeros, next_obs=zeros, action=np.arange(2000) // 1000, reward=reward, terminated=zeros + 1)
    model = fit(data, "tabular")
    for seed in range(10):
        planner = wm.ValueIteration(model, seed=seed)
        assert (planner.predict(0)[0], planner.values[0]) == (1, pytest.approx(0.501, abs=1e-12))


def test_value_iteration_reads_a_networks_odds_exactly(quick_model):
    model = quick_model("FrozenLake-v1", "density").with_task(reward_fn=lambda obs, action, next_obs: next_obs)
    first, second = (wm.ValueIteration(model, seed=seed, draws=3).values for seed in range(2))
    assert first[0] > 1
    assert first == pytest.approx(second)


def test_value_iteration_follows_the_rule_for_unknown_steps():
    space = gym.spaces.Discrete(2)
    model = fit(from_arrays(obs=[0], next_obs=[0], action=[0], reward=[-3], action_space=space), "tabular")
    assert wm.ValueIteration(model).P[0][1] == [(1.0, 0, -3.0, False)]
    assert wm.ValueIteration(model.with_task(unknown="flag")).predict(0)[0] == 1
    with pytest.raises(RuntimeError, match="no data near"):
        wm.ValueIteration(model.with_task(unknown="raise"))


def test_value_iteration_solves_a_long_chain_of_ids():
    ids = np.arange(50_000)
    steps = {"obs": ids, "next_obs": ids + 1, "action": ids % 2, "reward": np.ones(50_000), "terminated": ids == 49_999}
    model = fit(from_arrays(**steps, observation_space=gym.spaces.Discrete(50_001)))
    assert model.family == "tabular"
    planner = wm.ValueIteration(model, gamma=0.9)
    assert (planner.predict(ids)[0] == ids % 2).all()
    assert planner.values[[0, 49_999]] == pytest.approx([10, 1])
    with pytest.raises(ValueError, match="max_states=100"):
        wm.ValueIteration(model, max_states=100)


@pytest.mark.parametrize("are_ids", [True, False])
def test_ids_that_are_seen_twice_each_are_told_from_amounts(are_ids):
    walk = rng().integers(30_000, size=60_001) if are_ids else rng().gamma(3, 4000, 60_001).astype(int)
    assert isinstance(wm.Transitions.from_arrays(obs=walk).observation_space, gym.spaces.Discrete) == are_ids


def test_a_common_start_keeps_its_odds_among_many():
    starts = np.r_[np.arange(1, 20_001), np.zeros(10_000, int), np.full(300, 20_001)]
    model = fit(from_arrays(obs=starts, next_obs=starts, episode=np.arange(len(starts))), "tabular")
    drawn = model.sample_starts(20_000, rng())
    assert np.mean(drawn == 0) == share(10_000 / 30_300, 20_000)
    assert np.mean(drawn == 20_001) == share(300 / 30_300, 20_000)


@pytest.mark.parametrize("family", ["tabular", "deterministic"])
def test_an_unknown_step_costs_as_much_as_a_tasks_rarest_cost(family):
    next_obs = np.where(np.arange(30_000) == 777, 1, np.arange(30_000) % 2 * 2)
    data = from_arrays(obs=0 * next_obs, next_obs=next_obs, action=0 * next_obs, action_space=gym.spaces.Discrete(2))
    model = fit(data, family, **({} if family == "tabular" else {"steps": 5}))
    outcome = model.with_task(reward_fn=lambda obs, action, next_obs: -100.0 * (next_obs == 1)).sample([0], [1], rng())
    assert (outcome.known[0], outcome.reward[0], outcome.terminated[0]) == (False, -100, False)
    outcome = model.with_task(reward_fn=lambda obs, action, next_obs: -500.0 * action).sample([0], [1], rng())
    assert outcome.reward[0] == -500


def test_an_action_beyond_the_logged_range_is_answered_and_flagged_if_far():
    def log(most):
        obs, action = rng().normal(size=(400, 1)), np.linspace(0, most, 400)[:, None]
        return from_arrays(obs=obs, action=action, next_obs=obs + action, time_limit=10)

    model = fit(log(1), "density", steps=20)
    assert model.sample([[0.0]] * 2, [[1.014], [10.0]], rng()).known.tolist() == [True, False]
    assert "density" in str(wm.evaluate(model, log(1.014)))


def test_a_continued_table_keeps_its_starts_limit_names_and_counts():
    spaces = {"observation_space": gym.spaces.Discrete(3), "action_space": gym.spaces.Discrete(2)}
    old = from_arrays(obs=[0] * 3, next_obs=[2] * 3, action=[0] * 3, terminated=[1] * 3, time_limit=50, **spaces)
    old = dataclasses.replace(old, description=Description(obs_names=("room",), action_names=("door",)))
    model = fit(from_arrays(obs=[1], next_obs=[2], action=[1], reward=[5], **spaces), init=fit(old, "tabular"))
    experience = model.experience
    assert np.mean(model.sample_starts(4000, rng()) == 0) == share(0.75, 4000)
    assert (model.time_limit, model.description.obs_names) == (50, ("room",))
    assert (experience.transitions, experience.episodes, experience.terminations, experience.rewarded) == (4, 4, 3, 1)
    assert (experience.action_counts.tolist(), experience.action_coverage) == ([3, 1], 1)


def test_a_continued_network_keeps_the_names_and_limit_that_new_data_lacks():
    data = wm.collect("CartPole-v1", 200, seed=0)
    named = dataclasses.replace(data, description=Description(obs_names=tuple("xvaw"), action_names=("push",)))
    model = fit(dataclasses.replace(data, time_limit=None), init=fit(named, "density", steps=2), steps=2)
    assert (model.time_limit, model.description.action_names) == (500, ("push",))
