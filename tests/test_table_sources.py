"""The files and frames that a table may come as, and the cells that it may hold."""

import gzip
import json
import os
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from gymnasium import spaces
from helpers import assert_same, fit, rng, rows_of

import worldmodels as wm
from worldmodels.cli import main

LOG = {"t": [0, 1, 2, 3], "x": [0.5, 1.5, 2.25, 4.0], "mode": ["été", "go", "go", None], "pay": [1.0, 2.0, 3.5, None]}
NAMES = {"obs": "x", "action": "mode", "reward": "pay", "time": "t"}


@pytest.fixture
def read(tmp_path):
    def read(text, name="log.csv", **arguments):
        (tmp_path / name).write_bytes(text.encode())
        return wm.read_table(tmp_path / name, **{"obs": "x"} | arguments)

    return read


def lines(*columns):
    return "".join(",".join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


def assert_is_the_log(data):
    assert [column.ravel().tolist() for column in rows_of(data)[:4]] == [
        [0.5, 1.5, 2.25],
        [1, 0, 0],
        [1, 2, 3.5],
        [1.5, 2.25, 4],
    ]
    assert data.description.labels == {"mode": ("go", "été")}


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(LOG),
        pd.DataFrame(LOG).astype({"mode": "category", "pay": "Float64", "x": "float32"}),
        pd.DataFrame(LOG).assign(t=pd.date_range("2026-03-29", periods=4, freq="h", tz="Europe/Paris")).set_index("t"),
        pd.DataFrame(LOG).assign(t=pd.to_timedelta(LOG["t"], "D")),
        pl.DataFrame(LOG),
        pl.DataFrame(LOG).with_columns(pl.col("mode").cast(pl.Categorical), pl.from_epoch("t")).lazy(),
    ],
)
def test_frames(frame):
    assert_is_the_log(wm.read_table(frame, **NAMES))


def test_a_frame_whose_cells_are_matrices():
    frame = pd.DataFrame({"x": list(np.arange(12).reshape(3, 2, 2))})
    assert wm.read_table(frame, obs="x").next_obs.tolist() == [[4, 5, 6, 7], [8, 9, 10, 11]]
    assert frame["x"][0].shape == (2, 2)


def test_a_blank_row_of_a_frame_is_a_missing_sample():
    with pytest.raises(ValueError, match="the frame, data row 2, column '0'"):
        wm.read_table(pd.DataFrame([1.5, np.nan, 2.5]), obs=0)


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(tmp_path):
    path = tmp_path / "log.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"note": ["x is in metres"]}).to_excel(book, sheet_name="About")
        frame = pd.DataFrame(LOG).assign(t=pd.date_range("2026-01-01 23:00", periods=4, freq="h"))
        frame.to_excel(book, sheet_name="May", startrow=2)
    assert_is_the_log(wm.read_table(path, **NAMES))
    with pd.ExcelWriter(path, mode="a") as book:
        pd.DataFrame(LOG)[:2].to_excel(book, sheet_name="June")
    with pytest.raises(ValueError, match=r"\['June', 'May'\].*sheet="):
        wm.read_table(path, **NAMES)
    assert_is_the_log(wm.read_table(path, sheet="May", **NAMES))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_asked_for(tmp_path, encoding):
    pd.DataFrame(LOG).to_csv(tmp_path / "log.csv", encoding=encoding)
    with pytest.raises(ValueError, match=r"log\.csv is not utf-8.*encoding="):
        wm.read_table(tmp_path / "log.csv", **NAMES)
    assert_is_the_log(wm.read_table(path=tmp_path / "log.csv", encoding=encoding, **NAMES))


def test_a_link_to_a_gzip_is_read_and_a_cut_one_refused(tmp_path):
    packed = gzip.compress(pd.DataFrame(LOG).to_csv().encode())
    (tmp_path / "blob").write_bytes(packed)
    (tmp_path / "log.csv.gz").symlink_to(tmp_path / "blob")
    assert_is_the_log(wm.read_table(tmp_path / "log.csv.gz", **NAMES))
    (tmp_path / "cut.csv.gz").write_bytes(packed[:-12])
    with pytest.raises(ValueError, match=r"cut\.csv\.gz.*whole"):
        wm.read_table(tmp_path / "cut.csv.gz", **NAMES)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_name_that_is_not_utf_8(read):
    assert rb"caf\xe9.csv" in str(read("x\n1\n2\n", os.fsdecode(b"caf\xe9.csv"))).encode()


