"""What a log's times say: the order of its rows, where its clock restarts, and where rows are missing."""

import numpy as np

_GAP = 1.5  # times the usual interval: halfway between jitter and one missing row
_OTHER_RATE = 1.2  # times the usual interval, if it is kept up
_DAY = 86_400.0


class RowError(ValueError):
    """A fault at a row, which the reader then names in its own terms."""

    def __init__(self, row: int, cause: str = "") -> None:
        super().__init__(cause)
        self.row = int(row)


def order_by_time(
    rows: np.ndarray, time: np.ndarray, first: np.ndarray, *, of_day: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`rows` and their `time` in the order in which they happened, and where the clock restarted.

    `first` marks where each group of rows begins. A group is sorted only if its times then make one clock.
    """
    restarted = np.zeros(len(rows), bool)
    if not (_intervals(time, first) < 0).any():
        return rows, time, restarted
    group, starts = np.cumsum(first) - 1, np.flatnonzero(first)
    interval = _intervals(time, first)
    newest_first = np.bincount(group, interval < 0) > 3 * np.bincount(group, interval > 0)
    if newest_first.any():
        index = np.arange(len(rows))
        index = np.where(newest_first[group], (starts + np.r_[starts[1:], len(rows)] - 1)[group] - index, index)
        rows, time, interval = rows[index], time[index], _intervals(time[index], first)
    if of_day and _is_in_order(np.where(interval <= -_DAY / 2, interval + _DAY, interval)):
        time = time + _DAY * np.cumsum(interval <= -_DAY / 2)
        interval = _intervals(time, first)
    back = interval < 0
    if not back.any():
        return rows, time, restarted
    order = np.lexsort((time, group))
    spacing, usual = _intervals(time[order], first), _usual(np.abs(interval), 25)
    if 5 * back.sum() > len(rows) and not (spacing < _usual(spacing) / _GAP).any():
        return rows[order], time[order], restarted
    returns = time[back] < time[order][starts][group[back]] + usual / 2
    if _is_in_order(interval) or returns.all():
        # Sorting would slip the rows of one run between those of another.
        overlaps = (spacing < usual / _GAP) & (np.diff(np.cumsum(back)[order], prepend=0) != 0)
        restarts = (np.bincount(group, overlaps) > 0)[group]
        order, restarted = np.where(restarts, np.arange(len(rows)), order), back & restarts
    elif np.mean(spacing < _usual(spacing) / 4) > 0.1:
        raise RowError(
            rows[back.argmax()],
            "the time goes back, and sorting by time gives no one steady clock. If several runs are mixed, name the "
            "episode column; if the file's order is right, leave time out.",
        )
    return rows[order], time[order], restarted


def find_gaps(
    rows: np.ndarray, time: np.ndarray, first: np.ndarray, final: np.ndarray, wanted: float | None
) -> tuple[np.ndarray, float]:
    """The rows that do not come one interval after the row before, and that interval.

    `first` marks the rows that start an episode, and `final` the final states, which may share their step's time.
    """
    interval = _intervals(time, first)
    if (repeated := (interval == 0) & ~final).any():
        raise RowError(
            rows[repeated.argmax()],
            "it has the same time as the row that comes before it, so their order is unknown. If they belong to "
            "different episodes, name the episode column; if the file's order is right, leave time out.",
        )
    if wanted is not None:
        return (interval > _GAP * wanted) | ((interval < wanted / _GAP) & (interval > 0)), wanted
    usual = _usual(interval)
    _require_one_rate(rows, interval, usual)
    return interval > _GAP * usual, usual


def _require_one_rate(rows: np.ndarray, interval: np.ndarray, usual: float) -> None:
    """Steps of two lengths follow two laws, which one model would blend."""
    timed = interval > 0
    least = max(4, np.log2(len(rows)))  # jitter and missing rows make runs too, and longer ones in a longer log
    for off in (interval > _OTHER_RATE * usual, interval < usual / _OTHER_RATE):
        runs = np.flatnonzero(np.diff(off[timed], prepend=False, append=False)).reshape(-1, 2)
        long_runs = runs[runs[:, 1] - runs[:, 0] >= least]
        places = np.flatnonzero(timed) if len(long_runs) else rows[:0]
        for start, stop in long_runs:
            low, other, high = np.percentile(interval[places[start:stop]], [25, 50, 75])
            if high < _OTHER_RATE * low:
                before, after, place = (usual, other, start) if start else (other, usual, stop)
                raise RowError(
                    rows[places[place]],
                    f"the sampling interval changes from {before:.4g} to {after:.4g}, and a model has steps of one "
                    f"length. Resample the log, or keep the steps of one length with interval={usual:.4g} "
                    "(--interval).",
                )


def _is_in_order(interval: np.ndarray) -> bool:
    """Shuffled rows go back half of the time, and forward by any amount."""
    forward, usual = interval[interval > 0], _usual(interval)
    steady = np.count_nonzero((forward < _GAP * usual) & (forward > usual / _GAP))
    return bool(3 * np.count_nonzero(interval < 0) <= len(forward) or steady > 0.7 * len(forward))


def _intervals(time: np.ndarray, first: np.ndarray) -> np.ndarray:
    """The time since the row before; NaN where `first`."""
    interval = np.empty(len(time))
    np.subtract(time[1:], time[:-1], out=interval[1:])
    interval[first] = np.nan
    return interval


def _usual(interval: np.ndarray, percentile: float = 50) -> float:
    positive = interval[interval > 0]
    return float(np.percentile(positive, percentile, method="lower", overwrite_input=True)) if len(positive) else np.nan
