"""Scalar columns: how a network reads them, and how it says what they become. All batches here are float64."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from worldmodels.data.container import record

FEW = 64  # the most values or moves that a column of numbers may have and still be treated as categories
MAX_OPTIONS = 4096  # the same limit for a column whose space says that it is categorical
_MAX_STEPS = 32
_ATOM_SHARE, _ATOM_COUNT, _MAX_ATOMS = 0.02, 5, 8
_WAVES = (2.0, 4.0, 8.0, 16.0)  # radians a standard deviation
_INPUT_LIMIT = 30.0  # standard deviations; keeps the networks finite on any input


class Domain(NamedTuple):
    """What the space says of each column."""

    low: np.ndarray
    high: np.ndarray
    nominal: np.ndarray  # from a Discrete, MultiDiscrete or MultiBinary space
    smooth: np.ndarray  # a learned latent, in which no single value but 0 means anything


def extended(old: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    """`old` followed by what only `new` has, so that a continued model's weights keep their meaning."""
    return new if old is None else np.concatenate([old, new[~np.isin(new, old)]])


def spread(values: np.ndarray) -> np.ndarray:
    """Each column's standard deviation. For a constant, a sliver of its size, so that any other value stands out."""
    sliver = np.maximum(1e-7 * np.abs(values).max(axis=0), 1e-30)
    result: np.ndarray = np.maximum(values.std(axis=0), sliver)
    return result


@record
@dataclass(frozen=True)
class Readings:
    """Columns as network inputs: each one standardised, and the few-valued ones also as tokens."""

    centre: np.ndarray
    scale: np.ndarray
    vocabularies: dict[int, np.ndarray]
    waved: np.ndarray  # columns also given as waves, so that a network can react within a pixel or two of a place

    @classmethod
    def fit(cls, columns: np.ndarray, domain: Domain, previous: "Readings | None") -> Self:
        vocabularies = dict(previous.vocabularies) if previous else {}
        for index, column in enumerate(columns.T):
            if domain.nominal[index] or (not domain.smooth[index] and len(np.unique(column[: 16 * FEW])) <= FEW):
                values = np.unique(column)
                if domain.nominal[index] or 1 < len(values) <= min(FEW, len(column) / 20):
                    vocabularies[index] = extended(vocabularies.get(index), values)
        centre, scale = columns.mean(axis=0), spread(columns)
        if previous:  # keep the old units, unless the new data has outgrown them
            kept = scale < 10 * previous.scale
            centre, scale = np.where(kept, previous.centre, centre), np.where(kept, previous.scale, scale)
        return cls(centre, scale, vocabularies, np.flatnonzero(domain.smooth & np.isfinite(domain.low)))

    def standardised(self, columns: Tensor) -> Tensor:
        """`columns` may be only the first few."""
        centre, scale = (part[: int(columns.shape[1])] for part in self._units)
        return ((columns - centre) / scale).float().clamp(-_INPUT_LIMIT, _INPUT_LIMIT)

    def numbers(self, columns: Tensor) -> Tensor:
        numbers = self.standardised(columns)
        if not len(self.waved):
            return numbers
        phases = (numbers[:, self.waved, None] * torch.tensor(_WAVES)).flatten(1)
        return torch.cat([numbers, phases.sin(), phases.cos()], dim=1)

    @property
    def width(self) -> int:
        return len(self.centre) + 2 * len(_WAVES) * len(self.waved)

    def tokens(self, columns: Tensor) -> list[Tensor]:
        """For each vocabulary, a value's place in it counted from 1, or 0 for a value never seen."""
        tokens = []
        for index, (ordered, places) in self._lookups.items():
            if len(self.vocabularies[index]) <= FEW:
                tokens.append(((columns[:, index : index + 1] == ordered).float() @ places.float()).long())
            else:
                found = torch.searchsorted(ordered, columns[:, index].contiguous()).clamp_(max=len(ordered) - 1)
                tokens.append(places[found] * (ordered[found] == columns[:, index]))
        return tokens

    @cached_property
    def _units(self) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.centre), torch.tensor(self.scale)

    @cached_property
    def _lookups(self) -> dict[int, tuple[Tensor, Tensor]]:
        orders = {index: torch.tensor(values).sort() for index, values in self.vocabularies.items()}
        return {index: (order.values, order.indices + 1) for index, order in orders.items()}


