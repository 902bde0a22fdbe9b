"""Which rows of a log follow each other."""

import warnings

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, rng, rows_of

import worldmodels as wm

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def read(columns, **arguments):
    return wm.read_table(pd.DataFrame(columns), **{"obs": "x"} | arguments)


def moves(data):
    return set((data.next_obs - data.obs).ravel().tolist())


@pytest.mark.parametrize(("runs", "length"), [(5, 150), (2, 40), (60, 2), (30, 3)])
@pytest.mark.parametrize("ids", [{}, {"episode": "rig"}])
def test_a_clock_that_goes_back_starts_an_episode(runs, length, ids):
    step = np.tile(np.arange(length), runs)
    x = step + 1000 * np.repeat(np.arange(runs), length)
    data = read({"t": step + rng().uniform(0, 0.2, len(x)), "x": x, "rig": "A"}, time="t", **ids)
    assert data.obs.ravel().tolist() == x[step < length - 1].tolist()
    assert (moves(data), data.is_start.sum()) == ({1}, runs)
    assert f"{runs - 1} truncated where the clock went back" in str(data)


def test_two_runs_whose_times_fall_between_each_other_stay_apart():
    assert moves(read({"t": [0, 2, 4, 6, 1, 3, 5, 7], "x": [0, 1, 2, 3, 10, 11, 12, 13]}, time="t")) == {1}


@pytest.mark.parametrize("order", [np.arange(200)[::-1], rng().permutation(200), np.r_[0:50, 51, 50, 52:200]])
def test_rows_of_one_clock_are_sorted(order):
    data = read({"t": order + rng().uniform(0, 0.1, 200), "x": order}, time="t")
    assert data.obs.tolist() == list(range(199))


def test_shuffled_runs_without_ids_are_refused():
    time = rng().permutation(np.tile(np.arange(100), 4) + rng().uniform(0, 0.2, 400))
    with pytest.raises(ValueError, match="name the episode column"):
        read({"t": time, "x": np.arange(400)}, time="t")


@pytest.mark.parametrize("time_format", ["%H:%M", None])
def test_times_of_day_pass_midnight(time_format):
    times = pd.date_range("2026-01-01 21:00", periods=120, freq="30min").strftime("%H:%M")
    data = read({"t": times, "x": np.arange(120)}, time="t", time_format=time_format)
    assert (len(data), moves(data), data.is_start.sum()) == (119, {1}, 1)


def test_gaps_are_counted_and_every_row_is_accounted_for():
    t = np.r_[0:10, 15, 20:30]
    with pytest.warns(UserWarning, match="dropped 1 row"):
        data = read({"t": t, "x": np.where(t == 25, np.nan, t)}, time="t", drop_bad_rows=True)
    report = dict(data.description.report)
    assert report["rows"] == (
        "21: 16 steps, 3 last states, 1 dropped with no step to or from them, 1 dropped for a bad cell"
    )
    assert report["gaps"] == "3: 1 at dropped rows, 2 in time"
    assert report["episodes"] == "1: 1 truncated at the end of a log"


@pytest.mark.parametrize(("first", "second"), [(1, 10), (10, 1), (4, 5)])
def test_a_change_of_sampling_interval_is_named(first, second):
    log = {"t": np.cumsum(np.repeat([first, second], [60, 40])), "x": np.arange(100)}
    with pytest.raises(ValueError, match=f"data row 61: the sampling interval changes from {first} to {second}"):
        read(log, time="t")


def test_interval_keeps_the_steps_of_one_length():
    log = {"t": np.cumsum(np.repeat([1, 10], [60, 40])), "x": np.arange(100)}
    assert read(log, time="t", interval=10).obs.tolist() == list(range(59, 99))


@pytest.mark.parametrize("names", [{}, {"action": "a"}, {"action": "a", "episode": "e"}])
def test_a_flag_on_both_the_last_step_and_the_final_state_ends_one_episode(names):
    log = {"x": [0, 1, 2, 5, 6, 7, 8, 9], "end": [0, 1, 1, 1, 1, 0, 1, 1], "a": 0, "e": [0, 0, 0, 1, 1, 2, 2, 2]}
    data = read(log, terminated="end", **names)
    assert (data.obs.tolist(), moves(data)) == ([0, 1, 5, 7, 8], {1})
    assert data.terminated.tolist() == [False, True, True, False, True]


