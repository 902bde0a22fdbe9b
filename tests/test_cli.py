import json
import re
import shlex
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import Counter
from PIL import Image

import worldmodels as wm
from worldmodels.benchmarks import fidelity
from worldmodels.cli import main

gym.register(
    "Fragile-v0", lambda fail_at=None: Counter(fail_at, RuntimeError("the rig\nbroke")), disable_env_checker=True
)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command, fails=False):
        if not fails:
            main(shlex.split(command))
            return capsys.readouterr().out
        with pytest.raises(SystemExit) as caught:
            main(shlex.split(command))
        assert caught.value.code != 0
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def test_from_an_env_to_an_agent(run):
    assert "2,000 steps" in run("collect FrozenLake-v1 -a is_slippery=false -a map_name=4x4 --steps 2000")
    assert "nothing changes" in run("fit data.wmd -m sgan -O steps=100 --hold-out 0.1")
    assert json.loads(run("evaluate model.wm FrozenLake-v1 -a is_slippery=False --json"))["l1"] < 0.3
    assert "energy score" in run("evaluate model.wm data.wmd --plot")
    assert "real" in run("train model.wm --steps 64 -O n_steps=8 --env FrozenLake-v1")
    assert re.search(r"obs +action +value.*imagined return", run("train model.wm --algorithm value-iteration"), re.S)
    assert "imagined return" in run("train model.wm --algorithm mpc -O horizon=2 --episodes 2")
    run("rollout model.wm FrozenLake-v1 --policy agent.zip")
    assert Image.open("rollout.png").width == Image.open("report.png").width * 8 // 12


def test_pictures_roll_out_as_a_gif(run, quick_model):
    quick_model("SGANGrid2D-v0", "tabular").save("grid.wm")
    run("rollout grid.wm SGANGrid2D-v0 --steps 3")
    assert Image.open("rollout.gif").n_frames == 4


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_train_reaches_dyna(run, algorithm):
    command = f"train --algorithm {algorithm} --env SGANGrid1D-v0 --family tabular --steps 64 --real-steps"
    run(f"{command} 40")
    assert "--resume" in run(f"{command} 40 --force", fails=True)
    run(f"{command} 50 --force --resume")
    assert len(wm.Transitions.load("agent.wmd")) == 50
    assert "10 steps" in run("collect SGANGrid1D-v0 --policy agent.zip --steps 10")


def test_import_reads_a_table(run):
    Path("log.csv").write_text("x,y,a\n0.5,1,go\n1.5,2,stop\n2.5,3,\n")
    assert "2 steps in 1 episodes" in run("import log.csv --obs x,y --action a")
    assert "--obs" in run("import log.csv -o other", fails=True)
    assert "does not apply to a table" in run("import log.csv --obs x --stride 2 -o other", fails=True)
    assert "also an input" in run("import log.csv --obs x -o log.csv --force", fails=True)


def test_import_reads_video_and_minari(run, public_data):
    assert "6 steps" in run(f"import {public_data}/marble_single3.gif")
    assert "6,729 steps" in run(f"import {public_data}/minari/D4RL/door/human-v2 --force")


def test_a_broken_collection_is_kept_and_continued(run):
    line = run("collect Fragile-v0 -a fail_at=31 --steps 100", fails=True)
    assert line == "Error: the rig broke. The work so far is in data.partial.wmd; go on with --resume data.partial.wmd."
    assert "100 steps" in run("collect Fragile-v0 --steps 100 --resume data.partial.wmd")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("collect Absent-v0 -o x", "Absent"),
        ("collect CartPole-v1", "already exists"),
        ("collect CartPole-v1 -a wind -o x", "NAME=VALUE"),
        ("fit data.wmd -m gan", "Unknown model family"),
        ("fit data.wmd -o data.wmd --force", "also an input"),
        ("fit data.wmd -o data.wmd/model", "not a writable folder"),
        ("evaluate data.wmd CartPole-v1", "is a data set, not a model"),
        ("import absent.mp4 -o x", "absent.mp4"),
        ("train", "either a MODEL"),
        ("benchmark fidelity --row 3d", "No row matches"),
    ],
)
def test_a_failure_is_one_line_and_costs_nothing(run, command, message):
    run("collect CartPole-v1 --steps 300")
    before = Path("data.wmd").read_bytes()
    assert message in run(command, fails=True)
    assert ([path.name for path in Path().iterdir()], Path("data.wmd").read_bytes()) == (["data.wmd"], before)


def test_a_benchmark_goes_on_where_it_stopped_and_counts_failures(run, monkeypatch):
    command = "benchmark fidelity --row 1d-5-vector --family tabular -O transitions=5000 --seed 0"
    assert "0 of 1" in run(command)
    monkeypatch.setattr(fidelity, "fit", lambda *_, **__: 1 / 0)
    assert "1 of 2" in run(f"{command} --seed 1")
    first, second = json.loads(Path("results/fidelity.json").read_text())["results"]
    assert first["l1"] < 0.1
    assert "ZeroDivisionError" in second["error"]
