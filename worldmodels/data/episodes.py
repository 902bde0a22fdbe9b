"""Work out which rows of a log follow each other, and where and how its episodes end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.clock import RowError, find_gaps, order_by_time
from worldmodels.data.final_states import autoreset_rows, flagged_twice
from worldmodels.data.inference import number_by_appearance
from worldmodels.data.interleaving import SAMPLE, UNORDERED, count_envs, state_numbers

_SAME = 1e-6  # relative; a state may be logged once in float32 and once in float64
_MANY_GAPS = 0.1  # as a share of the rows


@dataclass(frozen=True, kw_only=True)
class Log:
    """What is known of each row, in file order. None is a column that the log lacks."""

    obs: Batch
    reward: np.ndarray | None
    has_state: np.ndarray
    has_step: np.ndarray  # every cell that a step needs is there
    no_step: np.ndarray  # none of the cells that would show a step is there
    terminated: np.ndarray | None = None
    truncated: np.ndarray | None = None
    episode: np.ndarray | None = None  # NaN where unreadable, as is `time`
    time: np.ndarray | None = None
    time_of_day: bool = False  # `time` is in seconds since midnight
    states: tuple[np.ndarray, np.ndarray] | None = None  # obs and next_obs, where each row holds both
    file_starts: Sequence[int] = (0,)


class Links(NamedTuple):
    """The arrays have one entry a transition."""

    rows: np.ndarray
    next_rows: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    chain: np.ndarray  # numbers each unbroken run
    is_start: np.ndarray
    longest: int | None
    interval: float  # NaN without times
    counts: dict[str, dict[str, int]]  # of "rows", "episodes" and "gaps", by what became of each or caused it
    warnings: list[str]


class _Rows(NamedTuple):
    """The log's rows in episode order."""

    order: np.ndarray
    starts: dict[str, np.ndarray]  # by each sign that the episode before has ended
    gaps: dict[str, np.ndarray]  # by each sign that something is missing before the row
    terminated: np.ndarray
    truncated: np.ndarray
    state_only: np.ndarray  # an episode's last row, which holds a state and no step
    bad: np.ndarray
    ordered: bool
    interval: float


_FILE_END, _NEW_ID, _RESTART = "at the end of a log", "at a new id", "where the clock went back"


def link_rows(log: Log, ends: str | None, *, drop_bad_rows: bool = False, interval: float | None = None) -> Links:
    """Raises a `RowError`, with no cause if the row has a bad cell."""
    table = _classify(log, ends, drop_bad_rows, interval)
    new_episode, gap = _any(table.starts), _any(table.gaps)
    usable, joined = ~table.bad & ~table.state_only, ~_next(new_episode | gap | table.bad, True)
    arrives = joined & _next(table.state_only, False)
    terminated = table.terminated | (arrives & _next(table.terminated, False))
    truncated = table.truncated | (arrives & _next(table.truncated, False))
    is_last = (_next(new_episode, True) | arrives) & table.ordered
    bad = len(log.has_state) - len(table.order) + int(table.bad.sum())
    notes = [f"dropped {bad:,} row(s) with a blank or unreadable cell."] if bad else []
    if log.states is None:
        # Such a row's reward and end are known, and its next state is not. No return depends on that state.
        stays = usable & ~joined & terminated
        if stays.any():
            notes.append(f"{stays.sum():,} terminating step(s) have no final state in the log, so they stay in place.")
        usable &= joined | stays
        closes = joined & _next(is_last & ~usable, False)
        truncated, is_last = truncated | (closes & _next(truncated, False)), is_last | closes
    if not usable.any():
        raise ValueError("no row has a next state, so there are no transitions. Check episode, time and next_obs.")
    reached = _previous(usable & joined, False) & ~usable
    rows = {"steps": usable, "last states": reached, "dropped with no step to or from them": ~usable & ~table.bad}
    counts = {"rows": _count(rows) | {"dropped for a bad cell": bad}}
    inside = ~new_episode & table.ordered
    gaps = table.gaps | {"at dropped rows": table.gaps["at dropped rows"] | (table.bad & ~_previous(table.bad, False))}
    counts["gaps"] = _count({cause: flags & inside for cause, flags in gaps.items()})
    if (missed := counts["gaps"].get("in time", 0)) > max(10, _MANY_GAPS * len(usable)) and interval is None:
        notes.append(
            f"the times are irregular, and no step crosses their {missed:,} gaps. Leave time out to join them."
        )
    if not table.ordered:
        notes.append(UNORDERED)

    terminated, truncated = terminated[usable], truncated[usable]
    unflagged = is_last[usable] & ~terminated & ~truncated
    begins = np.flatnonzero(new_episode)
    lengths = np.add.reduceat(usable, begins, dtype=np.int64)
    if lone := np.count_nonzero((lengths == 0) & table.starts.get(_NEW_ID, table.starts[_FILE_END])[begins]):
        notes.append(f"dropped {lone:,} episode(s) with no whole step. Check their ids and flags.")
    after, lengths = np.r_[begins[1:], 0][lengths > 0], lengths[lengths > 0]  # the first row starts a file
    last = np.cumsum(lengths) - 1
    if ends is None and log.terminated is None:
        files = np.searchsorted(log.file_starts, table.order[after - 1], "right")
        _require_equal_lengths(lengths[unflagged[last]], files[unflagged[last]])
    reasons = {"terminated by a flag": terminated[last], "truncated by a flag": truncated[last]}
    reasons |= {f"{ends or 'truncated'} {sign}": unflagged[last] & flags[after] for sign, flags in table.starts.items()}
    counts["episodes"] = _count(reasons | {"cut short by a gap": np.ones(len(last), bool)}) if table.ordered else {}
    (terminated if ends == "terminated" else truncated)[unflagged] = True
    chain = np.cumsum((new_episode | gap | ~_previous(usable, False))[usable])
    chain -= 1
    kept, is_start = table.order[usable], new_episode[usable] & table.ordered
    next_rows = np.where(joined[usable], _next(table.order, 0)[usable], kept) if log.states is None else kept
    longest = int(lengths.max()) if table.ordered else None
    return Links(kept, next_rows, terminated, truncated, chain, is_start, longest, table.interval, counts, notes)


