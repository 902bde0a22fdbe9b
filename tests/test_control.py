import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same, fit, rng

import worldmodels as wm
from worldmodels.benchmarks import planners
from worldmodels.evaluation.exact_dynamics import exact_return
from worldmodels.model.step_cost import StepCost


@pytest.fixture(scope="module")
def gamble():
    """From 0, action 0 pays 1 for sure. Action 1 usually pays 2 and sometimes -20. Action 2 ends, before a jackpot."""
    rows = [(0, 0, 1, 3, True)] * 10 + [(0, 1, 2, 3, True)] * 8 + [(0, 1, -20, 3, True)] * 2
    rows += [(0, 2, 0, 1, True), *((1, action, 100, 1, False) for action in range(3))]
    names = ("obs", "action", "reward", "next_obs", "terminated")
    return fit(wm.Transitions.from_arrays(**dict(zip(names, np.array(rows).T, strict=True))), "tabular")


@pytest.mark.parametrize("planner", [wm.ValueIteration, wm.MPC])
def test_planners_average_outcomes_and_count_nothing_after_an_end(gamble, planner):
    assert np.mean(planner(gamble, seed=0).predict(np.zeros(30, int))[0] == 0) > 0.9
    keen = gamble.with_task(reward_fn=lambda obs, action, next_obs: action == 1)
    assert planner(keen, seed=0).predict(0) == (1, None)


def test_value_iteration_finds_the_optimum_among_pictures():
    env = gym.make("SGANGrid2D-v0")
    planner = wm.ValueIteration(fit(wm.collect(env, 30_000, seed=0), "tabular"), seed=0)
    assert len(planner.mdp.states) == 25
    assert exact_return(env, lambda obs: planner.predict(obs)[0], horizon=100) > 0.79  # the optimum is 0.807


def test_values_and_the_toy_text_table_of_a_lake_without_slip():
    env = gym.make("FrozenLake-v1", is_slippery=False)
    planner = wm.ValueIteration(fit(wm.collect(env, 20_000, seed=0), "tabular"), gamma=0.5)
    assert planner.values[0] == pytest.approx(0.5**5)
    assert planner.P == env.unwrapped.P


def test_value_iteration_plans_again_for_a_state_off_the_starts_paths():
    data = wm.Transitions.from_arrays(
        obs=[0, 0, 1, 1], next_obs=[0, 0, 1, 1], action=[0, 1, 0, 1], reward=[1, 0, 0, 1], episode=[0] * 4
    )
    planner = wm.ValueIteration(fit(data, "tabular"))
    assert (len(planner.mdp.states), planner.predict([0, 1])[0].tolist()) == (1, [0, 1])


def test_value_iteration_refuses_what_it_cannot_list(quick_model):
    with pytest.raises(ValueError, match=r"continuous, or more than max_states=200,000.*MPC"):
        wm.ValueIteration(quick_model("CartPole-v1", "density"))
    with pytest.raises(ValueError, match=r"distinct actions.*MPC"):
        wm.ValueIteration(quick_model("Pendulum-v1", "density"))


def test_mpc_leaves_an_envs_state_and_stream_alone(quick_model):
    model = quick_model("Pendulum-v1", "density")
    env, twin = wm.LearnedTransitionEnv(model), wm.LearnedTransitionEnv(model)
    obs, _ = env.reset(seed=0)
    twin.reset(seed=0)
    action, _ = wm.MPC(model, seed=0).predict(obs)
    assert env.action_space.contains(action)
    assert_same(wm.MPC(model, seed=0).predict(obs)[0], action)
    assert_same(env.step(action)[0], twin.step(action)[0])


@pytest.mark.slow
def test_mpc_swings_the_real_pendulum_up():
    assert planners.mpc("Pendulum-v1", 3, seed=0)["real return"] > -350  # random play scores about -1,200


def test_a_visited_start_function_is_used(gamble):
    assert wm.make_sb3_env(gamble, 3, start_fn=lambda count, _: rng().integers(1, 2, count)).reset().tolist() == [
        1,
        1,
        1,
    ]


def test_value_iteration_lists_a_networks_odds_where_it_has_no_table(quick_model, monkeypatch):
    model = quick_model("FrozenLake-v1", "density")
    monkeypatch.setitem(vars(model.dynamics), "table", None)
    first, second = (wm.ValueIteration(model, seed=seed, draws=3).P[0][0] for seed in range(2))
    assert first == second
    drawn = model.sample(np.zeros(20_000, int), np.zeros(20_000, int), rng()).next_obs
    assert sum(p for p, state, *_ in first if state == 4) == pytest.approx(np.mean(drawn == 4), abs=0.015)


def test_mpc_shrinks_for_a_dear_model_and_keeps_the_sizes_that_it_is_given(quick_model, monkeypatch):
    model = quick_model("Pendulum-v1", "density")
    assert (wm.MPC(model).horizon, wm.MPC(model).plans) == (20, 64)
    monkeypatch.setattr(type(model), "step_cost", cost := StepCost(call=2000, row=50))
    small, fixed = wm.MPC(model), wm.MPC(model, horizon=30, plans=200)
    assert 20_000 < small.rounds * small.horizon * cost.of(small.plans * small.outcomes) < 50_000
    assert (fixed.horizon, fixed.plans) == (30, 200)
