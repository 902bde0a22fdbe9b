"""A log in a table file, as transitions."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import gymnasium as gym
import numpy as np

from worldmodels.data.inference import infer_space
from worldmodels.data.readers.log import Links, Log, link_rows, suspected_resets
from worldmodels.data.readers.table_cells import Cells, Role, read_cells
from worldmodels.data.readers.table_file import Dialect, TableFile
from worldmodels.data.transitions import Description, Transitions

Names = str | Sequence[str]


def read_table(
    path: str | Path,
    *,
    obs: Names,
    action: Names | None = None,
    next_obs: Names | None = None,
    reward: str | None = None,
    terminated: str | None = None,
    truncated: str | None = None,
    episode: str | None = None,
    time: str | None = None,
    ends: Literal["terminated", "truncated"] | None = None,
    history: int = 1,
    drop_bad_rows: bool = False,
    time_limit: int | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    time_format: str | None = None,
    labels: Sequence[str] = (),
) -> Transitions:
    """Read CSV, TSV, Parquet or JSON Lines. The arguments up to `time` name columns; docs/logs.md has the rules.

    Without `next_obs`, the episode's next row is used. `ends` says what an episode's end without a flag means.
    `history` puts that many steps' states, and the actions between them, into each observation.
    `drop_bad_rows` skips rows with a blank or unreadable cell, without joining their neighbours.
    """
    state, actions, following = _listed(obs), _listed(action), _listed(next_obs)
    if not state or (following and len(following) != len(state)):
        raise ValueError(
            f"obs needs at least one column, and next_obs one for each of them; got {obs!r} and {next_obs!r}."
        )
    if ends not in (None, "terminated", "truncated") or history < 1:
        raise ValueError(
            f"ends must be 'terminated' or 'truncated', and history at least 1; got {ends!r} and {history}."
        )
    others: list[tuple[str | None, Role]] = [(episode, "id"), (time, "time"), (terminated, "flag"), (truncated, "flag")]
    roles: dict[str, Role] = {name: role for name, role in [*others, (reward, "number")] if name}
    roles |= dict.fromkeys([*state, *actions, *following], "value")
    dialect = Dialect(separator=separator, decimal=decimal, time_format=time_format, labels=_listed(labels))
    with contextlib.closing(TableFile(Path(path), list(roles), dialect)) as table:
        cells = read_cells(
            table, roles, {later: now for later, now in zip(following, state, strict=False) if later not in state}
        )

        def block(names: Sequence[str]) -> np.ndarray | None:
            return np.hstack([cells.values[name] for name in names]) if names else None

        def column(name: str | None) -> np.ndarray | None:
            return cells.values[name][:, 0] if name else None

        singles = map(column, (reward, terminated, truncated, episode, time))
        log = Log(block(state), block(actions), block(following), *singles)  # type: ignore[arg-type]
        try:
            links = link_rows(log, ends, drop_bad_rows)
        except Log.BadRow as bad:
            raise ValueError(_bad_cell(table, cells, roles, bad.row)) from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    names = _value_names(cells, state), _value_names(cells, actions)
    texts = {name: cells.labels[name] for name in [*state, *actions] if name in cells.labels}
    cells.values.clear()
    for note in [*links.warnings, *suspected_resets(log, links)]:
        warnings.warn(f"{path}: {note}", stacklevel=2)
    summary = f"{len(log.obs):,} rows" + (f", {links.dropped:,} dropped for bad cells" if links.dropped else "")
    description = Description(obs_names=names[0], action_names=names[1], labels=texts, source=summary)
    data = _transitions(log, links, description, time_limit)
    return data if history == 1 else _with_history(data, history)


def _listed(names: Names | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or [])


def _value_names(cells: Cells, columns: list[str]) -> tuple[str, ...]:
    widths = {name: range(cells.values[name].shape[1]) for name in columns}
    return tuple(f"{name}[{index}]" if name in cells.lists else name for name in columns for index in widths[name])


def _bad_cell(table: TableFile, cells: Cells, roles: dict[str, Role], row: int) -> str:
    def is_bad(name: str) -> bool:
        values = cells.values[name][row]
        return not (np.isin(values, (0, 1)) if roles[name] == "flag" else np.isfinite(values)).all()

    name = next(filter(is_bad, reversed(roles)))
    text = table.text_at(name, row)
    expected = {
        "flag": "0, 1, True or False",
        "id": "an episode id",
        "time": "a number or a year-first date (for other dates pass time_format, such as '%d/%m/%Y')",
    }.get(roles[name], "a label" if name in cells.labels else "a number")
    if name in cells.lists:
        expected = f"a list of {cells.values[name].shape[1]} numbers"
    return (
        f"{table.path}, data row {row + 1}, column {name!r}: expected {expected}, found "
        f"{repr(text[:60]) if text else 'a blank'}. "
        "Mend it, or skip such rows with drop_bad_rows=True (--drop-bad-rows)."
    )


def _typed(*arrays: np.ndarray, bounded: bool = False) -> tuple[gym.Space, list[np.ndarray]]:
    """Columns that hold only whole numbers are integers, however they were written: spreadsheets drop a '.0'."""
    if all((array == np.rint(array)).all() and np.abs(array).max() < 2**53 for array in arrays):
        arrays = tuple(array.astype(np.int64) for array in arrays)
    space = infer_space(*arrays, bounded=bounded)
    if isinstance(space, gym.spaces.MultiDiscrete) and space.shape == (1,):
        return gym.spaces.Discrete(space.nvec[0], start=space.start[0]), [array[:, 0] for array in arrays]
    return space, list(arrays)


def _transitions(log: Log, links: Links, description: Description, time_limit: int | None) -> Transitions:
    rows = links.rows
    next_obs = log.obs[links.next_rows] if log.next_obs is None else log.next_obs[rows]
    observation_space, (obs, next_obs) = _typed(log.obs[rows], next_obs)
    action_space, (action,) = _typed(np.zeros((len(rows), 1)) if log.action is None else log.action[rows], bounded=True)
    return Transitions(
        obs=obs,
        action=action,
        reward=np.zeros(len(rows)) if log.reward is None else log.reward[rows],
        next_obs=next_obs,
        terminated=links.terminated,
        truncated=links.truncated,
        episode=links.chain,
        is_start=links.is_start,
        observation_space=observation_space,
        action_space=action_space,
        time_limit=time_limit or links.longest,
        description=description,
    )


def _with_history(data: Transitions, history: int) -> Transitions:
    """Append each past step's state and action, newest first.

    Before an episode's start, its first state and the least action stand in. After a gap nothing can, so the
    rows whose past lies in the gap are left out.
    """
    index, old = np.arange(len(data)), data.description
    first = np.searchsorted(data.episode, data.episode)
    obs, next_obs = (array.reshape(len(data), -1) for array in (data.obs, data.next_obs))
    action = data.action.reshape(len(data), -1)[:, : len(old.action_names)]

    def past(lag: int) -> list[np.ndarray]:
        rows = np.maximum(index - lag, first)
        return [obs[rows], np.where((index - lag >= first)[:, None], action[rows], action.min(axis=0))]

    lags = range(1, history)
    space, (obs, next_obs) = _typed(
        np.hstack([obs, *(part for lag in lags for part in past(lag))]),
        np.hstack([next_obs, *(part for lag in lags for part in past(lag - 1))]),
    )
    added = {f"{name}[t-{lag}]": name for lag in lags for name in (*old.obs_names, *old.action_names)}
    labels = {**old.labels, **{new: old.labels[name] for new, name in added.items() if name in old.labels}}
    description = dataclasses.replace(old, obs_names=(*old.obs_names, *added), labels=labels)
    stacked = dataclasses.replace(data, obs=obs, next_obs=next_obs, observation_space=space, description=description)
    return stacked[data.is_start[first] | (index - first >= history - 1)]