def finite_rows(count: int, *parts: np.ndarray | None) -> np.ndarray:
    finite = np.ones(count, bool)
    for part in parts:
        if part is not None and part.dtype.kind == "f":
            finite &= batches.flat(np.isfinite(part)).all(axis=1)
    return finite


def blank_rows(count: int, *parts: np.ndarray | None) -> np.ndarray:
    blank = np.ones(count, bool)
    for part in parts:
        if part is not None:
            blank &= ~batches.flat(np.isfinite(part)).any(axis=1)
    return blank


def _classify(log: Log, ends: str | None, drop_bad_rows: bool, interval: float | None) -> _Rows:
    order, starts, lost, ordered = _grouped(log, drop_bad_rows)
    if not ordered and ends == "terminated" and log.states is not None:
        now, after = state_numbers(*(part[: 64 * SAMPLE] for part in log.states))
        ordered = not np.isin(after, now).any()  # if no row leads to any other, these are episodes of one step
    gaps, time = {"at dropped rows": lost}, None
    if log.time is not None:
        order, time, starts[_RESTART] = order_by_time(order, log.time[order], _any(starts), of_day=log.time_of_day)
    new_id, no = _any(starts), np.zeros(len(order), bool)
    terminated, truncated = (no if flag is None else flag[order] for flag in (log.terminated, log.truncated))
    flagged, has_state = terminated | truncated, log.has_state[order]
    broken = no if log.states is None else _breaks(*log.states, order)
    repeated = flagged_twice(terminated, new_id | broken) | flagged_twice(truncated, new_id | broken)
    no_step = (log.no_step[order] & ~_next(repeated, False)) | repeated | _autoreset_rows(log, order, flagged, new_id)
    after_flag = _previous(flagged & ~no_step, False) & ~new_id
    state_only = no_step & has_state & (flagged | after_flag | _next(new_id, True))
    bad = ~has_state | ~(log.has_step[order] | state_only)
    if bad.any() and not drop_bad_rows:
        raise RowError(order[bad].min())
    starts["at a final state"] = _previous(state_only, False) | (_previous(flagged, False) & ~(state_only & after_flag))
    # With ids, a break inside an episode is a gap in the log; without, it is the only sign of a reset.
    (starts if log.episode is None and ordered else gaps)["where next_obs is not the next obs"] = broken
    usual = np.nan
    if time is not None:
        gaps["in time"], usual = find_gaps(order, time, _any(starts), state_only, interval)
    return _Rows(order, starts, gaps, terminated, truncated, state_only, bad, ordered, usual)


