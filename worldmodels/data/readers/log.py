"""Work out which rows of a log follow each other, and where and how its episodes end."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from worldmodels.data.inference import number_by_appearance

_GAP = 1.5  # times the usual interval: halfway between jitter and one missing row
_SAME = 1e-6  # relative; a state may be logged once in float32 and once in float64
_JUMP = 8.0  # times the usual step


@dataclass(frozen=True)
class Log:
    """A table's columns, in file order, with NaN for a bad cell. None is a column that the log lacks."""

    obs: np.ndarray
    action: np.ndarray | None
    next_obs: np.ndarray | None
    reward: np.ndarray | None
    terminated: np.ndarray | None
    truncated: np.ndarray | None
    episode: np.ndarray | None
    time: np.ndarray | None

    class BadRow(ValueError):
        def __init__(self, row: int) -> None:
            self.row = row


class Links(NamedTuple):
    """One entry a transition."""

    rows: np.ndarray
    next_rows: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    chain: np.ndarray  # numbers each unbroken run
    is_start: np.ndarray
    longest: int
    dropped: int
    warnings: list[str]


class _Rows(NamedTuple):
    """The log's rows in episode order."""

    order: np.ndarray
    new_episode: np.ndarray
    gap: np.ndarray  # something is missing between this row and the one before
    terminated: np.ndarray
    truncated: np.ndarray
    state_only: np.ndarray  # an episode's last row, which holds a state and no step
    bad: np.ndarray


def link_rows(log: Log, ends: str | None, drop_bad_rows: bool) -> Links:
    order, lost_before = _ordered(log, drop_bad_rows)
    table = _classify(log, order, lost_before)
    if table.bad.any() and not drop_bad_rows:
        raise Log.BadRow(int(order[table.bad].min()))
    dropped = len(log.obs) - len(order) + int(table.bad.sum())
    notes = [f"dropped {dropped:,} row(s) with a blank or unreadable cell."] if dropped else []
    usable, joined = ~table.bad & ~table.state_only, ~_next(table.new_episode | table.gap | table.bad, True)
    arrives = joined & _next(table.state_only, False)
    terminated = table.terminated | (arrives & _next(table.terminated, False))
    truncated = table.truncated | (arrives & _next(table.truncated, False))
    is_last = _next(table.new_episode, True) | arrives
    if log.next_obs is None:
        # Such a row's reward and end are known, and its next state is not. No return depends on that state.
        stays = usable & ~joined & terminated
        if stays.any():
            notes.append(f"{stays.sum():,} terminating step(s) have no final state in the log, so they stay in place.")
        usable &= joined | stays
        closes = joined & _next(is_last & ~usable, False)
        truncated, is_last = truncated | (closes & _next(truncated, False)), is_last | closes
    kept = np.flatnonzero(usable)
    if not len(kept):
        raise ValueError("no row has a next state, so there are no transitions. Check episode, time and next_obs.")
    episode = np.cumsum(table.new_episode)[kept]
    lengths = np.bincount(episode)
    terminated, truncated = terminated[kept], truncated[kept]
    unflagged = is_last[kept] & ~terminated & ~truncated
    if ends is None and log.terminated is None and len(set(lengths[episode[unflagged]].tolist())) > 1:
        seen = lengths[episode[unflagged]]
        raise ValueError(
            f"its {len(seen):,} episodes last from {seen.min():,} to {seen.max():,} steps, and no flag says "
            "why they end. Pass ends='terminated' if the system itself ended them, or ends='truncated' if the "
            "recording stopped (--ends)."
        )
    (terminated if ends == "terminated" else truncated)[unflagged] = True
    breaks = (table.new_episode | table.gap)[kept] | (np.diff(kept, prepend=-2) != 1)
    chain, longest = np.cumsum(breaks) - 1, int(lengths.max())
    next_rows = order[kept + joined[kept]]
    return Links(order[kept], next_rows, terminated, truncated, chain, table.new_episode[kept], longest, dropped, notes)