@record
@dataclass(frozen=True)
class Options:
    """The ways in which one column moves, in order: to any real value if `free`, by a step, or to a set value."""

    free: bool
    steps: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return self.free + len(self.steps) + len(self.values)

    def landings(self, now: Tensor) -> Tensor:
        """(n, options): where each option leads from `now` (n, 1), with NaN for the free one."""
        amounts, relative = self._table
        return amounts + relative * now

    def allowed(self, now: Tensor, low: float, high: float) -> Tensor:
        """(n, options): those that stay in the space, with one option for each landing."""
        landings = self.landings(now)
        allowed = ~((landings < low) | (landings > high))
        first_value = len(self) - len(self.values)
        if len(self.steps) and len(self.values):
            steps, values = landings[:, self.free : first_value], landings[:, first_value:]
            allowed = torch.cat([allowed[:, :first_value], ~(values[:, :, None] == steps[:, None]).any(dim=2)], dim=1)
        return allowed | ~allowed.any(dim=1, keepdim=True)

    @cached_property
    def _table(self) -> tuple[Tensor, Tensor]:
        amounts = np.r_[[np.nan] * self.free, self.steps, self.values]
        relative = np.r_[[0.0] * self.free, np.ones(len(self.steps)), np.zeros(len(self.values))]
        return torch.tensor(amounts), torch.tensor(relative)


