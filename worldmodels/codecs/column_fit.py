"""One account of each numeric column, put together from the data: its options, bounds, wrap, grid and formula."""

from typing import NamedTuple

import numpy as np

from worldmodels.codecs.atoms import Atoms, find_atoms
from worldmodels.codecs.columns import ColumnCodec, ColumnOption
from worldmodels.codecs.continuous import find_modes, find_wrap, periodic_option
from worldmodels.codecs.domain import ColumnDomain
from worldmodels.codecs.formulas import find_linear_formulas
from worldmodels.codecs.regression import LinearBaseline

_REACH = 2.0  # times the longest jump to an exact value in the data
_OUTGROWN = 4.0  # a continued model keeps a unit until the new data's differs by this factor
_LEAST_ORDERED, _ORDERED_SHARE = 6, 0.2
_STAY = ColumnOption(1.0, 0.0, 0.0)


class _Column(NamedTuple):
    options: list[ColumnOption]
    low: float
    high: float
    wraps: bool = False
    ordered: bool = False


def fit_columns(
    inputs: np.ndarray, after: np.ndarray, domain: ColumnDomain, previous: ColumnCodec | None, *, have_past: bool = True
) -> ColumnCodec:
    """`inputs` begin with the columns' present values, which are 0 for those that have no past, such as a reward."""
    probe, columns = LinearBaseline(inputs), []
    for index, end in enumerate(np.ascontiguousarray(after.T)):
        limits, now = ColumnDomain(*(part[index] for part in domain)), inputs[:, index].copy()
        columns.append(_describe(now, end, find_atoms(now if have_past else None, end, limits, inputs), limits, probe))
    # A column with exact values would lose them to a formula, so it is among the first and the last to get one.
    varying = [index for index, column in enumerate(columns) if len(column.options) > 1 or column.options[0].scale]
    candidates = [index for index in varying if not (columns[index].wraps or domain.latent[index])]
    formulas = find_linear_formulas(
        inputs, after, sorted(candidates, key=lambda index: len(columns[index].options) == 1)
    )
    ticks = np.zeros(len(columns))
    for index, column in enumerate(columns):
        if index in formulas.columns:
            # A formula holds beyond the data, unless the column was seen to stop at a value.
            own = (
                {}
                if len(column.options) > 1 and column.options[0].scale
                else {"low": domain.low[index], "high": domain.high[index]}
            )
            columns[index] = column._replace(options=[_STAY], ordered=False, **own)
        elif previous and index not in previous.formulas.columns:
            columns[index] = _continuing(previous, index, column)
        if not domain.latent[index]:  # a sensor's rounding is part of its noise, and a network's to learn
            ticks[index] = _ticks(after[:, index], 4 * (index in formulas.columns or not have_past))
    table = np.array([option for column in columns for option in column.options]).reshape(-1, len(ColumnOption._fields))
    low, high, wraps, ordered = np.array([column[1:] for column in columns], np.float64).reshape(-1, 4).T.copy()
    counts = np.array([len(column.options) for column in columns], np.int64)
    return ColumnCodec(counts, table.T.copy(), low, high, wraps > 0, ticks, ordered > 0, formulas)


def _describe(now: np.ndarray, after: np.ndarray, atoms: Atoms, domain: ColumnDomain, probe: LinearBaseline) -> _Column:
    every, reach = np.ones(len(after), bool), np.inf
    if not atoms.complete and (ends := find_wrap(now, after, domain, probe)):
        return _Column([periodic_option(now, after, ends[1] - ends[0])], *ends, wraps=True)
    rest = ~(np.isin(after - now, atoms.steps) | np.isin(after, atoms.values))
    real = (
        []
        if atoms.complete
        else find_modes(now, after, rest if rest.any() else every, probe, may_split=not domain.latent)
    )
    if real and real[0].carry and not domain.latent:
        # Without a reach, a network that has met one bound would leap to it from the other, which it has never seen.
        reach = _REACH * np.abs(after - now)[np.isin(after, atoms.values)].max(initial=0)
    options = [*real, *(ColumnOption(1.0, step, 0.0) for step in atoms.steps)]
    options += [ColumnOption(0.0, value, 0.0, reach=reach) for value in atoms.values]
    low, high = domain.low, domain.high
    if len(options) > 1 or real:
        low, high = _bounds(now, after, atoms, domain, probe, is_level=not options[0].carry)
    ordered = atoms.complete and len(options) >= _LEAST_ORDERED and _is_ordered(now, after, probe)
    return _Column(options, low, high, ordered=ordered)