def _grouped(log: Log, drop_bad_rows: bool) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray, bool]:
    """The rows that can be placed, by file and id; where each group starts; the rows before which one that cannot be
    placed may belong; and whether a group's rows follow each other."""
    placed = finite_rows(len(log.has_state), log.episode, log.time)
    if not placed.any() or not (placed.all() or drop_bad_rows):
        raise RowError(int(placed.argmin()))
    parts, firsts, ordered = [], [], True
    for start, stop in zip(log.file_starts, [*log.file_starts[1:], len(placed)], strict=True):
        rows = start + np.flatnonzero(placed[start:stop])
        if not len(rows):
            continue
        if log.episode is not None:
            group = number_by_appearance(log.episode[rows])
        else:
            envs = _count_envs(log, np.arange(start, stop)[:SAMPLE])
            group, ordered = (rows - start) % max(1, envs), ordered and (envs > 0 or log.time is not None)
        if (group[1:] < group[:-1]).any():
            rows, group = rows[np.argsort(group, kind="stable")], np.sort(group)
            ordered = ordered and (log.episode is None or log.time is not None or _count_envs(log, rows[:SAMPLE]) > 0)
        parts.append(rows)
        firsts.append(np.r_[True, group[1:] != group[:-1]])
    order, first = np.concatenate(parts), np.concatenate(firsts)
    new_file = np.zeros(len(order), bool)
    new_file[np.cumsum([0, *map(len, parts[:-1])])] = True
    # With times, a lost row shows as a gap. Without, it may belong to any episode that was under way.
    lost = np.zeros(len(order), bool)
    if log.time is None and not placed.all():
        lost[1:] = np.diff(np.cumsum(~placed)[order]) != 0
    return order, {_FILE_END: first} if log.episode is None else {_FILE_END: new_file, _NEW_ID: first}, lost, ordered


def _count_envs(log: Log, rows: np.ndarray) -> int:
    if log.states is None:
        return 1
    ended = ~log.has_state[rows] | ~log.has_step[rows]
    for flag in (log.terminated, log.truncated):
        ended |= flag is not None and flag[rows]
    obs, next_obs = (part[rows] for part in log.states)
    # Numbers that differ only by their precision must compare equal.
    next_obs[:-1] = np.where(_breaks(*log.states, rows)[1:, None], next_obs[:-1], obs[1:])
    return count_envs(obs, next_obs, ended)


def _breaks(obs: np.ndarray, next_obs: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The rows whose `obs` is not the `next_obs` of the row before."""
    broken = np.zeros(len(order), bool)
    for part in batches.chunks(obs[: len(order)]):
        before, after = next_obs[order[:-1][part]], obs[order[1:][part]]
        broken[1:][part] = (np.abs(before - after) > _SAME * np.abs(after) * (after != np.rint(after))).any(axis=1)
    return broken


def _autoreset_rows(log: Log, order: np.ndarray, flagged: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Such a step pays nothing."""
    found = autoreset_rows(flagged, first, lambda rows: batches.as_matrix(batches.take(log.obs, order[rows])))
    paid = log.reward is not None and np.nan_to_num(log.reward[order[found]]).any()
    return np.zeros_like(found) if paid else found


def _require_equal_lengths(lengths: np.ndarray, files: np.ndarray) -> None:
    """Episodes of one length met a time limit. Each file is judged apart, as if it had been read alone."""
    if ((np.diff(lengths) != 0) & (np.diff(files) == 0)).any():
        raise ValueError(
            f"its {len(lengths):,} episodes last from {lengths.min():,} to {lengths.max():,} steps, and no flag says "
            "why they end. Pass ends='terminated' if the system itself ended them, or ends='truncated' if the "
            "recording stopped (--ends)."
        )


def _count(flags_by_name: dict[str, np.ndarray]) -> dict[str, int]:
    """Each entry counts once, under the first name that flags it."""
    counts, taken = {}, np.array(False)
    for name, flags in flags_by_name.items():
        counts[name], taken = int(np.count_nonzero(flags & ~taken)), taken | flags
    return counts


def _any(flags_by_name: dict[str, np.ndarray]) -> np.ndarray:
    flags: np.ndarray = np.any(list(flags_by_name.values()), axis=0)
    return flags


def _next(values: np.ndarray, last: int) -> np.ndarray:
    return np.append(values[1:], last)


def _previous(flags: np.ndarray, first: bool) -> np.ndarray:
    return np.append(first, flags[:-1])
