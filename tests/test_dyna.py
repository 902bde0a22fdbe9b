"""Dyna: its budget, its best agent, and what it makes of the model's doubt."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import Counter, assert_same, rows_of
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.logger import configure

import worldmodels as wm
from worldmodels.benchmarks import control
from worldmodels.control import champion
from worldmodels.control.rounds import Plan
from worldmodels.evaluation.returns import Episodes

QUICK = {"imagined_steps": 128, "model_options": {"steps": 5}, "seed": 0, "progress": False}
SMALL_PPO = {"n_steps": 2, "batch_size": 64}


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
    assert [r.real_steps for r in result.rounds] == [6, 12, 18, 24, 30, 36, 42, 45]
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
def test_dyna_balances_cartpole_on_250_real_steps():
    agent = wm.dyna("auto", "CartPole-v1", real_steps=250, seed=0, progress=False).agent
    assert control.real_return(agent, "CartPole-v1", seed=0) > 400


def test_dynas_random_round_sees_several_starts_and_keeps_the_time_limit():
    settings = QUICK | {"algorithm_options": {"learning_starts": 64}, "callback": lambda _: True}
    result = wm.dyna(SAC, "Pendulum-v1", real_steps=800, **settings)
    assert (np.bincount(result.data.episode).tolist(), result.model.time_limit) == ([20] * 5, 200)
    assert result.rounds[0].real_return is None  # no episode ran its course


def test_a_schedule_spans_the_whole_run():
    seen = []
    options = SMALL_PPO | {"learning_rate": lambda remaining: seen.append(remaining) or 1e-3}
    wm.dyna(PPO, "CartPole-v1", real_steps=40, algorithm_options=options, **QUICK)
    assert seen == sorted(seen, reverse=True)
    assert (seen[0], seen[-1]) == pytest.approx((1, 0), abs=0.13)


def test_the_result_has_an_estimate_and_a_learning_curve(tmp_path):
    result = wm.dyna("auto", "CartPole-v1", real_steps=3, algorithm_options=SMALL_PPO, **QUICK)
    assert type(result.agent.agent) is PPO
    assert str(result.estimate) == str(wm.estimate_return(result.agent, result.model))
    imagined, _ = result.plot(tmp_path / "curve.png").axes[0].lines
    assert imagined.get_xydata().tolist() == [[each.real_steps, each.imagined_return] for each in result.rounds]
    assert (tmp_path / "curve.png").stat().st_size > 1000


def test_dyna_says_when_its_agent_took_one_action():
    data = wm.collect("CartPole-v1", 220, policy=lambda obs: 0, seed=0)
    with pytest.warns(wm.ModelWarning, match="one action throughout"):
        wm.dyna(PPO, "CartPole-v1", real_steps=220, data=data, algorithm_options=SMALL_PPO, **QUICK)


def test_only_a_long_run_starts_afresh():
    short, long = (Plan.for_budget(budget, None, on_policy=True) for budget in (500, 20_000))
    assert not any(map(short.starts_afresh, range(1, short.rounds + 1)))
    assert [number for number in range(1, long.rounds + 1) if long.starts_afresh(number)] == [9, 17, 25]


class Judge(dict):
    """Stands for a model: each agent's imagined returns, of which those under -1,000 left the data."""

    time_limit = 10


@pytest.fixture
def best(monkeypatch):
    def imagine(agent, model, *_):
        returns = np.array(model[agent], float, ndmin=1)
        return Episodes(returns, None, returns < -1000, None)

    monkeypatch.setattr(champion, "imagine", imagine)
    monkeypatch.setattr(champion, "copy_of", lambda agent: agent)
    keeper = champion.Champion()
    return lambda agent, **returns: keeper.consider(agent, Judge(returns), 0, 0)


def test_the_best_agent_is_the_one_that_later_models_confirm(best):
    assert best("first", first=100) == ("first", 100)
    assert best("worse", first=100, worse=20) == ("first", 20)
    assert best("boastful", first=100, worse=20, boastful=900) == ("boastful", 900)
    assert best("fair", first=100, boastful=10, fair=60) == ("first", 60)


def test_an_episode_that_leaves_the_data_counts_as_the_worst_known_one(best):
    assert best("only", only=[100, 100, -20, -90_000]) == ("only", 40)