@pytest.mark.parametrize(("header", "delimiter"), [("t,x,u", ","), ("t,x,u", " "), ("t x u", " "), ("t\tx\tu", "\t")])
def test_numpy_savetxt(tmp_path, header, delimiter):
    np.savetxt(tmp_path / "log.txt", [[0, 0.5, 1], [1, -1.5, 0], [2, 2, 1]], header=header, delimiter=delimiter)
    data = wm.read_table(tmp_path / "log.txt", obs="x", action="u", time="t")
    assert (data.next_obs.ravel().tolist(), data.action.tolist()) == ([-1.5, 2], [1, 0])


def test_columns_aligned_by_spaces(read):
    data = read('   x   mode\n 0.5   "go on"\n10.5   stop  \n  -1   stop\n', action="mode")
    assert (data.next_obs.ravel().tolist(), data.description.labels) == ([10.5, -1], {"mode": ("go on", "stop")})


def test_a_file_of_many_buffers_keeps_its_order(tmp_path):
    pl.DataFrame({"e": "run", "x": np.arange(200_000), "note": "-" * 300}).write_csv(tmp_path / "log.csv")
    assert_same(wm.read_table(tmp_path / "log.csv", obs="x", episode="e").obs[:, 0], np.arange(199_999))


def test_a_broken_line_of_json_is_named_or_dropped(read):
    text = '{"x": 0}\n{"x": 1}\n\n{"x": \n{"x": 3}\n{"x": 4}\n{"x'
    with pytest.raises(ValueError, match="data row 3: it is not valid JSON"):
        read(text, "log.jsonl")
    with pytest.warns(UserWarning, match="dropped 2 row"):
        assert read(text, "log.jsonl", drop_bad_rows=True).obs.tolist() == [0, 3]


def test_json_with_many_keys(read):
    text = "".join(json.dumps({f"k{key}": row + key for key in range(250)}) + "\n" for row in range(3))
    assert read(text, "log.jsonl", obs="k249").obs.tolist() == [249, 250]


@pytest.mark.parametrize("form", ["parquet", "ndjson", "csv", None])
def test_columns_that_differ_in_case_are_each_themselves(tmp_path, form):
    source = pl.DataFrame({"nested": 0 if form == "csv" else [[1]] * 3, "v": [1, 2, 3], "V": [7, 8, 9]})
    if form:
        getattr(source, f"write_{form}")(tmp_path / f"log.{form}")
        source = tmp_path / f"log.{form}"
    assert wm.read_table(source, obs=["V", "v"]).obs.tolist() == [[7, 1], [8, 2]]


def test_apostrophes_and_late_quotes(read):
    notes = ["'til noon", "a", "b", "5'", *["c"] * 30_000, '"two\nlines, ""quoted"""', "d"]
    modes = ["go"] * (len(notes) - 2) + ['"go"', "go"]
    data = read("note,x,mode\n" + lines(notes, range(len(notes)), modes), action="mode")
    assert (len(data), data.description.labels) == (len(notes) - 1, {"mode": ("go",)})


@pytest.mark.parametrize(("row", "cause"), [("2,5,0", "more"), ("2", "fewer")])
def test_a_row_of_the_wrong_width_is_named_or_dropped(read, row, cause):
    text = f"x,note\n0,a\n1,a\n{row}\n3,a\n4,a\n"
    with pytest.raises(ValueError, match=f"data row 3: it has {cause} cells"):
        read(text)
    with pytest.warns(UserWarning, match="dropped 1 row"):
        assert read(text, drop_bad_rows=True).obs.tolist() == [0, 3]