@record
@dataclass(frozen=True)
class Changes:
    """Columns as network outputs. One that is in none of `options`, `free` and `copies` never changes.

    Throughout, `now` holds the columns' present values, followed by any other inputs.
    """

    copies: dict[int, int]  # columns that always take the present value of another input, as in a history
    options: dict[int, Options]
    free: np.ndarray  # the columns that take real values: next = carry * now + centre + scale * real
    carry: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray

    @classmethod
    def fit(cls, now: np.ndarray | None, after: np.ndarray, domain: Domain, previous: "Changes | None") -> Self:
        """`now` is None for columns with no earlier value, such as the reward."""
        before = np.zeros_like(after) if now is None else now[:, : after.shape[1]]
        copies = {} if now is None else _find_copies(now, after)
        whole = ((after == np.rint(after)) & (before == np.rint(before))).all(axis=0) & ~domain.smooth
        options, free, units = {}, [], []
        for index, (start, end) in enumerate(zip(before.T, after.T, strict=True)):
            if index in copies:
                continue
            found = _find_options(None if now is None else start, end, whole[index], Domain(*(d[index] for d in domain)))
            old = previous.options.get(index) if previous else None
            if old is not None and old.free == found.free:
                found = Options(found.free, extended(old.steps, found.steps), extended(old.values, found.values))
            unchanging = not found.free and found.steps.tolist() == [0] and not len(found.values)
            if len(found) > found.free and not unchanging:
                options[index] = found
            if found.free:
                rows = ~(np.isin(end - start, found.steps) | np.isin(end, found.values))
                free.append(index)
                units.append(_units_of(start[rows], end[rows]) if rows.any() else (0.0, 0.0, 1.0))
                if previous and index in previous.free:
                    at = previous.free.tolist().index(index)
                    if units[-1][2] < 10 * previous.scale[at]:
                        units[-1] = previous.carry[at], previous.centre[at], previous.scale[at]
        carry, centre, scale = np.array(units, np.float64).reshape(-1, 3).T.copy()
        return cls(copies, options, np.array(free, np.int64), carry, centre, scale, domain.low, domain.high, whole)

    @cached_property
    def choices(self) -> dict[int, Options]:
        """The columns for which a network has to pick an option."""
        return {index: options for index, options in self.options.items() if len(options) > 1}

    def allowed(self, now: Tensor) -> list[Tensor]:
        return [options.allowed(now[:, i : i + 1], float(self.low[i]), float(self.high[i])) for i, options in self.choices.items()]

    def encode(self, now: Tensor, after: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """Each choice's option, the standardised reals (0 where an option applies), and which rows can be produced."""
        free, carry, centre, scale = self._tensors[:4]
        picks = [
            (options.landings(now[:, index, None]) == after[:, index, None]).byte().argmax(dim=1)
            for index, options in self.choices.items()
        ]
        reals = ((after[:, free] - carry * now[:, free] - centre) / scale).float()
        reals = self.masked(reals, picks)
        exact = self.decode(now, picks, reals) == after
        exact[:, free] = True
        return picks, reals, exact.all(dim=1)

    def decode(self, now: Tensor, picks: list[Tensor], reals: Tensor) -> Tensor:
        free, carry, centre, scale, low, high, whole, sources = self._tensors
        count, picked = len(self.low), dict(zip(self.choices, picks, strict=True))
        if len(self.free) == count:
            after = carry * now[:, :count] + centre + scale * reals.double()
        elif len(self.free):
            moved = carry * now[:, free] + centre + scale * reals.double()
            after = torch.cat([now, moved], dim=1)[:, torch.where(sources < 0, sources + len(self.free) + int(now.shape[1]), sources)]
        else:
            after = now[:, sources]
        for index, options in self.options.items():
            landing = options.landings(now[:, index : index + 1])
            landing = landing.gather(1, picked[index][:, None]) if index in picked else landing
            applies = torch.tensor(np.arange(count) == index)
            after = torch.where(applies & (picked[index] != 0)[:, None] if options.free else applies, landing, after)
        if self.whole[self.free].any():
            after = torch.where(whole, after.round(), after)
        return torch.minimum(torch.maximum(after, low), high) if np.isfinite([self.low, self.high]).any() else after

    def decode_absolute(self, picks: list[Tensor], reals: Tensor) -> Tensor:
        """`decode` for columns that were fitted with no present value."""
        if len(self.free) or not picks:
            return self.decode(torch.zeros(reals.shape[0], len(self.low), dtype=torch.float64), picks, reals)
        # Only set values: one lookup does it.
        values = [options.values for options in self.options.values()]
        table = torch.tensor(np.stack(np.meshgrid(*values, indexing="ij"), axis=-1).reshape(-1, len(values)))
        index = picks[0]
        for pick, options in list(zip(picks, self.choices.values(), strict=True))[1:]:
            index = index * len(options) + pick
        return table[index]

    def masked(self, reals: Tensor, picks: list[Tensor]) -> Tensor:
        """`reals` with 0 wherever an option took the real value's place."""
        for (index, options), pick in zip(self.choices.items(), picks, strict=True):
            if options.free:
                place = torch.tensor(self.free == index, device=reals.device)
                reals = torch.where((pick != 0)[:, None] & place, 0.0, reals)
        return reals

    @cached_property
    def _tensors(self) -> list[Tensor]:
        # Where each column's next value comes from: an input, or, counted from the end, a new real value.
        sources = np.array([self.copies.get(index, index) for index in range(len(self.low))], np.int64)
        sources[self.free] = np.arange(-len(self.free), 0)
        arrays = self.free, self.carry, self.centre, self.scale, self.low, self.high, self.whole, sources
        return list(map(torch.tensor, arrays))


def _find_copies(now: np.ndarray, after: np.ndarray) -> dict[int, int]:
    rows = slice(None, None, len(now) // 64 + 1)
    sources: dict[bytes, list[int]] = {}
    for index, column in enumerate(now[rows].T):
        sources.setdefault(column.tobytes(), []).append(index)
    copies = {}
    for index, column in enumerate(after.T) if len(now) >= 20 else ():
        candidates = sources.get(column[rows].tobytes(), [])
        if candidates and column.min() < column.max() and not np.array_equal(column, now[:, index]):
            copies |= {index: source for source in candidates if np.array_equal(column, now[:, source])}
    return copies


def _units_of(now: np.ndarray, after: np.ndarray) -> tuple[float, float, float]:
    """Model the change or the value itself, whichever varies less."""
    carry = float((after - now).var() < after.var())
    residual = after - carry * now
    return carry, residual.mean(), float(spread(residual))


def _find_options(now: np.ndarray | None, after: np.ndarray, whole: bool, domain: Domain) -> Options:
    if domain.smooth:
        return Options(True, np.empty(0), np.zeros(int((after == 0).any())))
    moved = np.ones(len(after), bool) if now is None else now != after
    values, counts = np.unique(after[moved], return_counts=True)
    stays = np.zeros(int(not moved.all()))
    if whole and now is not None:
        cover = _cover(now, after, MAX_OPTIONS if domain.nominal else FEW)
        if cover is not None:
            return cover
        if domain.nominal:
            raise ValueError(
                f"A discrete observation takes over {MAX_OPTIONS:,} values with no pattern of steps, too many for a "
                "network to choose among. Fit 'tabular', or split it into a MultiDiscrete of its parts."
            )
    elif len(values) <= (FEW if whole else min(FEW, max(2, moved.sum() / 4))):
        return Options(False, stays, values)
    # A real column, but values that recur exactly (a bound, a rest, a crash penalty) must come back exactly.
    often = max(_ATOM_COUNT, _ATOM_SHARE * len(after))
    common = np.argsort(-counts, kind="stable")[:_MAX_ATOMS]
    atoms = np.union1d(values[common[counts[common] >= often]], np.intersect1d(values, [domain.low, domain.high]))
    return Options(True, stays[: int((~moved).sum() >= often)], atoms)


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
