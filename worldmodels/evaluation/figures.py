"""Pictures of reports."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from worldmodels.drawing import MODEL_COLOUR, REAL_COLOUR, plain
from worldmodels.envs.grid import GridWorld
from worldmodels.evaluation.exact import ExactReport, PairScore
from worldmodels.evaluation.held_out import HeldOutReport
from worldmodels.evaluation.report import warning_lines


def report_figure(report: ExactReport | HeldOutReport) -> Figure:
    if isinstance(report, HeldOutReport):
        return _held_out_figure(report)
    figure = Figure(figsize=(9, 4), layout="constrained")
    scatter, histogram = figure.subplots(1, 2)
    _draw_scatter(scatter, report)
    histogram.hist([pair.l1 for pair in report.pairs], bins=20, color=MODEL_COLOUR)
    histogram.set(xlabel="L1 (0 to 2)", ylabel="(state, action) pairs", title=f"valid draws: {report.validity:.1%}")
    return figure


def grid_figure(grid: GridWorld, reports: Mapping[str, ExactReport], cell: tuple[int, int], action: int) -> Figure:
    """Above, where a step from `cell` leads, in truth and in each model. Below, each probability against its truth."""
    figure = Figure(figsize=(2.7 * (len(reports) + 1), 5.6), layout="constrained")
    axes = figure.subplots(2, len(reports) + 1)
    free = np.argwhere(~grid.walls).tolist()

    def pair_at(report: ExactReport) -> PairScore:
        obs = grid.legal_states(report.pairs[0].obs)[free.index(list(cell))]
        return next(pair for pair in report.pairs if pair.action == action and np.array_equal(pair.obs, obs))

    tables = {"true": pair_at(next(iter(reports.values()))).true}
    tables |= {name: pair_at(report).learned for name, report in reports.items()}
    for ax, (name, table) in zip(axes[0], tables.items(), strict=True):
        odds = np.zeros(grid.walls.shape)
        for index, share in table.items():
            row, column = free[index]  # type: ignore[call-overload]
            odds[row, column] = share
            ax.text(
                column,
                row,
                f"{share:.2f}" * (share >= 0.005),
                ha="center",
                va="center",
                color="white" if share > 0.5 else "black",
            )
        ax.imshow(odds, cmap="Oranges", vmin=0, vmax=1)
        ax.plot(cell[1], cell[0], "o", color=REAL_COLOUR)
        ax.set(title=name, xticks=[], yticks=[])
    axes[1, 0].axis("off")
    caption = "Above: where one step\nfrom the dot leads.\n\nRight: every outcome of\nevery state and action."
    axes[1, 0].text(0.5, 0.5, caption, ha="center", va="center", fontsize=11)
    for ax, report in zip(axes[1, 1:], reports.values(), strict=True):
        _draw_scatter(ax, report)
    return figure


def _draw_scatter(ax: Any, report: ExactReport) -> None:
    points = [(p.true.get(key, 0), p.learned.get(key, 0)) for p in report.pairs for key in {*p.true, *p.learned}]
    ax.plot([0, 1], [0, 1], color=REAL_COLOUR, linewidth=0.8)
    ax.scatter(*np.array(points).T, s=12, alpha=0.5, color=MODEL_COLOUR, linewidths=0)
    ax.set(xlabel="true probability", ylabel="learned probability", title=f"{report.family}: L1 {report.l1:.3f}")


def _held_out_figure(report: HeldOutReport) -> Figure:
    figure = Figure(figsize=(12, 7), layout="constrained")
    figure.suptitle(f"{report.family} on {report.rows:,} held-out steps")
    (errors, drift, ranks), (columns, coverage, notes) = figure.subplots(2, 3)
    scores = {"next state": report.energy, "reward": report.reward_error, "termination": report.termination_error}
    for ax, named, title in ((errors, scores, "One-step error"), (columns, report.columns, "Error by column")):
        shown = {plain(name): s.model / s.baseline for name, s in named.items() if s.baseline > 0}
        ax.bar_label(ax.barh(list(shown), list(shown.values()), color=MODEL_COLOUR), fmt="%.3g", padding=3)
        ax.axvline(1, color=REAL_COLOUR, linestyle="--")
        ax.set(title=title, xlabel="as a share of 'nothing changes'", xlim=(0, 1.2 * max([1, *shown.values()])))
        ax.invert_yaxis()
        ax.set_visible(bool(shown))

    ours, still = np.array(list(report.drift.values())).T
    drift.plot(list(report.drift), ours, "o-", color=MODEL_COLOUR, label=report.family)
    drift.plot(list(report.drift), still, "o--", color=REAL_COLOUR, label="nothing changes")
    drift.set(title="Drift", xlabel="steps", ylabel="energy score", xscale="log", xticks=list(report.drift))
    drift.xaxis.set_major_formatter(ScalarFormatter())
    drift.minorticks_off()
    drift.legend()

    bins = len(report.rank_histogram)
    ranks.bar(np.arange(bins) / bins, report.rank_histogram, 0.95 / bins, align="edge", color=MODEL_COLOUR)
    ranks.axhline(1 / bins, color=REAL_COLOUR, linestyle="--")
    ranks.set(title="Calibration (flat is right)", xlabel="rank of the real step among the draws", ylabel="share")
    ranks.yaxis.set_major_locator(MaxNLocator(5))

    shares = {"states": report.state_coverage, "actions": report.action_coverage, "rewards": report.reward_coverage}
    coverage.bar_label(coverage.bar(list(shares), list(shares.values()), color=MODEL_COLOUR), fmt="{:.1%}")
    coverage.set(title="Covered by the training data", ylim=(0, 1.1))

    likelihood = [] if report.log_likelihood is None else [f"Log-likelihood: {report.log_likelihood:.4g} a step"]
    lines = [*likelihood, *(warning_lines(report.warnings) or ["No warnings."])]
    notes.axis("off")
    notes.text(0, 1, plain("\n\n".join(textwrap.fill(line, 52) for line in lines)), va="top", fontsize=9)
    return figure
