import json
import sys
import warnings

import duckdb
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same, check_both, fit, rng, rows_of
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import worldmodels as wm
from worldmodels.benchmarks import logs

CLEAN = "run,pos x,act,reward,end\n1,0.5,0,1.5,0\n1,1.5,1,2,1\n1,2.5,,,\n2,7.5,1,3,0\n2,8.5,0,4,1\n2,9.5,,,\n"
COLUMNS = {"obs": "pos x", "action": "act", "reward": "reward", "terminated": "end", "episode": "run"}


@pytest.fixture
def read(tmp_path):
    def read(text, name="log.csv", **arguments):
        (tmp_path / name).write_bytes(text.encode())
        return wm.read_table(tmp_path / name, **arguments)

    return read


def steps(data):
    return list(zip(data.obs.ravel().tolist(), data.next_obs.ravel().tolist(), strict=True))


def test_the_next_row_is_the_next_state(read):
    data = read(CLEAN, **COLUMNS)
    assert steps(data) == [(0.5, 1.5), (1.5, 2.5), (7.5, 8.5), (8.5, 9.5)]
    assert (data.reward.tolist(), data.terminated.tolist()) == ([1.5, 2, 3, 4], [False, True, False, True])
    assert (data.observation_space, data.action_space) == (spaces.Box(-np.inf, np.inf, (1,), float), spaces.Discrete(2))
    assert_same(rows_of(read(CLEAN, **COLUMNS | {"episode": None})), rows_of(data))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", "),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("pos x", " Pos_X ").replace("run", "RUN"),
        lambda text: text.replace("\n2,7", "\n\n,,,,\n2,7") + "\n\n",
        lambda text: text.replace("\n", "\r\n", 2),
        lambda text: text.replace("\n2", "\n  \n2", 1),
        lambda text: "# " + text,
        lambda text: "Rig 4, March\n\n" + text,
        lambda text: "Rig 4,,,,\n,,,,\n" + text,
        lambda text: text.replace(",0\n", ",False\n").replace(",1\n", ",TRUE\n"),
        lambda text: text.replace(",,,", ",NaN,nan,NA").replace(",0,", ",0.0,"),
        lambda text: "".join(text.splitlines(True)[row] for row in (0, 1, 4, 2, 5, 6, 3)),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, change):
    assert_same(rows_of(read(change(CLEAN), **COLUMNS)), rows_of(read(CLEAN, **COLUMNS)))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_other_formats(read, tmp_path, suffix):
    clean, path = read(CLEAN, **COLUMNS), tmp_path / f"log.{suffix}"
    duckdb.sql(f"COPY (FROM '{tmp_path / 'log.csv'}') TO '{path}' (FORMAT {suffix.removesuffix('l')})")
    assert_same(rows_of(wm.read_table(path, **COLUMNS)), rows_of(clean))


def test_decimal_commas_are_asked_about_and_then_read(read):
    text = CLEAN.replace(",", ";").replace(".", ",")
    with pytest.raises(ValueError, match="decimal=','"):
        read(text, **COLUMNS)
    assert_same(rows_of(read(text, **COLUMNS, separator=";", decimal=",")), rows_of(read(CLEAN, **COLUMNS)))
    with pytest.raises(ValueError, match=r"found '0\.5'"):
        read(CLEAN, **COLUMNS, decimal=",")
    assert steps(read('x\n"1,200.5"\n3.5\n', obs="x", decimal=".")) == [(1200.5, 3.5)]


@pytest.mark.parametrize(
    "write",
    [
        json.dumps,
        lambda v: str(np.array(v)),
        lambda v: repr(np.array(v, "f")),
        lambda v: str([*np.array(v)]),
        lambda v: str(tuple(v)),
    ],
)
def test_list_cells(read, write):
    rows = [[0.5, -1.25], [2.5e-1, 3.0], [4.0, 5.0]]
    data = read("s,r\n" + "".join(f'"{write(row)}",1\n' for row in rows), obs="s", reward="r")
    assert (data.obs.tolist(), data.next_obs.tolist()) == (rows[:2], rows[1:])
    assert data.description.obs_names == ("s[0]", "s[1]")


def test_json_lists_and_labels(read):
    text = '{"s": [1.5, 2], "a": "go"}\n{"s": [2.5, 3], "a": "stop"}\n{"s": [0, 0]}\n'
    data = read(text, "log.jsonl", obs="s", action="a")
    assert (data.next_obs.tolist(), data.description.labels) == ([[2.5, 3], [0, 0]], {"a": ("go", "stop")})


def test_labels_keep_a_way_back_through_a_saved_model(read, tmp_path):
    data = read("s,a,n\nnew,use,worn\nworn,use,broken\nbroken,mend,new\n", obs="s", action="a", next_obs="n")
    fit(data, "tabular").save(tmp_path / "model")
    model = wm.load_model(tmp_path / "model")
    names = model.description
    outcome = model.sample([names.labels["s"].index("worn")], [names.labels["a"].index("use")], rng())
    assert names.name_obs(outcome.next_obs[0]) == {"s": "broken"}
    assert "action 'mend' tried only once" in wm.evaluate(model, data).warnings


