import gymnasium as gym
import numpy as np
import pytest
from helpers import Counter, assert_same, fit, rng, rows_of
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.logger import configure

import worldmodels as wm
from worldmodels.benchmarks import control
from worldmodels.evaluation.exact_dynamics import exact_return

QUICK = {"imagined_steps": 128, "model_options": {"steps": 5}, "seed": 0, "progress": False}
SMALL_PPO = {"n_steps": 2, "batch_size": 64}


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
    assert control.mpc("Pendulum-v1", 3, seed=0)["real return"] > -350  # random play scores about -1,200


@pytest.mark.parametrize(
    ("algorithm", "env_id", "options"),
    [
        (PPO, "Blackjack-v1", SMALL_PPO),
        (DQN, "CartPole-v1", {"learning_starts": 64}),
        (SAC, "Pendulum-v1", {"learning_starts": 64}),
    ],
)
def test_dyna_keeps_its_budget_and_logs_through_sb3(algorithm, env_id, options, tmp_path):
    taken = []
    env = gym.wrappers.TransformReward(gym.make(env_id, max_episode_steps=10), lambda reward: taken.append(1) or reward)
    result = wm.dyna(
        algorithm, env, real_steps=45, algorithm_options=options, logger=configure(str(tmp_path), ["csv"]), **QUICK
    )
    assert len(taken) == len(result.data) == 45
    assert [r.real_steps for r in result.rounds] == [10, 20, 30, 40, 45]
    assert env.action_space.contains(result.agent.predict(env.reset()[0])[0])
    assert {"dyna/real_return", "dyna/imagined_return"} <= set(
        (tmp_path / "progress.csv").read_text().split()[0].split(",")
    )


def test_dyna_goes_on_after_an_interruption_with_no_step_lost(tmp_path):
    env = gym.wrappers.TimeLimit(Counter(fail_at=26, failure=KeyboardInterrupt()), 5)
    settings = {"real_steps": 80, "algorithm_options": SMALL_PPO, "checkpoint": tmp_path / "steps", **QUICK}
    with pytest.raises(KeyboardInterrupt) as caught:
        wm.dyna(PPO, env, **settings)
    kept = wm.Transitions.load(tmp_path / "steps")
    assert len(kept) == len(caught.value.partial) == 25
    data = wm.dyna(PPO, env, **settings).data
    assert (len(data), env.unwrapped.steps) == (80, 81)
    assert_same(rows_of(data[:25]), rows_of(kept))


def test_dyna_says_when_its_data_never_reached_a_goal():
    with pytest.warns(UserWarning, match="every real step paid the same"):
        wm.dyna(PPO, "MountainCar-v0", real_steps=1, imagined_steps=1, model_options={"steps": 2}, progress=False)


def test_dyna_checks_its_request_before_it_spends_a_step():
    env = Counter()
    for algorithm, options, message in ((SAC, {}, "needs Box actions"), (PPO, {"model": "gan"}, "Unknown model")):
        with pytest.raises(ValueError, match=message):
            wm.dyna(algorithm, env, real_steps=10, **options)
    assert env.steps == 0


@pytest.mark.slow
def test_dyna_balances_cartpole_on_500_real_steps():
    agent = wm.dyna(PPO, "CartPole-v1", real_steps=500, seed=0, progress=False).agent
    assert control.real_return(agent, "CartPole-v1", seed=0) > 400


def test_a_visited_start_function_is_used(gamble):
    assert wm.make_sb3_env(gamble, 3, start_fn=lambda count, _: rng().integers(1, 2, count)).reset().tolist() == [
        1,
        1,
        1,
    ]


def test_dynas_random_round_sees_several_starts_and_keeps_the_time_limit():
    settings = QUICK | {"algorithm_options": {"learning_starts": 64}, "callback": lambda _: True}
    result = wm.dyna(SAC, "Pendulum-v1", real_steps=800, **settings)
    assert (np.bincount(result.data.episode).tolist(), result.model.time_limit) == ([40] * 5, 200)
    assert result.rounds[0].real_return is None  # no episode ran its course
