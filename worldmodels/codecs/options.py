"""Finding, from the data, the options by which each column moves."""

import numpy as np

from worldmodels.codecs.columns import ColumnCodec, Options
from worldmodels.codecs.domain import FEW_VALUES, Domain, spread

MAX_OPTIONS = 4096  # for a column whose space says that it is categorical
_MOST_STEPS = 32
_STICKY = 0.1  # the share of steps in which a flag or a mode changes, at most
_REACH = 2.0  # times the longest such jump in the data
_ATOM_SHARE, _ATOM_COUNT, _MOST_ATOMS = 0.02, 5, 8
_NONE = np.empty(0)


def fit_columns(now: np.ndarray | None, after: np.ndarray, domain: Domain, previous: ColumnCodec | None) -> ColumnCodec:
    """`now` is None for columns with no earlier value, such as the reward."""
    inputs = np.zeros_like(after) if now is None else now
    before, copies = inputs[:, : after.shape[1]], _find_copies(inputs, after)
    whole = ((after == np.rint(after)) & (before == np.rint(before))).all(axis=0) & ~domain.latent
    found = []
    for index, (start, end) in enumerate(zip(before.T, after.T, strict=True)):
        own = Domain(*(part[index] for part in domain))
        options = _exact(np.zeros(1), _NONE) if index in copies else _find(None if now is None else start, end, own)
        found.append(_continuing(previous.options(index), options) if previous and index not in copies else options)
    formulas = np.zeros((inputs.shape[1] + after.shape[1] + 1, len(copies)))
    formulas[list(copies.values()), np.arange(len(copies))] = 1
    counts, derived = np.array([len(options.carry) for options in found], np.int64), np.array(list(copies), np.int64)
    return ColumnCodec(counts, *_joined(*found), domain.low, domain.high, whole, derived, formulas)


def _exact(steps: np.ndarray, values: np.ndarray, reach: float = np.inf) -> Options:
    carry = np.r_[np.ones(len(steps)), np.zeros(len(values))]
    return Options(carry, np.r_[steps, values], 0 * carry, np.full(len(carry), reach))


def _joined(*options: Options) -> Options:
    return Options(*map(np.concatenate, zip(_exact(_NONE, _NONE), *options, strict=True)))


def _continuing(old: Options, new: Options) -> Options:
    """`old` in its own order, then what only `new` has, so that a continued model's weights keep their meaning."""
    if old.scale.any() != new.scale.any():
        return new
    kept = np.array(old).T.copy()
    for option in np.array(new).T:
        same = kept[:, 2] > 0 if option[2] else (kept[:, :3] == option[:3]).all(axis=1)
        if not same.any():
            kept = np.vstack([kept, option])
        elif not option[2] or option[2] >= 10 * kept[same, 2][0]:  # a real keeps its units until they are outgrown
            kept[same] = option
    return Options(*kept.T)


def _find(now: np.ndarray | None, after: np.ndarray, domain: Domain) -> Options:
    if domain.latent:
        return _with_real(now, after, _exact(_NONE, np.zeros(int((after == 0).any()))))
    moved = np.ones(len(after), bool) if now is None else now != after
    values, whole = np.unique(after[moved]), (after == np.rint(after)).all()
    if whole and now is not None and (now == np.rint(now)).all():
        if (cover := _cover(now, after, MAX_OPTIONS if domain.nominal else FEW_VALUES)) is not None:
            # Staying is then one option, likely from the start, and not a rule to be learned for each value.
            sticky = moved.mean() < _STICKY and 0 not in cover[0]
            return _exact(np.r_[np.zeros(int(sticky)), cover[0]], cover[1])
        if domain.nominal:
            raise ValueError(
                f"A discrete observation takes over {MAX_OPTIONS:,} values with no pattern of steps, too many for a "
                "network to choose among. Fit 'tabular', or split it into a MultiDiscrete of its parts."
            )
    elif len(values) <= (FEW_VALUES if whole else min(FEW_VALUES, max(2, moved.sum() / 4))):
        return _exact(np.zeros(int(not moved.all())), values)
    return _with_real(now, after, _atoms(now, after, domain))


def _atoms(now: np.ndarray | None, after: np.ndarray, domain: Domain) -> Options:
    """Values that recur exactly (a bound, a rest, a crash penalty) must come back exactly."""
    bounds, often = [domain.low, domain.high], max(_ATOM_COUNT, _ATOM_SHARE * len(after))
    # Being held at a bound is no sign that the column can stand still anywhere else.
    stays = np.zeros(len(after), bool) if now is None else (now == after) & ~np.isin(after, bounds)
    values, counts = np.unique(after[~stays], return_counts=True)
    common = np.argsort(-counts, kind="stable")[:_MOST_ATOMS]
    at_bound = values[np.isin(values, bounds) & (counts >= _ATOM_COUNT)]
    atoms = np.union1d(values[common[counts[common] >= often]], at_bound)
    # Without a reach, a network that has met one bound would leap to it from the other, which it has never seen.
    reach = np.inf if now is None else _REACH * np.abs(after - now)[np.isin(after, atoms)].max(initial=0)
    return _exact(np.zeros(int(stays.sum() >= often)), atoms, reach)


def _with_real(now: np.ndarray | None, after: np.ndarray, exact: Options) -> Options:
    """`exact`, after an option for all other steps. It models the change or the value, whichever varies less."""
    now = 0 * after if now is None else now
    rest = ~(exact.carry * now[:, None] + exact.centre == after[:, None]).any(axis=1)
    now, after = (now[rest], after[rest]) if rest.any() else (now, after)
    carry = float((after - now).var() < after.var())
    residual = after - carry * now
    return _joined(Options(*np.array([[carry], [residual.mean()], [spread(residual)], [np.inf]])), exact)


def _cover(now: np.ndarray, after: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray] | None:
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
        if by_step.max() > by_value.max() and len(used_steps) < _MOST_STEPS:
            used_steps.append(steps[by_step.argmax()])
            left = step_of != by_step.argmax()
        else:
            used_values.append(values[by_value.argmax()])
            left = value_of != by_value.argmax()
        step_of, value_of = step_of[left], value_of[left]
    if len(values) <= limit and (len(step_of) or len(values) < len(used_steps) + len(used_values)):
        return _NONE, values
    return None if len(step_of) else (np.array(used_steps), np.array(used_values))


def _find_copies(now: np.ndarray, after: np.ndarray) -> dict[int, int]:
    """The columns that always take the present value of another input, and that input."""
    rows = slice(None, None, len(now) // 64 + 1)
    sources: dict[bytes, list[int]] = {}
    for index, column in enumerate(now[rows].T):
        sources.setdefault(column.tobytes(), []).append(index)
    copies: dict[int, int] = {}
    for index, column in enumerate(after.T) if len(now) >= 20 else ():
        candidates = sources.get(column[rows].tobytes(), [])
        if candidates and column.min() < column.max() and not np.array_equal(column, now[:, index]):
            copies.update((index, source) for source in candidates if np.array_equal(column, now[:, source]))
    return copies