@pytest.mark.parametrize("episode", [None, "day"])
def test_a_row_of_totals_is_no_step(read, episode):
    assert len(read("x,day\nminor,Mon\ntotal,Mon\n", episode=episode)) == 1
    with pytest.raises(ValueError, match="data row 3: it is a row of totals"):
        read("day,x\nMon,1\nTue,2\nTotal,3\n", episode=episode)


def test_a_space_that_looks_like_any_other_makes_no_new_id_or_label(read):
    data = read("e,x\nrun 1,a b\nrun\u00a01,a\u00a0b\nrun 1,a  b\n", episode="e")
    assert (len(data), data.description.labels) == (2, {"x": ("a b",)})


def test_an_open_quote_is_named_by_its_line(read):
    with pytest.raises(ValueError, match=r"log\.csv.*Line: 4"):
        read('Title\nx,note\n0,a\n1,"b\n2,c\n3,d\n')


@pytest.mark.parametrize("form", ["csv", "ndjson", "parquet"])
def test_nanoseconds_are_exact(tmp_path, form):
    stamps, path = 1_700_000_000_000_000_001 + 10 * np.arange(50), tmp_path / f"log.{form}"
    getattr(pl.DataFrame({"t": stamps, "x": np.arange(50), "y": 0.5}), f"write_{form}")(path)
    assert wm.read_table(path, obs=["t", "x"], time="t").next_obs[:, 0].tolist() == stamps[1:].tolist()
    with pytest.raises(ValueError, match="column 't': the integer is too long"):
        wm.read_table(path, obs=["t", "y"])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{20 + step / 10} C" for step in range(50)], r"row 1, column 'x'.*'20\.0 C'.*labels="),
        ([f"{step} kW" for step in range(2000)], r"row 1, column 'x'.*'0 kW'"),
        (["20.5", *["Bad"] * 6000, *np.arange(30) / 7], r"row 2, column 'x'.*'Bad'.*drop_bad_rows"),
        ([20.5, 21, -9999, 19], r"row 3, column 'x': -9999 among values from 19 to 21.*missing="),
        ([0.1, 0.3, 65535, 0.2], "65535 among"),
        ([980, 995, "1.010", "1.025"], r"row 3, column 'x' holds '1\.010', where the point.*decimal="),
    ],
)
def test_cells_that_do_not_mean_what_they_say_are_named(read, cells, message):
    with pytest.raises(ValueError, match=message):
        read("x\n" + lines(cells))


def test_the_options_that_those_errors_offer(read):
    text = "x\n20\n21\n-9999\n19\n18\n"
    assert len(read(text, missing=[])) == 4
    with pytest.warns(UserWarning, match="dropped 1 row"):
        assert read(text, missing=[-9999], drop_bad_rows=True).obs.tolist() == [20, 19]
    assert read("x\n980\n1.010\n", decimal=",", separator=";").next_obs.tolist() == [1010]


@pytest.mark.parametrize("cells", [["1.010", "980.000", "2.500"], [1.125, 2, 2.5], [10, 500, 999], ["1st", "2nd", "x"]])
def test_cells_that_only_resemble_those_are_read(read, cells):
    assert len(read("x\n" + lines(cells))) == 2


def id_walk():
    random = rng()
    ids, places = np.sort(random.choice(50_000, 3000, replace=False)), [0]
    successors = random.integers(3000, size=(3000, 4))
    for choice in random.integers(4, size=30_000):
        places.append(successors[places[-1], choice])
    return ids[places]


def test_ids_stay_ids():
    walk = id_walk()
    data = wm.read_table(pd.DataFrame({"x": walk}), obs="x")
    assert data.observation_space == spaces.Discrete(np.ptp(walk) + 1, start=walk.min())
    assert_same(data.obs, walk[:-1])
    assert np.isin(fit(data, "tabular").sample(data.obs, data.action, rng()).next_obs, walk).all()
    labelled = wm.read_table(pd.DataFrame({"x": walk}), obs="x", labels=["x"])
    assert labelled.to_frame()["x"].astype(int).tolist() == walk[:-1].tolist()