def _bounds(
    now: np.ndarray, after: np.ndarray, atoms: Atoms, domain: ColumnDomain, probe: LinearBaseline, *, is_level: bool
) -> tuple[float, float]:
    """The space's bounds, or tighter ones at which the data plainly stops: at 0, or where it piles up."""
    least, most, low, high = after.min(), after.max(), domain.low, domain.high
    if domain.latent or domain.nominal or len(after) < 50:
        return low, high
    if not atoms.complete:
        low, high = least if least in atoms.values else low, most if most in atoms.values else high
    # A position may keep its sign by chance. That is ruled out if its noise alone would have carried it across 0.
    if least * most >= 0 and (is_level or np.abs(after).min() < 3 * probe.residuals(after, after == after, now).std()):
        low, high = (max(low, 0.0), high) if most > 0 else (low, min(high, 0.0))
    return low, high


def _is_ordered(now: np.ndarray, after: np.ndarray, probe: LinearBaseline) -> bool:
    """Whether the inputs shift a column's outcomes along its scale, and those outcomes lie close together."""
    changes, every = np.unique(after - now), np.ones(len(after), bool)
    if len(changes) > len(values := np.unique(after)) ** 2:  # the steps start from predictions, which lie on no grid
        changes = values
    is_dense = np.ptp(changes) < 4 * len(changes) * np.median(np.diff(changes)) if len(changes) > 1 else False
    return is_dense and probe.explained(after, every) > _ORDERED_SHARE


def _ticks(values: np.ndarray, most_decimals: int) -> float:
    """1 for whole numbers, 4 for quarters, 100 for cents and so on, or 0 if more decimals than that are used."""
    for ticks in 10.0 ** np.arange(most_decimals + 1):
        error = np.abs(values * ticks - np.rint(values * ticks))
        if (error <= (ticks > 1) * np.minimum(1e-6 * np.abs(values * ticks) + 1e-9, 1e-2)).all():
            return float(ticks / np.gcd.reduce(np.rint(np.r_[values % 1 * ticks, ticks]).astype(np.int64)))
    return 0.0


def _continuing(previous: ColumnCodec, index: int, column: _Column) -> _Column:
    """The old options in their own order, then those that are new, so that the weights keep their meaning."""
    options = [ColumnOption(*option) for option in np.array(previous.options(index)).T]
    if previous.wraps[index] != column.wraps or (len(options) == 1 and not options[0].scale):
        return column
    free = [place for place, option in enumerate(options) if option.scale]
    places = {option[:3]: place for place, option in enumerate(options)}
    for new in column.options:
        if not (free if new.scale else new[:3] in places):
            options.append(new)
        elif new.scale:
            old = options[place := free.pop(0)]
            is_alike = old.carry == new.carry and old.knee == new.knee == 0 and abs(old.centre - new.centre) < old.scale
            is_kept = is_alike and 1 / _OUTGROWN < new.scale / old.scale < _OUTGROWN
            options[place] = new._replace(centre=old.centre, scale=old.scale) if is_kept else new
        else:
            options[places[new[:3]]] = new
    if free:  # the new data shows fewer modes, or none that is real
        return column
    low, high = min(column.low, previous.low[index]), max(column.high, previous.high[index])
    return column._replace(options=options) if column.wraps else column._replace(options=options, low=low, high=high)
