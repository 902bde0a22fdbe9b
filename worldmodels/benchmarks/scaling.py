"""How the time and peak memory of each stage grow with ten times the data."""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from worldmodels.benchmarks.runner import Result, timed
from worldmodels.data.collect import collect
from worldmodels.data.readers.table import read_table
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.evaluate import evaluate
from worldmodels.fitting import fit

Work = Callable[[], Any]


def peak_gigabytes() -> float:
    """This process's peak memory. Linux's `ru_maxrss` starts from the parent's, so its own count is read there."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    import resource  # not on Windows, where the other benchmarks must still run

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def _walk(rows: int) -> Transitions:
    rng = np.random.default_rng(0)
    states = rng.standard_normal((rows + 1, 4), np.float32)
    return Transitions.from_arrays(obs=states[:-1], next_obs=states[1:], action=rng.integers(2, size=rows))


def _importing(rows: int, folder: Path) -> Work:
    import duckdb

    columns = (
        "i // 500 AS run, i % 500 AS t, random()::FLOAT AS x, random()::FLOAT AS y, i % 3 AS a, random()::FLOAT AS r"
    )
    duckdb.execute(f"COPY (SELECT {columns} FROM range({rows}) t(i)) TO $1 (FORMAT csv)", [str(folder / "log.csv")])
    return lambda: read_table(folder / "log.csv", obs=["x", "y"], action="a", reward="r", episode="run", time="t")


def _saving(rows: int, folder: Path) -> Work:
    data = _walk(rows)
    return lambda: data.save(folder / "data")


def _save_walk(rows: int, folder: Path) -> None:
    _saving(rows, folder)()


def _loading(rows: int, folder: Path) -> Work:
    # Memory freed by a set-up in this process would be reused by the small size only, and flatter it.
    _in_a_fresh_process(_save_walk, rows, folder)
    return lambda: Transitions.load(folder / "data")


def _fitting(rows: int, folder: Path) -> Work:
    data = _walk(rows)
    return lambda: fit(data, "density", seed=0, progress=False)


def _counting(rows: int, folder: Path) -> Work:
    states = np.random.default_rng(0).integers(100, size=rows + 1)
    data = Transitions.from_arrays(obs=states[:-1], next_obs=states[1:])
    return lambda: fit(data, "tabular")


def _evaluating(rows: int, folder: Path) -> Work:
    data = _walk(rows)
    model = fit(data[:1000], "density", steps=10, progress=False)
    return lambda: evaluate(model, data)


# Each stage's smaller size, and the function that sets it up.
STAGES: dict[str, tuple[int, Callable[[int, Path], Work]]] = {
    "collect": (30_000, lambda rows, _: lambda: collect("CartPole-v1", rows, seed=0, progress=False)),
    "import": (1_000_000, _importing),
    "save": (1_000_000, _saving),
    "load": (1_000_000, _loading),
    "fit-density": (100_000, _fitting),
    "fit-tabular": (200_000, _counting),
    "evaluate": (100_000, _evaluating),
}


def growth(stage: str, seed: int) -> Result:
    """Each size runs in a fresh process, whose peak includes the libraries and the set-up."""
    rows = STAGES[stage][0]
    (short, small), (long, large) = (_in_a_fresh_process(_measure, stage, size) for size in (rows, 10 * rows))
    return {
        "rows": 10 * rows,
        "time (s)": long,
        "peak (GB)": large,
        "time, times a tenth's": long / short,
        "peak, times a tenth's": large / small,
    }


def _in_a_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _measure(stage: str, rows: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        return timed(STAGES[stage][1](rows, Path(folder)))[1], peak_gigabytes()
