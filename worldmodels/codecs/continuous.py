"""The shape of a column's real values, found from the data: its unit, tail, separate modes and wrap."""

import math

import numpy as np

from worldmodels.codecs.columns import ColumnOption
from worldmodels.codecs.domain import ColumnDomain, spread
from worldmodels.codecs.regression import LinearBaseline

_LEAST_ROWS = 50  # below this, nothing is concluded about a shape
_LEAST_CROSSINGS = 4
_LEAST_GAIN = 0.08  # nats a step, for a logarithmic scale to be worth the loss of linearity
_GAP = 8.0  # an empty stretch this many times as wide as the densest half of the values parts two modes
_MARGIN = 0.25  # how far past the values seen a mode or a long tail may reach, as a share of their range


def find_modes(
    now: np.ndarray,
    after: np.ndarray,
    rows: np.ndarray,
    probe: LinearBaseline,
    usual_carry: float | None = None,
    *,
    may_split: bool = True,
) -> list[ColumnOption]:
    """One option for each separate mode among the masked `rows`, the commonest first."""
    carry, knee, residual = _best_scale(now, after, rows, probe, usual_carry)
    values = residual[rows]
    low, high = _central_mode(values) if may_split and len(values) >= _LEAST_ROWS else (-np.inf, np.inf)
    inside = (residual >= low) & (residual <= high)
    # Modes that the inputs tell apart, as an action's push does, are no randomness and need no option.
    if inside[rows].all() or probe.explained(inside.astype(float), rows) > 0.9:
        return [_option(carry, knee, values, limited=bool(knee) or not may_split)]
    modes = [
        find_modes(now, after, side, probe, carry, may_split=False)
        for side in (rows & (residual < low), rows & (residual > high))
        if side.any()
    ]
    (central,) = find_modes(now, after, rows & inside, probe, carry, may_split=False)
    return [central, *(option for options in modes for option in options)]


def find_wrap(
    now: np.ndarray, after: np.ndarray, domain: ColumnDomain, probe: LinearBaseline
) -> tuple[float, float] | None:
    """The two ends of an angle's or a clock's range, if steps across them are ordinary steps but for one period."""
    change, low, high = after - now, min(now.min(), after.min()), max(now.max(), after.max())
    seam = np.abs(change) > (high - low) / 2
    if domain.latent or len(now) < _LEAST_ROWS or not _LEAST_CROSSINGS <= seam.sum() < 0.4 * len(now):
        return None
    residual = probe.residuals(change, ~seam)
    near = ~seam & (np.minimum(now - low, high - now) < (high - low) / 10)
    noise = max(np.sqrt(np.square(residual[rows]).mean()) for rows in (~seam, near) if rows.any())
    jumps = np.abs(residual[seam])
    guess = max(float(np.median(jumps)), high - low)
    # A jump to a far mode and back differs from a period by the width of the modes, which the range includes.
    candidates = (
        float(domain.high) - float(domain.low),
        2 * math.pi,
        float(f"{guess:.2g}"),
        float(f"{guess:.3g}"),
        guess,
    )
    for period in (each for each in candidates if 1 - 1e-6 <= each / (high - low) < 1.25):
        if noise < 0.12 * period and np.sqrt(np.square(jumps - period).mean()) < 2.5 * noise + 1e-6 * period:
            break
    else:
        return None
    fitting = (
        start for start in (domain.low, 0.0, -period / 2) if start - 1e-6 <= low and high <= start + period + 1e-6
    )
    start = next(fitting, (low + high - period) / 2)
    return float(start), float(start + period)


def periodic_option(now: np.ndarray, after: np.ndarray, period: float) -> ColumnOption:
    change = after - now
    return _option(1.0, 0.0, change - period * np.rint(change / period), limited=False)


def _option(carry: float, knee: float, residuals: np.ndarray, *, limited: bool) -> ColumnOption:
    margin = _MARGIN * np.ptp(residuals) if limited else np.inf
    least, most = residuals.min() - margin, residuals.max() + margin
    if limited and not carry:  # a mode keeps its sign, also where another mode has the other one
        least = max(least, 0.0) if residuals.min() >= 0 else least
        most = min(most, 0.0) if residuals.max() <= 0 else most
    return ColumnOption(carry, residuals.mean(), float(spread(residuals)), knee, least, most)


def _best_scale(
    now: np.ndarray, after: np.ndarray, rows: np.ndarray, probe: LinearBaseline, usual_carry: float | None
) -> tuple[float, float, np.ndarray]:
    """The carry, the knee, and every row's residual under them.

    A column of one sign gets a logarithmic scale if Gaussian noise about a linear fit explains it better there.
    """
    sizes, knee = np.abs(after[rows]), 0.0
    if len(sizes) >= _LEAST_ROWS and after[rows].min() * after[rows].max() >= 0 and sizes.min() < sizes.max() / 3:
        best = -math.log(spread(probe.residuals(after, rows, now)[rows])) + _LEAST_GAIN
        for each in np.quantile(sizes[sizes > 0], [0.001, 0.05, 0.5]):
            left = probe.residuals(np.arcsinh(after / each), rows, np.arcsinh(now / each))[rows]
            if (score := -math.log(spread(left)) - np.log(np.hypot(sizes, each)).mean()) > best:
                best, knee = score, float(each)
    start, end = (np.arcsinh(values / knee) if knee else values for values in (now, after))
    # The change or the value itself, whichever varies less; in absolute terms, so that a few outliers do not decide.
    of_change, of_value = (np.abs(each - np.median(each)).mean() for each in ((end - start)[rows], end[rows]))
    carry = float(of_change < of_value)
    if usual_carry is not None and 0.5 * of_value <= of_change <= 2 * of_value:  # a mode's few rows cannot tell
        carry = usual_carry
    return carry, knee, end - carry * start


def _central_mode(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value that can be reached from the median without crossing a gap."""
    values, half = np.sort(values), len(values) // 2
    densest = (values[half:] - values[: len(values) - half]).min()
    ends = []
    for outward in (values[half::-1], values[half:]):
        distance = np.abs(outward - outward[0])
        parted = np.diff(distance) > np.maximum(_GAP * densest, 2 * distance[:-1])
        ends.append(float(outward[parted.argmax() if parted.any() else -1]))
    return ends[0], ends[1]
