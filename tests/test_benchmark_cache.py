import itertools
import json
import shutil

import numpy as np
import pytest

from worldmodels.benchmarks import runner


@pytest.fixture
def run(tmp_path):
    """Each figure is the number of jobs that had been run by then."""
    calls = itertools.count(1)

    def run(*seeds):
        jobs = [runner.Job(lambda seed: {"call": next(calls)}, {"seed": seed}) for seed in seeds]
        return [result["call"] for result in runner.run_jobs(jobs, tmp_path / "results.json", progress=False)]

    return run


@pytest.mark.parametrize("source", ["worldmodels/benchmarks/runner.py", "envs/grid.py"])
def test_a_change_of_source_runs_each_job_again(run, tmp_path, monkeypatch, source):
    assert run(0, 1) == [1, 2]
    copies = [shutil.copytree(folder, tmp_path / folder.name) for folder in runner._SOURCES]
    monkeypatch.setattr(runner, "_SOURCES", copies)
    assert run(0, 1) == [1, 2]
    (tmp_path / source).write_text((tmp_path / source).read_text() + "changed = True\n")
    assert run(0) == [3]
    assert run(0, 1) == [3, 4]


def test_another_version_of_a_library_runs_the_job_again(run, tmp_path, monkeypatch):
    assert run(0) == [1]
    (tmp_path / "torch-99.dist-info").mkdir()
    (tmp_path / "torch-99.dist-info" / "METADATA").write_text("Name: torch\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert run(0) == [2]


def test_a_result_of_unknown_code_is_not_shown(run, tmp_path):
    (tmp_path / "results.json").write_text(json.dumps({"results": [{"settings": {"seed": 0}, "call": 99}]}))
    assert run(0) == [1]


def test_read_only_results_are_shown_but_not_added_to(run, tmp_path):
    run(0)
    (tmp_path / "results.json").chmod(0o444)
    assert run(0) == [1]
    with pytest.raises(PermissionError, match="read-only"):
        run(1)
    (tmp_path / "results.json").chmod(0o644)
    assert run(1) == [2]


def test_numpys_numbers_are_kept_as_plain_ones(tmp_path):
    job = runner.Job(lambda: {"error of the mean": np.float32(0.5), "curve": np.arange(2)}, {})
    (result,) = runner.run_jobs([job], tmp_path / "results.json", progress=False)
    assert (type(result["error of the mean"]), result["curve"]) == (float, [0, 1])
