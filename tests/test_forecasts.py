"""Given columns, and forecasts from Python and from the command line."""

import csv

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, check_both, fit, rng

import worldmodels as wm
from worldmodels.cli import main


@pytest.fixture(scope="module")
def frame():
    r, hours = rng(), np.arange(1500)
    outdoor, cooling, indoor = 25 + 6 * np.sin(hours * np.pi / 12) + r.normal(size=1500), r.uniform(0, 4, 1500), [24.0]
    for hour in hours[1:]:  # the room feels the weather of the hour that it ends in
        indoor.append(0.7 * indoor[-1] + 0.3 * outdoor[hour] - 0.4 * cooling[hour - 1] + 0.05 * r.normal())
    return pd.DataFrame({"hour": hours % 24, "$indoor$": indoor, "cooling": cooling, "outdoor": outdoor})


@pytest.fixture(scope="module")
def log(frame):
    return wm.read_table(frame, obs="$indoor$", action="cooling", given=["outdoor", "hour"])


@pytest.fixture(scope="module")
def house(log):
    return fit(log[:1200], steps=300)


def test_given_columns_end_the_observation_however_the_log_is_read(frame, log, tmp_path):
    assert (log.description.obs_names, log.description.given) == (("$indoor$", "outdoor", "hour"), 2)
    assert str(log).count("given") == 2
    indoor = frame[["$indoor$"]].to_numpy()
    cooling = frame[["cooling"]].to_numpy()
    given = frame[["outdoor", "hour"]].to_numpy()
    log.save(tmp_path / "log")
    paired = frame.assign(later=frame["$indoor$"].shift(-1))[:-1]
    for other in (
        wm.Transitions.load(tmp_path / "log"),
        wm.read_table(frame, obs=["hour", "$indoor$"], action="cooling", given=["outdoor", "hour"]),
        wm.read_table(paired, obs="$indoor$", next_obs="later", action="cooling", given=["outdoor", "hour"]),
        wm.Transitions.from_arrays(obs=indoor, action=cooling, given=given),
        wm.Transitions.from_arrays(obs=indoor[:-1], next_obs=indoor[1:], action=cooling[:-1], given=given[:-1]),
    ):
        assert other.description.given == 2
        assert_same((other.obs, other.next_obs[:-1], other.episode), (log.obs, log.next_obs[:-1], log.episode))
    stacked = wm.read_table(frame, obs="$indoor$", action="cooling", given=["outdoor", "hour"], history=2)
    assert_same(stacked.next_obs[:, -2:], log.next_obs[:, -2:])


def test_given_columns_that_make_no_sense_are_refused(frame, log):
    for options, message in (
        ({"given": "cooling"}, "cannot also be an action"),
        ({"given": "$indoor$"}, "nothing to predict"),
    ):
        with pytest.raises(ValueError, match=message):
            wm.read_table(frame, obs="$indoor$", action="cooling", **options)
    with pytest.raises(ValueError, match="given columns differ"):
        log + wm.read_table(frame, obs=["$indoor$", "outdoor"], action="cooling", given="hour")


@pytest.mark.parametrize("memory", [True, False])
def test_envs_replay_the_log_whatever_the_actions_and_sample_holds_it_still(log, house, memory):
    model, played = house if memory else fit(log[:1200], memory=False, steps=100), []
    env = wm.LearnedTransitionEnv(model)
    check_both(env)
    for seed, cooling in ((0, 0.5), (0, 3.5), (1, 0.5)):
        played.append(np.array([env.reset(seed=seed)[0], *(env.step(np.array([cooling]))[0] for _ in range(30))]))
    first = np.flatnonzero(log.obs[:, 1] == played[0][0, 1]).item()
    assert_same(played[0][:, 1:], log.obs[first : first + 31, 1:])
    assert_same(played[0][:, 1:], played[1][:, 1:])
    assert (played[0][10:, 0] > played[1][10:, 0] + 1).all()
    assert played[2][0, 1] != played[0][0, 1]
    assert_same(model.sample(log.obs, log.action, rng()).next_obs[:, 1:], log.obs[:, 1:])


def test_the_replay_goes_on_from_a_like_hour_where_the_log_ends(house):
    hours = wm.collect(wm.LearnedTransitionEnv(house, max_episode_steps=-1), 2500, seed=0)
    assert ((hours.next_obs[:, 2] - hours.obs[:, 2]) % 24 == 1).mean() > 0.998


def test_a_forecast_follows_the_given_columns_or_widens_without_them(log, house):
    past, future = log[1200:1300], log[1300:1324]
    told = house.forecast(past, future.action, given=future.next_obs[:, 1:], seed=0)
    assert (told.obs.shape, told.reward.shape, told.known.all()) == ((200, 24, 3), (200, 24), True)
    np.testing.assert_allclose(told.mean, future.next_obs, atol=0.25)
    untold = house.forecast(past, future.action, seed=0)
    told_width, width = ((each.quantile(0.95) - each.quantile(0.05))[:, 0].mean() for each in (told, untold))
    assert width > 3 * told_width
    assert_same(house.forecast(past, future.action, seed=0).obs, untold.obs)


def test_far_actions_are_predicted_and_flagged_and_bad_requests_refused(log, house):
    result = house.forecast(log.obs[40], np.full((3, 1), 12.0), seed=0)
    assert not result.known.any()
    assert result.mean[0, 0] < log.obs[40, 0] - 2
    assert "outside the data" in [text.get_text() for text in result.plot().legends[0].texts]
    for arguments, message in (
        ({"given": np.zeros((3, 1))}, "outdoor, hour for each of the 3 steps"),
        ({"draws": 10**10}, "draws"),
    ):
        with pytest.raises(ValueError, match=message):
            house.forecast(log[:5], log.action[:3], **arguments)


def test_an_ended_path_stays_at_its_last_state(quick_model):
    model = quick_model("CartPole-v1", "density").with_task(termination_fn=lambda obs, action, next_obs: action == 1)
    result = model.forecast(np.zeros(4), [0, 1, 0, 0], draws=5, seed=0)
    assert result.terminated.tolist() == [[False, True, True, True]] * 5
    assert_same(result.obs[:, 3], result.obs[:, 1])
    assert not result.reward[:, 2:].any()


def test_the_command_line_forecasts_a_log_or_a_plan_and_draws_rollouts(frame, house, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame.to_csv("house.csv", index=False)
    frame[:6].to_csv("plan.csv", index=False)
    house.save("model.wm")
    main(["import", "house.csv", "--obs", "$indoor$", "--action", "cooling", "--given", "outdoor,hour"])
    main(["forecast", "model.wm", "data.wmd", "--table", "bands.csv"])
    with (tmp_path / "bands.csv").open() as file:
        means = [float(row["mean of $indoor$"]) for row in csv.DictReader(file)]
    np.testing.assert_allclose(means, frame["$indoor$"][-24:], atol=0.25)
    main(["forecast", "model.wm", "data.wmd", "--plan", "plan.csv", "-o", "planned.png"])
    assert "Forecast of 6 steps" in capsys.readouterr().out
    main(["rollout", "model.wm", "data.wmd"])
    assert {"forecast.png", "planned.png", "rollout.png"} <= {path.name for path in tmp_path.iterdir()}
