"""The few ways in which one column moves, found from the data."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from worldmodels.encoding.columns import FEW, Domain
from worldmodels.storage.container import record

MAX_OPTIONS = 4096  # `FEW`, for a column whose space says that it is categorical
_MAX_STEPS = 32
_STICKY = 0.1  # the share of steps in which a flag or a mode changes, at most
_REACH = 2.0  # times the longest such jump in the data
_ATOM_SHARE, _ATOM_COUNT, _MAX_ATOMS = 0.02, 5, 8


@record
@dataclass(frozen=True)
class Options:
    """The ways in which one column moves, in order: to any real value if `free`, by a step, or to a set value."""

    free: bool
    steps: np.ndarray
    values: np.ndarray
    reach: float | None = None  # the farthest that a real column may jump to a set value

    def __len__(self) -> int:
        return self.free + len(self.steps) + len(self.values)

    def landings(self, now: Tensor) -> Tensor:
        """(n, options): where each option leads from `now` (n, 1), with NaN for the free one."""
        amounts, relative = self._table
        return amounts + relative * now

    def allowed(self, now: Tensor, low: float, high: float) -> Tensor:
        """(n, options): those that stay in the space and within reach, with one option for each landing."""
        landings = self.landings(now)
        allowed = ~((landings < low) | (landings > high))
        first_value = len(self) - len(self.values)
        if len(self.steps) and len(self.values):
            steps, values = landings[:, self.free : first_value], landings[:, first_value:]
            allowed = torch.cat([allowed[:, :first_value], ~(values[:, :, None] == steps[:, None]).any(dim=2)], dim=1)
        if self.reach is not None and len(self.values):
            allowed = allowed & ~((landings - now).abs() > self.reach)
        return allowed | ~allowed.any(dim=1, keepdim=True)

    @cached_property
    def _table(self) -> tuple[Tensor, Tensor]:
        amounts = np.r_[[np.nan] * self.free, self.steps, self.values]
        relative = np.r_[[0.0] * self.free, np.ones(len(self.steps)), np.zeros(len(self.values))]
        return torch.tensor(amounts), torch.tensor(relative)


def find_options(now: np.ndarray | None, after: np.ndarray, whole: bool, domain: Domain) -> Options:
    if domain.smooth:
        return Options(True, np.empty(0), np.zeros(int((after == 0).any())))
    moved = np.ones(len(after), bool) if now is None else now != after
    values = np.unique(after[moved])
    stays = np.zeros(int(not moved.all()))
    if whole and now is not None:
        cover = _cover(now, after, MAX_OPTIONS if domain.nominal else FEW)
        if cover is not None:
            # Staying is then one option, likely from the start, and not a rule to be learned for each value.
            sticky = moved.mean() < _STICKY and 0 not in cover.steps
            return Options(False, np.r_[0.0, cover.steps], cover.values) if sticky else cover
        if domain.nominal:
            raise ValueError(
                f"A discrete observation takes over {MAX_OPTIONS:,} values with no pattern of steps, too many for a "
                "network to choose among. Fit 'tabular', or split it into a MultiDiscrete of its parts."
            )
    elif len(values) <= (FEW if whole else min(FEW, max(2, moved.sum() / 4))):
        return Options(False, stays, values)
    return _real_options(now, after, domain)


def _real_options(now: np.ndarray | None, after: np.ndarray, domain: Domain) -> Options:
    """Values that recur exactly (a bound, a rest, a crash penalty) must come back exactly."""
    bounds, often = [domain.low, domain.high], max(_ATOM_COUNT, _ATOM_SHARE * len(after))
    # Being held at a bound is no sign that the column can stand still anywhere else.
    stays = np.zeros(len(after), bool) if now is None else (now == after) & ~np.isin(after, bounds)
    values, counts = np.unique(after[~stays], return_counts=True)
    common = np.argsort(-counts, kind="stable")[:_MAX_ATOMS]
    atoms = np.union1d(
        values[common[counts[common] >= often]], values[np.isin(values, bounds) & (counts >= _ATOM_COUNT)]
    )
    # Without a reach, a network that has met one bound would leap to it from the other, which it has never seen.
    reach = None if now is None else _REACH * float(np.abs(after - now)[np.isin(after, atoms)].max(initial=0))
    return Options(True, np.zeros(int(stays.sum() >= often)), atoms, reach)


def _cover(now: np.ndarray, after: np.ndarray, limit: int) -> Options | None:
    """The few steps and set values that explain every move of an integer, found greedily; None past `limit`."""
    pairs = np.unique(now + 1j * after)
    steps, step_of = np.unique(pairs.imag - pairs.real, return_inverse=True)
    values, value_of = np.unique(pairs.imag, return_inverse=True)
    if len(values) <= 2 and len(steps) > 1:
        return Options(False, np.empty(0), values)
    used_steps: list[float] = []
    used_values: list[float] = []
    while len(step_of) and len(used_steps) + len(used_values) < limit:
        by_step, by_value = np.bincount(step_of), np.bincount(value_of)
        if by_step.max() > by_value.max() and len(used_steps) < _MAX_STEPS:
            used_steps.append(steps[by_step.argmax()])
            left = step_of != by_step.argmax()
        else:
            used_values.append(values[by_value.argmax()])
            left = value_of != by_value.argmax()
        step_of, value_of = step_of[left], value_of[left]
    if len(values) <= limit and (len(step_of) or len(values) < len(used_steps) + len(used_values)):
        return Options(False, np.empty(0), values)
    return None if len(step_of) else Options(False, np.array(used_steps), np.array(used_values))
