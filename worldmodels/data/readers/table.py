"""A log in tables, as transitions."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from worldmodels.data.clock import RowError
from worldmodels.data.episodes import Links, Log, blank_rows, finite_rows, link_rows
from worldmodels.data.inference import choose_time_limit, typed_columns
from worldmodels.data.readers import table_checks
from worldmodels.data.readers.history import with_history
from worldmodels.data.readers.resets import suspected_resets
from worldmodels.data.readers.table_cells import Cells, Role, read_cells
from worldmodels.data.readers.table_file import Dialect, EmptyTable, Table, workspace
from worldmodels.data.summary import count_lines, printable
from worldmodels.data.transitions import Description, Transitions

Names = str | Sequence[str]

_ROLES: dict[str, Role] = {"episode": "id", "time": "time", "terminated": "flag", "truncated": "flag"}
_ROLES |= {"reward": "number", "next_obs": "value", "action": "value", "obs": "value"}


def read_table(
    source: Any = None,
    *,
    obs: Names,
    action: Names | None = None,
    next_obs: Names | None = None,
    reward: str | None = None,
    terminated: str | None = None,
    truncated: str | None = None,
    episode: str | None = None,
    time: str | None = None,
    given: Names | None = None,
    ends: Literal["terminated", "truncated"] | None = None,
    history: int = 1,
    drop_bad_rows: bool = False,
    time_limit: int | None = None,
    interval: float | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    time_format: str | None = None,
    labels: Sequence[str] = (),
    missing: Sequence[float] | None = None,
    path: str | Path | None = None,
) -> Transitions:
    """Read CSV, TSV, Parquet, JSON Lines, .xlsx, a pandas or Polars frame, or a list of these.

    The arguments from `obs` to `given` name columns; docs/logs.md has the rules. `path` is another name for `source`.
    Without `next_obs`, the episode's next row is used. `ends` says what an episode's end without a flag means.
    `given` columns are supplied by the world and controlled by nobody, such as the weather; they end the observation.
    `history` puts that many steps' states, and the actions between them, into each observation.
    `drop_bad_rows` skips rows with a blank or unreadable cell, without joining their neighbours.
    Printing the result shows how each column was read and what became of each row.
    """
    if (source is None) == (path is None):
        raise TypeError("read_table needs one source: a path, a data frame, or a list of them.")
    chosen = (episode, time, terminated, truncated, reward, next_obs, action, obs)
    names = dict(zip(_ROLES, map(_listed, chosen), strict=True))
    _check_request(names, ends, history, interval)
    supplied = _checked_given(_listed(given), names)
    dialect = Dialect(
        encoding=encoding,
        sheet=sheet,
        separator=separator,
        decimal=decimal,
        time_format=time_format,
        labels=_listed(labels),
        missing=None if missing is None else np.ravel(missing).astype(float).tolist(),
    )
    roles = {name: role for role, columns in names.items() for name in columns}
    roles |= dict.fromkeys(supplied, "obs")
    kinds = {name: _ROLES[role] for name, role in roles.items()} | dict.fromkeys(names["time"], _ROLES["time"])
    twins = {later: now for later, now in zip(names["next_obs"], names["obs"], strict=False) if roles[later] != "obs"}
    with workspace() as (db, folder):
        tables, skipped = _open(path if source is None else source, kinds, dialect, db, folder)
        cells = read_cells(tables, kinds, twins, dialect)
        _check_numbers(cells, roles, dialect)
        names["obs"] = names["obs"] + supplied
        title = tables[0].name + (f" and {len(tables) - 1:,} more" if len(tables) > 1 else "")
        try:
            links = link_rows(_log(cells, names), ends, drop_bad_rows=drop_bad_rows, interval=interval)
        except RowError as error:
            cause = f"{cells.place(error.row)}: {error}" if str(error) else None
            raise ValueError(cause or table_checks.describe_bad_row(cells, error.row, roles)) from None
        except ValueError as error:
            raise ValueError(f"{title}: {error}") from None
    description = _describe(cells, names, links, Path(title).name)  # folders would travel with a shared model
    description = dataclasses.replace(description, given=sum(cells.columns[name].width for name in supplied))
    data = _transitions(cells, names, links, description, choose_time_limit(time_limit, links.longest))
    notes = [*skipped, *links.warnings]
    if not names["next_obs"] and len(jumps := suspected_resets(data)):
        notes.append(
            f"{len(jumps):,} jump(s) look like unmarked resets, the first into "
            f"{cells.place(links.next_rows[jumps].min())}. If they are, name an episode or end column."
        )
    for note in notes:
        warnings.warn(f"{title}: {note}", stacklevel=2)
    if history > 1:
        data = with_history(data, history)
        links.counts["rows"] |= {"steps": len(data), "dropped as their past is in a gap": len(links.rows) - len(data)}
    report = (*description.report, *count_lines(links.counts), *(("warning", note) for note in notes))
    return dataclasses.replace(data, description=dataclasses.replace(data.description, report=report))


def _listed(names: Any) -> list[str]:
    """A frame's columns may be named by numbers."""
    many = isinstance(names, Iterable) and not isinstance(names, str)
    return list(map(str, names)) if many else [] if names is None or names == "" else [str(names)]


