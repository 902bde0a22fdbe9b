"""A column's atoms: the exact steps and values that carry probability of their own, found from the data."""

from typing import NamedTuple

import numpy as np

from worldmodels.codecs.domain import FEW_VALUES, ColumnDomain

MAX_OPTIONS = 4096  # for a column whose space says that it is categorical
_MOST_STEPS, _WIDE = 32, 1000
_STICKY = 0.1  # the share of steps in which a flag or a mode changes, at most
_OFTEN, _LEAST_COUNT, _MOST_ATOMS = 0.02, 5, 8
_STANDS_OUT, _NEIGHBOURS = 4, 8  # how many times as often as its neighbours a value must occur to be special
_NONE = np.empty(0)


class Atoms(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    complete: bool  # whether they account for every step, so that the column needs no real value


def find_atoms(now: np.ndarray | None, after: np.ndarray, domain: ColumnDomain, inputs: np.ndarray) -> Atoms:
    """`now` is None for a column with no earlier value, such as the reward."""
    if domain.latent:
        return Atoms(_NONE, np.zeros(int((after == 0).any())), False)
    moved = np.ones(len(after), bool) if now is None else now != after
    values, whole = np.unique(after[moved]), (after == np.rint(after)).all()
    if whole and now is not None and (now == np.rint(now)).all():
        limit = MAX_OPTIONS if domain.nominal else FEW_VALUES
        if (
            cover := _cover(now, after, limit, 0 if domain.nominal and are_sparse_ids(after) else _MOST_STEPS)
        ) is not None:
            # Staying is then one option, likely from the start, and not a rule to be learned for each value.
            sticky = moved.mean() < _STICKY and 0 not in cover[0]
            return Atoms(np.r_[np.zeros(int(sticky)), cover[0]], cover[1], True)
        if domain.nominal:
            raise ValueError(
                f"A discrete observation takes over {MAX_OPTIONS:,} values with no pattern of steps, too many for a "
                "network to choose among. Fit 'tabular', or split it into a MultiDiscrete of its parts."
            )
    elif len(values) <= (FEW_VALUES if whole else min(FEW_VALUES, max(2, moved.sum() / 4))):
        return Atoms(np.zeros(int(not moved.all())), values, True)
    return _atoms(~moved, after, domain, inputs)


def are_sparse_ids(values: np.ndarray) -> bool:
    """Whether whole numbers are scattered over a wide range, so that a step from one would land on none."""
    return bool(np.ptp(values) > max(_WIDE, 2 * len(np.unique(values))))


def _atoms(stayed: np.ndarray, after: np.ndarray, domain: ColumnDomain, inputs: np.ndarray) -> Atoms:
    """Values that recur exactly (a bound, a rest, a crash penalty) must come back exactly, however rare they are."""
    often = max(_LEAST_COUNT, _OFTEN * len(after))
    values, counts = np.unique(after, return_counts=True)
    # On a rounded column every value recurs, so a count is measured against those of its neighbours.
    window = np.r_[np.ones(_NEIGHBOURS // 2), 0, np.ones(_NEIGHBOURS // 2)] / _NEIGHBOURS
    usual = np.convolve(np.pad(counts, _NEIGHBOURS // 2, constant_values=1), window, "valid").clip(1)
    atoms = []
    for place in np.argsort(-counts / usual, kind="stable")[:_MOST_ATOMS]:
        if counts[place] >= _LEAST_COUNT:
            # A value that is only held, or that a repeated path passes through, is not one that steps lead to.
            arrivals = len(np.unique(inputs[(after == values[place]) & ~stayed][:2000], axis=0))
            at_bound = values[place] in (domain.low, domain.high)
            if at_bound or (
                arrivals >= min(often, _STANDS_OUT * (1 + usual[place])) and counts[place] > 2 * usual[place]
            ):
                atoms.append(values[place])
    # Being held at such a value is no sign that the column can stand still anywhere else.
    return Atoms(np.zeros(int((stayed & ~np.isin(after, atoms)).sum() >= often)), np.sort(atoms), False)


def _cover(now: np.ndarray, after: np.ndarray, limit: int, most_steps: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The few steps and set values that explain every move of an integer, found greedily; None past `limit`."""
    pairs = np.unique(now + 1j * after)
    steps, step_of = np.unique(pairs.imag - pairs.real, return_inverse=True)
    values, value_of = np.unique(pairs.imag, return_inverse=True)
    if len(values) <= 2 and len(steps) > 1:
        return _NONE, values
    used_steps: list[float] = []
    used_values: list[float] = []
    while len(step_of) and len(used_steps) + len(used_values) < limit:
        by_step, by_value = np.bincount(step_of), np.bincount(value_of)
        if by_step.max() > by_value.max() and len(used_steps) < most_steps:
            used_steps.append(steps[by_step.argmax()])
            left = step_of != by_step.argmax()
        else:
            used_values.append(values[by_value.argmax()])
            left = value_of != by_value.argmax()
        step_of, value_of = step_of[left], value_of[left]
    if len(values) <= limit and (len(step_of) or len(values) < len(used_steps) + len(used_values)):
        return _NONE, values
    return None if len(step_of) else (np.array(used_steps), np.array(used_values))
