"""A log as numbers in time, and windows of it laid side by side so that one step serves them all."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

_LEAST_STEPS, _FILTERED_SHARE = 96, 0.15


@dataclass(frozen=True, eq=False)
class Record:
    """One row a transition. Rows of one chain follow each other."""

    outputs: np.ndarray
    inputs: np.ndarray
    next_outputs: np.ndarray
    chain: np.ndarray
    at_start: np.ndarray

    def __len__(self) -> int:
        return len(self.chain)

    @cached_property
    def behind(self) -> np.ndarray:
        """The rows of its chain before each row."""
        return np.arange(len(self)) - np.searchsorted(self.chain, self.chain)

    @cached_property
    def ahead(self) -> np.ndarray:
        """The rows of its chain from each row on."""
        return np.searchsorted(self.chain, self.chain, "right") - np.arange(len(self))

    @cached_property
    def usual_length(self) -> int:
        """That of the chain in which a typical row lies."""
        return int(np.median(self.behind + self.ahead))


class Windows(NamedTuple):
    """All are [steps, lanes]. A lane holds one window after another."""

    row: np.ndarray
    age: np.ndarray  # steps since the window began
    free: np.ndarray  # steps since the filter last saw an output; 0 while it sees them


def draw_windows(record: Record, size: int, warm_up: int, horizon: int, rng: np.random.Generator) -> Windows:
    """About `size` steps in windows that are filtered for up to `warm_up` steps, and then run free for `horizon`."""
    warm_up = max(2, min(warm_up, record.usual_length // 2))
    length = max(warm_up + horizon, _LEAST_STEPS)
    count = 2 * size // min(warm_up // 3 + horizon, record.usual_length) + 2
    # A window is drawn by its middle and then moved inside its chain, so the ends of a chain get their share.
    middle = rng.permutation((np.arange(count) + rng.random(count)) * len(record) / count).astype(np.int64)
    filtered = rng.integers(max(2, warm_up // 3), warm_up + 1, count)
    filtered[rng.random(count) < _FILTERED_SHARE] = length  # only a long run shows that a filter is slowly diverging
    lengths = np.minimum(np.minimum(filtered + horizon, length), (record.behind + record.ahead)[middle])
    before = np.clip(lengths // 2, lengths - record.ahead[middle], record.behind[middle])
    # Where windows are whole episodes, some must still begin in the middle of one.
    skipped = np.where(rng.random(count) < 0.25, rng.integers(lengths // 2 + 1), 0) * (before == record.behind[middle])
    return lay_out(middle - before + skipped, lengths - skipped, filtered, length, size)


def lay_out(
    firsts: np.ndarray, lengths: np.ndarray, filtered: np.ndarray, steps: int, size: int | None = None
) -> Windows:
    """Pack windows into lanes of `steps`. A lane's last gap repeats the beginning of its first window."""
    lanes: list[list[int]] = [[]]
    room = steps
    for index, length in enumerate(lengths.tolist()):
        if length > room:
            if size is not None and len(lanes) * steps >= size:
                break
            lanes, room = [*lanes, []], steps
        lanes[-1].append(index)
        room -= length
    window = np.stack([np.resize(np.repeat(lane, lengths[lane]), steps) for lane in lanes], axis=1)
    age = np.stack([np.resize(np.concatenate([np.arange(n) for n in lengths[lane]]), steps) for lane in lanes], axis=1)
    return Windows(firsts[window] + age, age, (age - filtered[window] + 1).clip(0))