def test_labels_that_differ_only_in_spelling_are_asked_about(read):
    with pytest.raises(ValueError, match="both 'Left' and 'left'"):
        read("s\nleft\nLeft\n", obs="s")
    assert steps(read("s\nleft\nLeft\n", obs="s", labels=["s"])) == [(1, 0)]
    assert steps(read("s\ncaf\u00e9\ncafe\u0301\n", obs="s")) == [(0, 0)]


def test_ids_from_1_keep_their_values(read):
    data = read("s,a\n1,1\n2,2\n3,1\n", obs="s", action="a")
    assert (data.observation_space, data.action_space) == (spaces.Discrete(3, start=1), spaces.Discrete(2, start=1))


@pytest.mark.parametrize(
    "stamp", [lambda t: t, lambda t: np.datetime64("2026-03-01") + np.timedelta64(int(t * 3600), "s")]
)
def test_time_orders_rows_and_splits_at_gaps_but_not_at_jitter(read, stamp):
    times = {3: 3.1, 0: 0.0, 1: 1.1, 2: 1.95, 5: 5.0, 6: 6.1}
    data = read("t,x\n" + "".join(f"{stamp(t)},{x}\n" for x, t in times.items()), obs="x", time="t")
    assert (steps(data), data.episode.tolist()) == ([(0, 1), (1, 2), (2, 3), (5, 6)], [0, 0, 0, 1])


def test_ambiguous_times_are_asked_about(read):
    text = "t,x\n02/01/2026,2\n01/01/2026,1\n03/01/2026,3\n"
    with pytest.raises(ValueError, match="time_format"):
        read(text, obs="x", time="t")
    assert steps(read(text, obs="x", time="t", time_format="%d/%m/%Y")) == [(1, 2), (2, 3)]
    with pytest.raises(ValueError, match=r"data row 2: it has the same time.*episode column"):
        read("t,x\n0,1\n0,5\n1,2\n1,6\n", obs="x", time="t")


def test_unflagged_ends(read):
    uneven = "e,x\n1,0\n1,1\n1,2\n2,0\n2,1\n"
    with pytest.raises(ValueError, match="ends='terminated'"):
        read(uneven, obs="x", episode="e")
    assert read(uneven, obs="x", episode="e", ends="terminated").terminated.tolist() == [False, True, True]
    assert read(uneven + "2,2\n", obs="x", episode="e").truncated.tolist() == [False, True, False, True]


def test_a_flag_on_a_bare_state_means_arriving_there(read):
    data = read("x,end\n0,0\n1,0\n2,1\n5,0\n6,1\n", obs="x", terminated="end")
    assert (steps(data), data.terminated.tolist()) == ([(0, 1), (1, 2), (5, 6)], [False, True, True])


def test_a_last_step_with_no_final_state_keeps_its_reward(read):
    with pytest.warns(UserWarning, match="1 terminating step"):
        data = read(
            "x,a,r,end,cut\n0,0,0,0,0\n1,1,9,1,0\n5,0,0,0,0\n6,0,0,0,1\n",
            obs="x",
            action="a",
            reward="r",
            terminated="end",
            truncated="cut",
        )
    assert (steps(data), data.reward.tolist()) == ([(0, 1), (1, 1), (5, 6)], [0, 9, 0])
    assert (data.terminated.tolist(), data.truncated.tolist()) == ([False, True, False], [False, False, True])


@pytest.mark.parametrize("cell", ["NaN", "", "oops", "inf"])
def test_a_bad_cell_is_named_or_dropped_without_joining_its_neighbours(read, cell):
    text = f"x,r\n0,1\n1,1\n{cell},1\n3,1\n4,1\n"
    with pytest.raises(ValueError, match=r"data row 3, column 'x'.*drop_bad_rows"):
        read(text, obs="x", reward="r")
    with pytest.warns(UserWarning, match="dropped 1 row"):
        assert steps(read(text, obs="x", reward="r", drop_bad_rows=True)) == [(0, 1), (3, 4)]


def test_history_reveals_hidden_state_and_shifts_exactly(read):
    actions, x = rng().integers(0, 2, 1000), [0.0, 0.0]
    for action in actions[1:-1]:
        x.append(float(0.9 * x[-1] - 0.5 * x[-2] + action))
    data = read(
        "x,a\n" + "".join(f"{v},{a}\n" for v, a in zip(x, actions, strict=True)), obs="x", action="a", history=2
    )
    assert data.description.obs_names == ("x", "x[t-1]", "a[t-1]")
    drawn = fit(data, steps=300).sample(data.obs, data.action, rng()).next_obs
    assert_same(drawn[:, 1:], data.next_obs[:, 1:])
    assert np.abs(drawn - data.next_obs)[:, 0].mean() < 0.03