def test_a_real_episode_of_one_step_is_no_final_state():
    log = {"x": [0, 1, 5, 7, 8], "y": [1, 2, 6, 8, 9], "end": [0, 1, 1, 0, 1]}
    assert read(log, next_obs="y", terminated="end").is_start.tolist() == [True, False, True, True, False]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("names", [{"episode": "e"}, {"episode": "e", "next_obs": "y"}, {"next_obs": "y"}])
def test_the_step_in_which_a_vector_env_resets_is_no_transition(env_id, mode, names):
    env = gym.make_vec(env_id, 3, "sync", {"autoreset_mode": mode})
    obs, rows, steps, ended = env.reset(seed=0)[0], [], 0, np.zeros(3, bool)
    for action in rng().integers(2, size=(300, 3)):
        after, reward, end, _, _ = env.step(action)
        rows += zip(range(3), obs, action, reward, after, end, strict=True)
        steps += 3 - (mode == "NextStep") * ended.sum()
        obs, ended = after, end
    warnings.filterwarnings("ignore", ".*stay in place")
    data = read(pd.DataFrame(rows, columns=list("exaryd")), action="a", reward="r", terminated="d", **names)
    assert steps - 3 * ("next_obs" not in names) <= len(data) <= steps
    assert np.abs(data.obs[data.is_start]).max() <= 0.05


def buffer(data, order, reader, **arguments):
    rows = data[order]
    if reader == "arrays":
        arrays = {name: getattr(rows, name) for name in ("obs", "action", "next_obs", "terminated", "truncated")}
        return wm.Transitions.from_arrays(**arrays, reward=rows.reward, **arguments)
    frame = rows.to_frame()
    obs = [name for name in frame if name.startswith("obs")]
    flags = {name: name for name in ("action", "reward", "terminated", "truncated")}
    return wm.read_table(frame, obs=obs, next_obs=[f"next_{name}" for name in obs], **flags, **arguments)


