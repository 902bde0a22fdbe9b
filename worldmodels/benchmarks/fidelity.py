"""The paper's grid experiments: how close each family comes to the true transition probabilities."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from worldmodels.benchmarks.runner import Job, Result, choose, failures, grouped, run_jobs, summary, table, timed
from worldmodels.benchmarks.worlds import PaintedGrid
from worldmodels.data.collect import collect
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.evaluate import evaluate
from worldmodels.families import FAMILIES
from worldmodels.fitting import fit

PAPER_FAMILIES = ("sgan", "gp-wgan", "deterministic")
FAILED_L1 = 1.0  # a run this far off has collapsed


class Row(NamedTuple):
    make: Callable[[], gym.Env]
    transitions: int = 100_000


def _rows() -> dict[str, Row]:
    chain = partial(gym.make, controlled=False, max_episode_steps=1)
    rows = {
        f"1d-{size}-{form}": Row(partial(chain, "SGANGrid1D-v0", size=size, observation=form))
        for form in ("vector", "image")
        for size in (5, 10, 20)
    }
    grids = {"2d": ("", 100_000), "obstacle": ("Obstacle", 100_000), "backgrounds": ("RandomBackground", 33_554)}
    for prefix, make in (("", chain), ("task-", gym.make)):
        for name, (kind, count) in grids.items():
            for dynamics in ("uniform", "russell-norvig"):
                rows[f"{prefix}{name}-{dynamics}"] = Row(
                    partial(make, f"SGANGrid2D{kind}-v0", dynamics=dynamics), count
                )

    def painted(*args: Any, **kwargs: Any) -> Row:
        return Row(lambda: gym.wrappers.TimeLimit(PaintedGrid(*args, **kwargs), 1))

    return rows | {
        "other-colour": painted((3, 7), (6, 6, 3), np.uint8, (0.6, 0.2, 0.05, 0.15), walls=[(1, 2), (0, 5)]),
        "other-rare": painted((7, 6), (3, 2, 1), np.float64, (0.87, 0.1, 0.03, 0.0)),
        "other-torus": painted((4, 6), (1, 1, 2), np.int16, (0.4, 0.3, 0.03, 0.27), wrap=True),
        "other-windy": painted((4, 7), (5, 5, 3), np.float32, (0.8, 0.1, 0.0, 0.1), wind=0.3),
    }


ROWS = _rows()


@lru_cache(maxsize=1)
def row_data(row: str, seed: int, transitions: int | None) -> Transitions:
    return collect(ROWS[row].make(), transitions or ROWS[row].transitions, seed=seed, progress=False)


def measure(
    row: str, family: str, seed: int, transitions: int | None, draws: int, seconds: float | None = None, **options: Any
) -> Result:
    """With `seconds`, train for as many steps as a short trial says will fit into that time."""
    data = row_data(row, seed, transitions)
    if seconds is not None:
        short, long = (timed(fit, data, family, progress=False, steps=n, **options)[1] for n in (12, 24))
        options["steps"] = max(1, 12 + round(12 * (seconds - short) / max(long - short, long / 20)))
    model, fit_seconds = timed(fit, data, family, seed=seed, progress=False, **options)
    report: Any = evaluate(model, ROWS[row].make(), seed=seed, draws=draws)
    rare = [pair.learned.get(state, 0) / p for pair in report.pairs for state, p in pair.true.items() if p < 0.04]
    extras = {
        "fit_seconds": fit_seconds,
        "steps_run": options.get("steps"),
        "rare_kept": np.mean(rare) if rare else None,
    }
    return dict(report.to_dict(), **extras)


def run(
    out: Path,
    *,
    rows: Sequence[str] = (),
    families: Sequence[str] = (),
    seeds: Sequence[int] = (0, 1, 2),
    transitions: int | None = None,
    draws: int = 10_000,
    workers: int = 1,
    **options: Any,
) -> str:
    """`options` go to `measure`: `recipe="paper"` and `seconds`, or any option of `fit`."""
    names = choose(families, PAPER_FAMILIES if options.get("recipe") == "paper" else FAMILIES, "family")
    shared = {"transitions": transitions, "draws": draws}
    jobs = [
        Job(measure, {"row": row, "family": family, "seed": seed} | shared | ({} if family == "tabular" else options))
        for row in choose(rows, ROWS, "row")
        for seed in seeds
        for family in names
    ]
    results = run_jobs(jobs, out / "fidelity.json", workers=workers)
    lines = [
        [
            *key,
            summary(runs, "l1", ".3f"),
            *(summary(runs, name, ".1%", spread=False) for name in ("validity", "raw_validity")),
            summary(runs, "fit_seconds", ".1f", spread=False),
            summary(runs, "rare_kept", ".2f", spread=False),
            f"{sum(run.get('l1', FAILED_L1) >= FAILED_L1 for run in runs)} of {len(runs)}",
        ]
        for key, runs in grouped(results, "row", "family").items()
    ]
    return table(lines, ["row", "family", "L1", "valid", "raw valid", "fit (s)", "rare kept", "failed"]) + failures(
        results
    )
