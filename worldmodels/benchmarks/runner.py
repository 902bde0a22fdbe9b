"""Run a benchmark's jobs through joblib, keeping each result on disk as it arrives."""

import contextlib
import fnmatch
import hashlib
import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import joblib
from tabulate import tabulate
from tqdm.auto import tqdm

import worldmodels.envs
from worldmodels.storage.files import atomic_path, require_replaceable
from worldmodels.training.torch_state import standard_torch

Result = dict[str, Any]
Case = Callable[..., Result]  # from a seed to named figures
_SOURCES = (Path(worldmodels.__file__).parent, Path(worldmodels.envs.__file__).parent)  # apart in a clone
_LIBRARIES = (
    *("sgan-worldmodels", "torch", "numpy", "scipy", "gymnasium", "stable-baselines3", "onnxruntime"),
    *("opencv-python", "opencv-python-headless", "duckdb", "minari"),
)


class Job(NamedTuple):
    function: Callable[..., Result]
    settings: dict[str, Any]  # its keyword arguments, which also identify it in the results file


def run_jobs(jobs: Sequence[Job], path: Path, *, workers: int = 1, progress: bool = True) -> list[Result]:
    """The settings and result of each job. Those that this same code has finished in `path` are not run again.

    To spread the jobs over a cluster, call this inside `joblib.parallel_config(backend=...)`.
    """
    finished = {_key(entry["settings"]): entry for entry in _read(path)}
    machine = _machine()
    code = _code_version(machine)
    current = {key for key, entry in finished.items() if entry.get("code") == code and "error" not in entry}
    waiting = [job for job in jobs if _key(job.settings) not in current]
    if waiting:
        require_replaceable(path)
    for entry in tqdm(
        _attempts(waiting, workers), total=len(waiting), desc=path.stem, unit="job", disable=not progress
    ):
        finished[_key(entry["settings"])] = entry | {"code": code}
        with atomic_path(path) as scratch:
            scratch.write_text(json.dumps({"machine": machine, "results": list(finished.values())}, indent=1))
    return [job.settings | finished[_key(job.settings)] for job in jobs]


def run_cases(
    cases: Mapping[str, Case], path: Path, rows: Sequence[str], seeds: Sequence[int], workers: int
) -> tuple[list[Result], str]:
    """Run each chosen case on each seed. The text has one table for each run of cases that report the same figures."""
    jobs = [
        Job(partial(_run_case, cases[case]), {"case": case, "seed": seed})
        for case in choose(rows, cases, "row")
        for seed in seeds
    ]
    results = run_jobs(jobs, path, workers=workers)
    tables: dict[tuple[str, ...], list[list[str]]] = {}
    for (case,), runs in grouped((result for result in results if "error" not in result), "case").items():
        names = tuple(name for name, value in runs[0].items() if isinstance(value, int | float) and name != "seed")
        tables.setdefault(names, []).append([case, *(summary(runs, name) for name in names)])
    return results, "\n\n".join(table(lines, ["row", *names]) for names, lines in tables.items()) + failures(results)


def _run_case(function: Case, case: str, seed: int) -> Result:
    return function(seed=seed)


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def choose(wanted: Iterable[str], available: Iterable[str], what: str) -> list[str]:
    """The available names that match the wanted shell-style patterns; all of them if none is wanted."""
    names, patterns = list(available), list(wanted) or ["*"]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise ValueError(f"No {what} matches {pattern!r}. Choose from: {', '.join(names)}.")
    return [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def grouped(results: Iterable[Result], *keys: str) -> dict[tuple[Any, ...], list[Result]]:
    groups: dict[tuple[Any, ...], list[Result]] = {}
    for result in results:
        groups.setdefault(tuple(result.get(key) for key in keys), []).append(result)
    return groups


def summary(results: Iterable[Result], key: str, form: str | None = None, *, spread: bool = True) -> str:
    """The median over the runs that finished, with the least and the greatest."""
    values = [result[key] for result in results if result.get(key) is not None]
    if not values:
        return "-"
    low, middle, high = (_formatted(pick(values), form) for pick in (min, statistics.median, max))
    return f"{middle} ({low} to {high})" if spread and low != high else middle


def table(rows: Iterable[Iterable[Any]], headers: Sequence[str]) -> str:
    return tabulate(list(rows), headers, tablefmt="github", disable_numparse=True)


def failures(results: Iterable[Result]) -> str:
    return "".join(f"\nFailed: {result['settings']}: {result['error']}" for result in results if "error" in result)


def _formatted(value: float, form: str | None) -> str:
    return format(value, form or (",.0f" if abs(value) >= 100 else ".3g"))


def _attempts(jobs: Sequence[Job], workers: int) -> Iterator[Result]:
    calls = [joblib.delayed(_attempt)(job) for job in jobs]
    if joblib.parallel.get_active_backend()[0].supports_return_generator:
        yield from joblib.Parallel(workers, return_as="generator_unordered", batch_size=1)(calls)
        return
    with joblib.Parallel(workers, batch_size=1) as parallel:  # Ray's backend cannot stream, so it gets waves
        for start in range(0, len(calls), 2 * workers):
            yield from parallel(calls[start : start + 2 * workers])


def _attempt(job: Job) -> Result:
    try:
        with standard_torch():
            result = {"settings": job.settings, **job.function(**job.settings)}
        return dict(json.loads(json.dumps(result, default=lambda value: value.tolist())))  # NumPy's numbers as Python's
    except Exception as error:  # a failed run is a result, and must not cost the others
        return {"settings": job.settings, "error": f"{type(error).__name__}: {error}"}


def _key(settings: dict[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True)


def _read(path: Path) -> list[Result]:
    try:
        return list(json.loads(path.read_text())["results"]) if path.exists() else []
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a benchmark's results file. Move it, or pick another folder.") from error


def _machine() -> dict[str, Any]:
    libraries = {}
    for name in _LIBRARIES:
        with contextlib.suppress(PackageNotFoundError):  # some are optional
            libraries[name] = version(name)
    return {"system": platform.platform(), "cores": os.cpu_count(), "python": platform.python_version(), **libraries}


def _code_version(machine: dict[str, Any]) -> str:
    """A digest of the package's source files, and of the versions of Python and the main libraries."""
    digest = hashlib.sha256(repr([machine.get(name) for name in ("python", *_LIBRARIES)]).encode())
    for folder in _SOURCES:
        for file in sorted(folder.rglob("[!.]*.py")):
            digest.update(file.relative_to(folder).as_posix().encode() + file.read_bytes())
    return digest.hexdigest()[:16]