@pytest.mark.parametrize("reader", ["arrays", "table"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1"])
def test_rows_of_several_envs_in_turn_are_chained(reader, env_id):
    data = wm.collect(env_id, 1200, seed=0, progress=False)
    chained = buffer(data, np.arange(1200).reshape(4, -1).T.ravel(), reader)
    assert_same(chained.next_obs.astype(float), data.next_obs.astype(float))
    assert chained.time_limit == np.bincount(data.episode + 1000 * (np.arange(1200) // 300)).max()


@pytest.mark.parametrize("reader", ["arrays", "table"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1"])
def test_shuffled_rows_give_no_time_limit(reader, env_id):
    data = wm.collect(env_id, 1200, seed=0, progress=False)
    with pytest.warns(UserWarning, match="no time limit"):
        shuffled = buffer(data, rng().permutation(1200), reader)
    assert (shuffled.time_limit, shuffled.is_start.sum()) == (None, 0)
    assert (shuffled.terminated.sum(), shuffled.truncated.sum()) == (data.terminated.sum(), data.truncated.sum())


def test_rows_that_lead_to_no_other_are_episodes_only_if_they_are_said_to_end():
    log = {"x": np.arange(20), "y": np.arange(20) + 50}
    assert read(log, next_obs="y", ends="terminated").terminated.all()
    with pytest.warns(UserWarning, match="no time limit"):
        assert read(log, next_obs="y").time_limit is None


def test_an_unmarked_reset_gets_a_warning():
    data = wm.collect("CartPole-v1", 600, seed=0, progress=False)
    with pytest.warns(UserWarning, match="unmarked resets"):
        read({"x": list(data.obs), "a": data.action}, action="a")


def tank():
    level = [0.0]
    for inflow, flush in zip(rng().uniform(0.5, 1, 500), np.random.default_rng(1).random(500) < 0.03, strict=True):
        level.append(0.0 if flush else level[-1] + inflow)
    return level[:500]


@pytest.mark.parametrize(
    "x", [np.arange(500) % 24, np.arange(500) * 0.1 % (2 * np.pi) - np.pi, np.arange(500) * -7.5 % 360, tank()]
)
@pytest.mark.parametrize("obs", [["x"], ["x", "y"]])
def test_a_wrap_or_an_emptied_tank_is_no_reset(x, obs):
    assert len(read({"x": x, "y": np.sin(np.arange(500) / 9)}, obs=obs)) == 499


def test_the_public_plant_logs_give_no_warning(public_data):
    obs = ["hour", "indoor", "outdoor", "sun", "occupants"]
    assert len(wm.read_table(public_data / "building.csv", obs=obs, action="cooling")) == 719
    assert len(wm.read_table(public_data / "tanks_train.csv", obs="y", action="u")) == 1023


def random_log(random):
    """Random episodes in a random mix of logging habits: the frame, the arguments, and the true transitions."""

    def pick(*choices):
        return choices[random.integers(len(choices))]

    layout = pick("next row", "next row", "next_obs")
    flag = pick("step", "final state", "both", None) if layout == "next row" else pick("step", None)
    clock = pick(None, "running", "restarting")
    has_ids = pick(True, False)
    has_gaps = clock and (has_ids or layout == "next row") and pick(True, False)
    interleaved = has_ids and pick(True, False)
    ends = pick("terminated", "truncated")
    if not (flag or has_ids or layout == "next_obs"):
        clock = "restarting"
    episodes, truth, now = [], set(), 0
    for episode in range(random.integers(2, 7)):
        length, end = random.integers(6, 20), pick("terminated", "truncated") if flag else ends
        missing = random.integers(2, length - 2) if has_gaps else -9
        now, rows = now * (clock == "running"), []
        for step in range(length + (layout == "next row")):
            x, action, is_last, is_final = (
                100.5 * episode + step,
                random.integers(3),
                step == length - 1,
                step == length,
            )
            row = {"e": f"run {episode}", "t": now + step + random.uniform(0, 0.15), "x": x, "y": x + 1}
            flagged = (is_last and flag in ("step", "both")) or (is_final and flag in ("final state", "both"))
            row |= {name: flagged and name == end for name in ("terminated", "truncated")}
            row |= {} if is_final and flag != "both" else {"a": action, "r": x / 4}
            rows += [row] * int(step != missing)
            if not is_final and step != missing and (step + 1 != missing or layout == "next_obs"):
                truth.add((x, action, x / 4, x + 1, is_last and end == "terminated", is_last and end == "truncated"))
        episodes.append(rows)
        now += length + 1
    turns = np.repeat(np.arange(len(episodes)), list(map(len, episodes)))
    rows = [episodes[turn].pop(0) for turn in (random.permutation(turns) if interleaved else turns)]
    if clock and (has_ids or clock == "running"):
        rows = pick(rows, rows, rows[::-1], [rows[place] for place in random.permutation(len(rows))])
    names = {"obs": "x", "action": "a", "reward": "r", "episode": "e" if has_ids else None, "time": clock and "t"}
    names |= {"terminated": "terminated", "truncated": "truncated"} if flag else {"ends": ends}
    return pd.DataFrame(rows), names | {"next_obs": "y" if layout == "next_obs" else None}, truth, len(episodes)


@pytest.mark.parametrize("seed", range(120))
def test_every_logging_habit_reads_back_exactly(tmp_path, seed):
    frame, names, truth, episodes = random_log(np.random.default_rng(seed))
    frame.to_csv(tmp_path / "log.csv", index=False, sep=",;\t"[seed % 3])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data = wm.read_table(tmp_path / "log.csv" if seed % 4 else frame, **names)
    found = zip(*(column.ravel().tolist() for column in rows_of(data)[:6]), strict=True)
    assert (sorted(found), data.is_start.sum()) == (sorted(truth), episodes)
    assert dict(data.description.report)["rows"].startswith(f"{len(frame)}: {len(truth)} steps")