def _check_request(names: dict[str, list[str]], ends: str | None, history: int, interval: float | None) -> None:
    state, following = names["obs"], names["next_obs"]
    if not state or (following and len(following) != len(state)):
        raise ValueError(
            f"obs needs at least one column, and next_obs one for each of them; got {state} and {following}."
        )
    if ends not in (None, "terminated", "truncated") or history < 1:
        raise ValueError(
            f"ends must be 'terminated' or 'truncated', and history at least 1; got {ends!r} and {history}."
        )
    if interval is not None and not (names["time"] and interval > 0):
        raise ValueError(f"interval must be positive, and needs a time column; got {interval}.")
    for role, columns in names.items():
        if _ROLES[role] != "value" and len(columns) > 1:
            raise ValueError(f"{role} takes one column, got {columns}. Combine them into one.")


def _checked_given(given: list[str], names: dict[str, list[str]]) -> list[str]:
    """A column that is in `obs` too moves to the end. One may also be the time, as the hour of a day is."""
    if both := set(given) & {*names["action"], *names["reward"], *names["next_obs"]}:
        raise ValueError(
            f"{min(both)!r} is given, so it cannot also be an action, a reward or a next_obs. Name it once."
        )
    own = [name not in given for name in names["obs"]]
    if not any(own):
        raise ValueError(
            "Every column of obs is given, which leaves nothing to predict. Name the plant's state in obs."
        )
    for role in ("obs", "next_obs"):
        names[role] = [name for name, is_own in zip(names[role], own, strict=False) if is_own]
    return list(dict.fromkeys(given))


def _open(
    source: Any, roles: dict[str, Role], dialect: Dialect, db: Any, folder: Path
) -> tuple[list[Table], list[str]]:
    """The tables that have rows, and a note for each of the others."""
    single = isinstance(source, str) or hasattr(type(source), "columns") or hasattr(source, "keys")
    single = single or not isinstance(source, Iterable)
    sources = [source] if single else list(source)
    tables, skipped, seen = [], [], set()
    for index, item in enumerate(sources):
        if isinstance(item, str | os.PathLike):
            item, name = Path(item), printable(item)
            if item.resolve() in seen:
                skipped.append(f"skipped {name}, which is listed twice.")
                continue
            seen.add(item.resolve())
        elif type(item).__module__.partition(".")[0] in ("pandas", "polars") and hasattr(type(item), "columns"):
            name = "the frame" if single else f"frame {index + 1}"
        else:
            raise TypeError(
                f"read_table takes paths and pandas or Polars frames, got {type(item).__name__}. "
                "For arrays, use Transitions.from_arrays."
            )
        try:
            tables.append(Table(item, name, roles, dialect, db, folder / str(index)))
        except EmptyTable:
            if not tables and index == len(sources) - 1:
                raise
            skipped.append(f"skipped {name}, which has no rows.")
    if not tables:
        raise ValueError("There is no table with rows to read. Check the list of paths.")
    return tables, skipped


def _check_numbers(cells: Cells, roles: dict[str, str], dialect: Dialect) -> None:
    for name, column in cells.columns.items():
        if column.kind == "number" and dialect.decimal is None:
            table_checks.require_one_meaning_of_marks(cells, name)
        # A reward of -999 is usually meant.
        if column.kind in ("number", "list") and _ROLES[roles[name]] == "value" and dialect.missing is None:
            table_checks.require_no_missing_codes(cells, name)


def _log(cells: Cells, names: dict[str, list[str]]) -> Log:
    def parts(*roles: str) -> list[np.ndarray]:
        return [cells.columns[name].values for role in roles for name in names[role]]

    def single(role: str) -> Any:
        return parts(role)[0][:, 0] if names[role] else None

    has_step = finite_rows(cells.rows, *parts("action", "reward", "next_obs"))
    for flag in parts("terminated", "truncated"):
        has_step &= (flag[:, 0] == 0) | (flag[:, 0] == 1)
    time, clock = single("time"), cells.columns[names["time"][0]] if names["time"] else None
    if clock and clock.lost_digits is not None:
        time = time - np.nanmin(time) + clock.lost_digits[:, 0]
    return Log(
        obs=tuple(parts("obs")),
        reward=single("reward"),
        has_state=finite_rows(cells.rows, *parts("obs")),
        has_step=has_step,
        no_step=blank_rows(cells.rows, *(parts("action", "next_obs") or parts("reward"))),
        terminated=single("terminated") == 1 if names["terminated"] else None,
        truncated=single("truncated") == 1 if names["truncated"] else None,
        episode=single("episode"),
        time=time,
        time_of_day=bool(clock and clock.kind == "time of day"),
        states=(np.hstack(parts("obs")[: len(names["next_obs"])]), np.hstack(parts("next_obs")))
        if names["next_obs"]
        else None,
        file_starts=cells.starts,
    )