def test_names_and_paths_stay_text(read):
    name = 'x"; DROP TABLE cells; --'
    read("x,y\n7,0\n8,0\n", "log1.csv", obs="x")
    quoted = name.replace('"', '""')
    assert steps(read(f'"{quoted}",y\n1,0\n2,0\n', "log[1].csv", obs=name)) == [(1, 2)]


def test_missing_things_are_named(read, monkeypatch):
    with pytest.raises(ValueError, match=r"no column 'speed'. Found: 'run', 'pos x'"):
        read(CLEAN, obs="speed")
    with pytest.raises(ValueError, match="could be any"):
        read("x,x\n1,2\n3,4\n", obs="x")
    with pytest.raises(ValueError, match="no rows"):
        read("x,y\n", obs="x")
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(ImportError, match="pip install"):
        read(CLEAN, obs="pos x")


@settings(max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=2, max_size=40))
def test_interleaved_episodes_with_holes_yield_exactly_their_true_steps(read, rows):
    counts, lines, present = [0] * 4, ["e,x"], set()
    for episode, readable in rows:
        counts[episode] += 1
        value = 100 * episode + counts[episode]
        lines.append(f"run{episode},{value if readable else ''}")
        present |= {value} if readable else set()
    if expected := {(value, value + 1) for value in present if value + 1 in present}:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            data = read("\n".join(lines), obs="x", episode="e", ends="truncated", drop_bad_rows=True)
        assert sorted(steps(data)) == sorted(expected)


@pytest.mark.parametrize(
    ("name", "transitions", "episodes"),
    [("bus", 4292, 37), ("acrobot", 9804, 30), ("cartpole", 2427, 100), ("door", 6729, 25)],
)
def test_public_logs_import_and_make_envs(public_data, name, transitions, episodes):
    data = logs.READERS[name](public_data)
    assert (len(data), data.is_start.sum()) == (transitions, episodes)
    check_both(wm.LearnedTransitionEnv(fit(data, steps=20)))


@pytest.mark.slow
def test_the_bus_model_keeps_the_rare_move(public_data):
    data = logs.READERS["bus"](public_data)
    shares = logs.bus_moves(fit(data), data, rng())
    assert (np.abs(shares - [0.395, 0.592, 0.013]) < [0.02, 0.02, 0.006]).all()
    assert shares.sum() > 0.995


def test_minari_by_id(public_data, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(public_data / "minari"))
    data = wm.read_minari("D4RL/door/human-v2")
    assert (data.truncated.sum(), data.terminated.sum()) == (25, 0)
    with pytest.raises(FileNotFoundError, match="minari download"):
        wm.read_minari("D4RL/absent-v0")


def test_logs_read_apart_are_added_and_scored_by_their_labels(read):
    names = {"obs": ["state", "level"], "action": "act"}
    may = read("state,level,act\nnew,1,run\nworn,2,mend\nnew,1,\n", **names)
    june = read("state,level,act\nbroken,4,scrap\nworn,3,run\nnew,3,\n", **names)
    both = may + june
    text = both.description
    assert [tuple(text.name_obs(obs).values()) for obs in both.obs] == [
        ("new", 1),
        ("worn", 2),
        ("broken", 4),
        ("worn", 3),
    ]
    assert [text.name_action(action)["act"] for action in both.action] == ["run", "mend", "scrap", "run"]
    assert (both.observation_space, both.action_space) == (
        spaces.MultiDiscrete([3, 4], start=[0, 1]),
        spaces.Discrete(3),
    )
    model = fit(both, "tabular")
    assert wm.evaluate(model, june).energy.model == 0
    assert fit(june, init=model).dynamics.count.tolist() == [1, 1, 2, 2]
    with pytest.raises(ValueError, match=r"'state' of the held-out data holds 'broken'.*Add the two logs"):
        wm.evaluate(fit(may, "tabular"), june)


def test_warnings_name_the_right_action_when_a_label_is_only_in_a_last_row(read):
    data = read("state,act\nnew,run\nworn,run\nbroken,mend\n", obs="state", action="act")
    assert "action 'run' tried only 2 times" in wm.evaluate(fit(data, "tabular"), data).warnings


def test_a_plan_prints_by_labels(read):
    log = "state,act,pay\nnew,run,4\nworn,run,0\nworn,mend,-1\nnew,mend,-1\nnew,,\n"
    planner = wm.ValueIteration(fit(read(log, obs="state", action="act", reward="pay"), "tabular"), gamma=0.5)
    # V(new) = 4 + V(worn) / 2 and V(worn) = -1 + V(new) / 2.
    header, _, *rows = (line.split() for line in str(planner).splitlines()[1:])
    assert [header, *rows] == [["state", "act", "value"], ["new", "run", "4.667"], ["worn", "mend", "1.333"]]