@pytest.mark.parametrize("unit", [1, 50])
@pytest.mark.parametrize("steps", [2000, 100_000])
def test_a_count_is_no_id(unit, steps):
    stock = unit * np.abs(np.cumsum(rng().integers(-60, 61, steps)) % 6000 - 3000)
    assert isinstance(wm.Transitions.from_arrays(obs=stock).observation_space, spaces.Box)


def test_several_files_share_labels_and_no_step_crosses_two(tmp_path):
    paths = [tmp_path / name for name in ("a.csv", "empty.csv", "b.parquet")]
    paths[0].write_text("e,x,mode\n1,0,stop\n1,1,stop\n1,2,stop\n")
    paths[1].write_text("e,x,mode\n")
    pl.DataFrame({"mode": ["go", "go"], "x": [3, 4], "e": 1}).write_parquet(paths[2])
    with pytest.warns(UserWarning, match=r"skipped .*empty\.csv, which has no rows"):
        data = wm.read_table(paths, obs="x", action="mode", episode="e")
    assert (data.obs.tolist(), data.action.tolist(), data.truncated.tolist()) == ([0, 1, 3], [1, 1, 0], [0, 1, 1])
    assert "empty.csv" in str(data)
    paths[1].write_text("x\n1\noops\n2\n")
    with pytest.raises(ValueError, match=r"empty\.csv, data row 2"):
        wm.read_table(paths, obs="x")


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_comes_back_with_its_names_and_labels(tmp_path, library):
    wm.read_table(pd.DataFrame(LOG), **NAMES).save(tmp_path / "data")
    frame = wm.Transitions.load(tmp_path / "data").to_frame(library)
    assert list(frame.columns) == ["x", "mode", "pay", "next_x", "terminated", "truncated", "episode"]
    assert_is_the_log(wm.read_table(frame, obs="x", action="mode", reward="pay", next_obs="next_x"))


def test_the_summary_shows_each_column():
    shown = [" ".join(line.split()) for line in str(wm.read_table(pd.DataFrame(LOG), **NAMES)).splitlines()]
    assert {"x obs number 0.5 to 4", "mode action label 'go', 'été'", "pay reward number 1 to 3.5"} <= set(shown)
    assert {"time t: number, 0 to 3, every 1", "rows 4: 3 steps, 1 last states", "gaps none"} <= set(shown)


def test_a_sum_matches_columns_by_name():
    frame = pd.DataFrame({"x": [1, 2, 3], "y": [70, 80, 90], "u": [0.5, 1, 0], "v": [-5, -6, -7]})
    first = wm.read_table(frame, obs=["x", "y"], action=["u", "v"])
    both = first + wm.read_table(frame, obs=["y", "x"], action=["v", "u"])
    assert_same(rows_of(both), rows_of(first + first))
    assert (both.observation_space, both.action_space) == (first.observation_space, first.action_space)
    with pytest.raises(ValueError, match="Read the same columns"):
        first + wm.read_table(frame.rename(columns={"x": "z"}), obs=["y", "z"], action=["u", "v"])


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_an_idle_log_adds_to_a_driven_one(order):
    logs = [{"x": [20, 20, 21], "u": [0, 0, 0]}, {"x": [20.5, 22, 23.5], "u": [1.5, 2.5, 0]}][order]
    first, second = (wm.read_table(pd.DataFrame(log), obs="x", action="u") for log in logs)
    both = first + second
    assert both.action_space == spaces.Box(0, 2.5, (1,), float)
    assert both.obs.ravel().tolist() == [*logs[0]["x"][:2], *logs[1]["x"][:2]]


def test_the_import_verb_takes_several_files_and_the_same_options(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("température;t\n20;0\n21;1\n-9999;2\n22;3\n", "cp1252")
    options = "--obs température --time t --encoding cp1252 --missing -9999 --drop-bad-rows --time-limit -1"
    main(["import", "a.csv", "b.csv", *options.split()])
    assert "2 dropped for a bad cell" in capsys.readouterr().out
    data = wm.Transitions.load("data.wmd")
    assert (data.obs.tolist(), data.time_limit) == ([20, 20], None)