def _describe(cells: Cells, names: dict[str, list[str]], links: Links, title: str) -> Description:
    def value_names(role: str) -> tuple[str, ...]:
        columns = ((name, cells.columns[name]) for name in names[role])
        return tuple(f"{name}[{i}]" if c.kind == "list" else name for name, c in columns for i in range(c.width))

    report = [("source", title + (f", with {cells.empty_rows:,} empty row(s) skipped" if cells.empty_rows else ""))]
    for name in names["time"]:
        column = cells.columns[name]
        first, last = np.nanmin(column.values), np.nanmax(column.values)
        span = f"{first:.12g} to {last:.12g}, every {links.interval:.4g}"
        if column.kind != "number":
            cut = 11 if column.kind == "time of day" else 0
            span = " to ".join(str(np.datetime64(int(end), "s"))[cut:] for end in (first, last))
            span += f", every {links.interval:.6g} s"
        report.append(("time", f"{name}: {column.kind}, {span}"))
    report += [
        (role, ", ".join(names[role])) for role in ("next_obs", "episode", "terminated", "truncated") if names[role]
    ]
    own_names = {f"next_{now}": later for now, later in zip(value_names("obs"), value_names("next_obs"), strict=False)}
    own_names |= {role: name for role in ("reward", "terminated", "truncated") for name in names[role]}
    labels = {name: cells.columns[name].labels for name in [*names["obs"], *names["action"]]}
    return Description(
        obs_names=value_names("obs"),
        action_names=value_names("action"),
        labels={name: texts for name, texts in labels.items() if texts},
        column_names=own_names,
        report=tuple(report),
    )


def _transitions(
    cells: Cells, names: dict[str, list[str]], links: Links, description: Description, time_limit: int | None
) -> Transitions:
    for name in set(cells.columns).difference(*(names[role] for role in ("obs", "next_obs", "action", "reward"))):
        del cells.columns[name]  # to make room
    rows = links.rows
    states = [(names["obs"], rows), (names["next_obs"] or names["obs"], links.next_rows)]
    both = _gather(cells, states)
    if names["next_obs"] and (given := description.given):  # these have no columns of their own for the next values
        later = np.arange(len(rows)) + np.r_[np.diff(links.chain) == 0, False]
        both[1] = np.c_[both[1], both[0][later, -given:]]
    observation_space, (obs, next_obs) = typed_columns(*both)
    actions = _gather(cells, [(names["action"], rows)]) if names["action"] else [np.zeros((len(rows), 1), np.int64)]
    action_space, (action,) = typed_columns(*actions, bounded=True)
    return Transitions(
        obs=obs,
        action=action,
        reward=cells.columns[names["reward"][0]].values[rows, 0] if names["reward"] else np.zeros(len(rows)),
        next_obs=next_obs,
        terminated=links.terminated,
        truncated=links.truncated,
        episode=links.chain,
        is_start=links.is_start,
        observation_space=observation_space,
        action_space=action_space,
        time_limit=time_limit,
        description=description,
    )


def _gather(cells: Cells, blocks: list[tuple[list[str], np.ndarray]]) -> list[np.ndarray]:
    """Each block's columns side by side, at its rows. All are int64 if a float would lose digits of one."""
    arrays = []
    for names, rows in blocks:
        columns = [values for name in names for values in cells.columns[name].values.T]
        arrays.append(np.empty((len(rows), len(columns))))
        for target, values in zip(arrays[-1].T, columns, strict=True):
            target[:] = values[rows]
    lost = {name: cells.columns[name].lost_digits for names, _ in blocks for name in names}
    long = {name: digits for name, digits in lost.items() if digits is not None}
    if long and not any((array % 1).any() or np.abs(array).max() >= 2**63 for array in arrays):
        return [
            array.astype(np.int64)
            + np.hstack([long.get(name, np.zeros(cells.columns[name].values.shape, np.int8)) for name in names])[rows]
            for array, (names, rows) in zip(arrays, blocks, strict=True)
        ]
    for name, digits in long.items():
        if digits.any():
            raise ValueError(
                f"{cells.place(int(digits.any(axis=1).argmax()))}, column {name!r}: the integer is too long to be held "
                "exactly in one array with fractions. Pass the column as time=, or subtract its first value."
            )
    return arrays