def suspected_resets(log: Log, links: Links) -> list[str]:
    """A warning about steps that are far longer than usual and land near a start, if no action explains them."""
    if log.next_obs is not None or len(links.rows) < 20:
        return []
    rows, next_rows = links.rows[:200_000], links.next_rows[:200_000]
    step = np.abs(log.obs[next_rows] - log.obs[rows])
    usual = np.array([np.percentile(column[column > 0], 75) if column.any() else np.inf for column in step.T])
    size = (step / usual).max(axis=1)
    start = np.median(log.obs[links.rows[links.is_start | (links.chain == 0) & (links.rows == links.rows[0])]], axis=0)
    jumps = (size > _JUMP) & ((np.abs(log.obs[next_rows] - start) / usual).max(axis=1) < 0.75 * size)
    if log.action is not None and jumps.any():
        kind = np.unique(log.action[rows], axis=0, return_inverse=True)[1].ravel()
        counts = np.bincount(kind)
        jumps &= ~((np.bincount(kind, jumps) > counts / 2) & (counts > 1))[kind]
    if not jumps.any():
        return []
    return [
        f"{jumps.sum():,} jump(s) look like unmarked resets, the first into data row {next_rows[jumps].min() + 1}. "
        "If they are, name an episode or end column."
    ]


def _ordered(log: Log, drop_bad_rows: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows that can be placed, by episode and time, and those before which one that cannot may belong."""
    placed = _finite(len(log.obs), log.episode, log.time)
    if not placed.all() and not drop_bad_rows:
        raise Log.BadRow(int(placed.argmin()))
    order = np.flatnonzero(placed)
    if not len(order):
        raise Log.BadRow(0)
    keys = [] if log.time is None else [log.time[order]]
    keys += [] if log.episode is None else [number_by_appearance(log.episode[order])]
    order = order[np.lexsort(keys)] if keys else order
    # With times, a lost row shows as a gap. Without, it may belong to any episode that was under way.
    lost = np.cumsum(~placed)[order] * (log.time is None)
    return order, np.diff(lost, prepend=lost[0]) != 0


def _classify(log: Log, order: np.ndarray, gap: np.ndarray) -> _Rows:
    count = len(log.obs)
    no = np.zeros(len(order), bool)
    terminated, truncated = (no if flag is None else flag[order] == 1 for flag in (log.terminated, log.truncated))
    flagged = terminated | truncated
    new_id = _previous(no, True) if log.episode is None else np.diff(log.episode[order], prepend=np.nan) != 0
    flags_ok = _finite(
        count, *(np.where(np.isin(f, (0, 1)), 0, np.nan) for f in (log.terminated, log.truncated) if f is not None)
    )
    has_step = (_finite(count, log.action, log.reward, log.next_obs) & flags_ok)[order]
    has_state = _finite(count, log.obs)[order]
    no_step = ~no
    for part in _step_parts(log):
        no_step &= ~np.isfinite(part.reshape(count, -1)).any(axis=1)[order]
    after_flag = _previous(flagged & ~no_step, False) & ~new_id
    state_only = no_step & has_state & (flagged | after_flag | _next(new_id, True))
    new_episode = new_id | _previous(state_only, False) | (_previous(flagged, False) & ~(state_only & after_flag))
    bad = ~has_state | ~(has_step | state_only)
    if log.next_obs is not None:
        before, after = log.next_obs[order[:-1]], log.obs[order[1:]]
        broken = np.r_[False, (np.abs(before - after) > _SAME * np.abs(after) * (after != np.rint(after))).any(axis=1)]
        # With ids, a break inside an episode is a gap in the log; without, it is the only sign of a reset.
        new_episode, gap = new_episode | (broken & (log.episode is None)), gap | broken
    if log.time is not None:
        interval, inside = np.diff(log.time[order], prepend=np.nan), ~new_id
        if (repeated := inside & (interval == 0) & ~new_episode & ~state_only).any():
            rows = order[repeated.argmax() - 1 :][:2] + 1
            raise ValueError(
                f"data rows {rows[0]} and {rows[1]} have the same time, so their order is unknown. If they belong to "
                "different episodes, name the episode column; if the file's order is right, leave time out."
            )
        if (inside := inside & ~new_episode).any():
            gap = gap | (interval > _GAP * np.percentile(interval[inside], 50, method="lower"))
    return _Rows(order, new_episode, gap, terminated, truncated, state_only, bad)


def _step_parts(log: Log) -> list[np.ndarray]:
    """The columns whose presence shows that a row holds a step, and not only a state."""
    return [part for part in (log.action, log.next_obs) if part is not None] or [
        part for part in [log.reward] if part is not None
    ]


def _finite(count: int, *parts: np.ndarray | None) -> np.ndarray:
    finite = np.ones(count, bool)
    for part in parts:
        finite &= True if part is None else np.isfinite(part).reshape(count, -1).all(axis=1)
    return finite


def _next(flags: np.ndarray, last: bool) -> np.ndarray:
    return np.append(flags[1:], last)


def _previous(flags: np.ndarray, first: bool) -> np.ndarray:
    return np.append(first, flags[:-1])
