"""Figures like the paper's, and its own recipe beside ours at equal time."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from worldmodels.benchmarks import fidelity
from worldmodels.benchmarks.runner import Job, failures, grouped, run_jobs, table
from worldmodels.data import batches
from worldmodels.drawing import MODEL_COLOUR, REAL_COLOUR, save_figure
from worldmodels.fitting import fit
from worldmodels.simulation.pictures import to_rgb

CURVE_ROWS = ("1d-5-vector", "2d-uniform")
_SAMPLES = 7


def run(out: Path, *, workers: int = 1, seconds: float = 30, transitions: int | None = None) -> str:
    """`seconds` is the longest that the paper's recipe is given."""
    save_figure(samples_figure(transitions), out / "samples.png")  # first, so that no timed fit pays for imports
    jobs = []
    for row in CURVE_ROWS:
        for family in ("sgan", "gp-wgan"):
            shared = {"row": row, "family": family, "seed": 0, "transitions": transitions}
            jobs += [
                Job(fidelity.measure, shared | {"draws": 10_000, "steps": steps}) for steps in (10, 30, 100, 300, 1000)
            ]
            paper = shared | {"draws": 1000, "recipe": "paper"}
            jobs += [Job(fidelity.measure, paper | {"seconds": limit}) for limit in (seconds / 5, seconds)]
    results = run_jobs(jobs, out / "figures.json", workers=workers)
    finished = [result for result in results if "error" not in result]

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = dict(zip(CURVE_ROWS, figure.subplots(1, len(CURVE_ROWS), sharey=True), strict=True))
    for (row, family, recipe), runs in grouped(finished, "row", "family", "recipe").items():
        points = np.array([(run["fit_seconds"], run["l1"]) for run in runs]).T
        colour, label = MODEL_COLOUR if family == "sgan" else REAL_COLOUR, f"{family}, {recipe or 'default'} recipe"
        axes[row].loglog(*points, "s--" if recipe else "o-", color=colour, label=label)
        axes[row].set(title=row, xlabel="fit (s)", ylabel="L1")
    axes[CURVE_ROWS[0]].legend(fontsize=8)
    save_figure(figure, out / "l1-against-time.png")

    forms = {"steps_run": ",", "fit_seconds": ".1f", "l1": ".3f", "validity": ".0%", "raw_validity": ".0%"}
    lines = [
        [r["row"], r["family"], r.get("recipe", "default"), *(format(r[name], form) for name, form in forms.items())]
        for r in finished
        if "recipe" in r or r["steps"] == 1000
    ]
    return table(lines, ["row", "family", "recipe", "iterations", "fit (s)", "L1", "valid", "raw valid"]) + failures(
        results
    )


def samples_figure(transitions: int | None) -> Figure:
    """Each network's raw output from one start on a background that it has not seen."""
    row, rng = "backgrounds-uniform", np.random.default_rng(0)
    data, world = fidelity.row_data(row, 0, transitions), fidelity.ROWS[row].make().unwrapped
    start = max(world.states(rng), key=lambda obs: len(world.outcomes(obs, 0)))  # type: ignore[attr-defined]
    figure = Figure(figsize=(1.1 * (_SAMPLES + 2), 3.8))
    figure.subplots_adjust(0.04, 0.02, 0.99, 0.92, wspace=0.08, hspace=0.08)
    for axes, family in zip(figure.subplots(3, _SAMPLES + 1), ("deterministic", "gp-wgan", "sgan"), strict=True):
        model = fit(data, family, seed=0, progress=False)
        drawn = model.sample_raw(*batches.repeat((start[None], np.zeros(1, int)), _SAMPLES), rng)
        for index, (ax, picture) in enumerate(zip(axes, [start, *drawn], strict=True)):
            ax.imshow(to_rgb(picture, model))
            ax.set(xticks=[], yticks=[], title=(f"draw {index}" if index else "start") * (family == "deterministic"))
        axes[0].set_ylabel(family)
    return figure
