"""A forecast as a figure: the past, the bands, the truth if it is known, and what drove them."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from worldmodels.data import batches
from worldmodels.data.matching import matched_to
from worldmodels.data.names import value_names
from worldmodels.data.spaces import as_batch
from worldmodels.data.transitions import Transitions
from worldmodels.drawing import MODEL_COLOUR, REAL_COLOUR, plain, save_figure

if TYPE_CHECKING:
    from worldmodels.model.forecast import Forecast

_MOST_COLUMNS, _MOST_DRIVERS = 8, 4
_DOUBTFUL = 0.1  # the share of draws from which a step is marked as unknown


def plot_forecast(forecast: Forecast, path: str | Path | None, truth: Any) -> Figure:
    about, steps, names = forecast.description, forecast.known.shape[1], forecast.obs_names
    if isinstance(truth, Transitions):
        truth = matched_to(forecast, truth, "the truth").next_obs
    if truth is not None:
        truth = batches.as_matrix(as_batch(forecast.observation_space, truth, "truth", bounded=False))[:steps]
    past = batches.as_matrix(forecast.past_obs)[-max(steps, 20) - 1 :]
    actions = batches.as_matrix(batches.concatenate([forecast.past_actions, forecast.actions]))[1 - len(past) - steps :]
    own, before = len(names) - about.given, np.arange(1 - len(past), 1)
    action_names = about.action_names if about.obs_names else value_names(forecast.action_space, "action")
    # Of too many columns, those that move the most are shown.
    spread = batches.as_matrix(batches.take(forecast.obs, 0))[:, :own].std(axis=0)
    columns = [*np.sort(np.argsort(-spread, kind="stable")[:_MOST_COLUMNS]), *range(own, len(names))[:_MOST_DRIVERS]]
    heights = [2.6 if column < own else 0.9 for column in columns] + [0.9] * len(action_names[:_MOST_DRIVERS])
    figure = Figure(figsize=(9, 1.2 + sum(heights)), layout="constrained")
    axes = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for ax, column in zip(axes, columns, strict=False):
        ax.plot(before, past[:, column], color=REAL_COLOUR, marker="." if len(past) == 1 else None, label="past")
        draws = np.c_[np.full(len(forecast.known), past[-1, column]), forecast.column(column)]
        _draw_bands(ax, draws, is_label=names[column] in about.labels)
        if truth is not None:
            ax.plot(
                np.r_[past[-1, column], truth[:, column]], "--", color="black", linewidth=1.1, label="what happened"
            )
        _name(ax, names[column], "" if column < own else "given", about.labels)
    for ax, name, values in zip(axes[len(columns) :], action_names, actions.T, strict=False):
        ax.stairs(values, np.arange(before[0], steps + 1), baseline=None, color=REAL_COLOUR, linewidth=1.3)
        _name(ax, name, "action", about.labels)
    if (doubtful := np.r_[False, (~forecast.known).mean(axis=0) >= _DOUBTFUL]).any():
        for ax in axes:
            where, edges = doubtful.repeat(2), np.arange(steps + 1).repeat(2) + np.tile([-0.5, 0.5], steps + 1)
            ax.fill_between(
                edges,
                0,
                1,
                where=where,
                transform=ax.get_xaxis_transform(),
                facecolor="none",
                edgecolor="0.7",
                hatch="///",
                linewidth=0,
                label="outside the data",
            )
    axes[-1].set(xlabel="steps from now", xlim=(before[0], steps))
    axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    figure.align_ylabels()
    if path is not None:
        save_figure(figure, path)
    return figure


def _draw_bands(ax: Any, draws: np.ndarray, *, is_label: bool) -> None:
    steps = np.arange(draws.shape[1])
    if is_label:  # codes have no order, so each label shows its probability
        for code in np.unique(draws):
            ax.scatter(steps, np.full(len(steps), code), 80 * (draws == code).mean(axis=0), MODEL_COLOUR, linewidths=0)
        return
    for share, alpha in ((0.9, 0.2), (0.5, 0.3)):
        low, high = np.quantile(draws, [0.5 - share / 2, 0.5 + share / 2], axis=0)
        ax.fill_between(steps, low, high, color=MODEL_COLOUR, alpha=alpha, linewidth=0, label=f"{share:.0%} band")
    ax.plot(steps, draws.mean(axis=0), color=MODEL_COLOUR, label="mean forecast")


def _name(ax: Any, name: str, role: str, labels: Any) -> None:
    ax.set_ylabel(plain(name) + f"\n({role})" * bool(role))
    ax.axvline(0, color="0.5", linewidth=0.8)
    ax.grid(alpha=0.25)
    if name in labels:
        ax.set_yticks(range(len(labels[name])), list(map(plain, labels[name])))
