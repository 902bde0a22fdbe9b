"""What printing a data set shows."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from tabulate import tabulate

from worldmodels.data import batches

_MOST_COLUMNS, _MOST_LABELS = 40, 6


def summarise(data: Any) -> str:
    if not len(data):
        return f"Transitions: none, for {data.observation_space} and {data.action_space}"
    about = data.description
    pieces = np.count_nonzero(np.diff(data.episode)) + 1
    # A gap cuts an episode in two, but starts no new one.
    episodes = int(data.is_start.sum()) if about.report else pieces
    heading = f"Transitions: {len(data):,} steps in {pieces:,} episodes"
    if episodes != pieces:
        heading = f"Transitions: {len(data):,} steps in {pieces:,} unbroken runs, {episodes:,} from an episode's start"
    lines = [
        ("observations", data.observation_space),
        ("actions", data.action_space),
        ("rewards", f"{data.reward.min():.4g} to {data.reward.max():.4g}, mean {data.reward.mean():.4g}"),
        ("ends", f"{data.terminated.sum():,} terminated, {data.truncated.sum():,} truncated"),
        ("time limit", data.time_limit or "none"),
        *([("source", about.source)] if about.source else []),
    ]
    text = [heading, *map(_line, lines)]
    if about.obs_names:
        table = tabulate(list(_columns(data)), ["column", "role", "kind", "range"], "plain", disable_numparse=True)
        text += ["Columns:", *(f"  {line}" for line in table.splitlines())]
    if about.report:
        text += ["As read:", *map(_line, about.report)]
    return "\n".join(text)


def count_lines(counts: Mapping[str, Mapping[str, int]]) -> Iterator[tuple[str, str]]:
    """For each thing counted, its total and then its parts."""
    for name, parts in counts.items():
        listed = ", ".join(f"{count:,} {reason}" for reason, count in parts.items() if count)
        yield name, f"{sum(parts.values()):,}: {listed}" if listed else "none"


def printable(path: str | os.PathLike) -> str:
    """A path with its bytes that are not UTF-8 spelled out."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _line(entry: tuple[str, Any]) -> str:
    return f"  {entry[0]:<13}{' '.join(str(entry[1]).split())}"


def _columns(data: Any) -> Iterator[tuple[str, ...]]:
    about = data.description
    reward = [about.column_names["reward"]] if "reward" in about.column_names else []
    for role, names, arrays in (
        ("obs", about.obs_names, (data.obs, data.next_obs)),
        ("action", about.action_names, (data.action,)),
        ("reward", reward, (data.reward,)),
    ):
        for index, name in enumerate(names[:_MOST_COLUMNS]):
            columns = [batches.flat(array)[:, index] for array in arrays]
            is_given = role == "obs" and index >= len(names) - about.given
            yield (
                name,
                "given" if is_given else role,
                *_kind_and_range(columns, about.labels.get(name) if role != "reward" else None),
            )
        if len(names) > _MOST_COLUMNS:
            yield f"and {len(names) - _MOST_COLUMNS:,} more", role, "", ""


def _kind_and_range(columns: list[np.ndarray], labels: tuple[str, ...] | None) -> tuple[str, str]:
    if labels:
        shown = ", ".join(repr(label[:20]) for label in labels[:_MOST_LABELS])
        return "label", shown + (f" and {len(labels) - _MOST_LABELS:,} more" if len(labels) > _MOST_LABELS else "")
    low, high = min(column.min() for column in columns), max(column.max() for column in columns)
    whole = max(-low, high) < 2**63 and all((column == np.rint(column)).all() for column in columns)
    ends = [str(int(end)) if whole else f"{end:.6g}" for end in (low, high)]
    return "whole number" if whole else "number", f"always {ends[0]}" if low == high else " to ".join(ends)
