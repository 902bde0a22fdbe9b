"""Distances between distributions, as pure functions."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import stats

WORST_L1 = 2.0


def l1_distance(counts: Mapping[Hashable, float], truth: Mapping[Hashable, float]) -> float:
    """Σ |p_model − p_true|, from 0 to 2, with `counts` normalised. With no counts at all it is 2."""
    total = sum(counts.values())
    if not total:
        return WORST_L1
    return float(sum(abs(counts.get(key, 0) / total - truth.get(key, 0.0)) for key in {**counts, **truth}))


def energy_score(draws: np.ndarray, real: np.ndarray) -> np.ndarray:
    """E‖X − y‖ − E‖X − X′‖ / 2 for each row; lower is better, and the true distribution is best.

    draws: (n, k, d), k ≥ 2 independent draws. real: (n, d). Each draw is paired with the next, which is unbiased.
    """
    to_real = np.linalg.norm(draws - real[:, None], axis=2).mean(axis=1)
    score: np.ndarray = to_real - 0.5 * np.linalg.norm(draws - np.roll(draws, 1, axis=1), axis=2).mean(axis=1)
    return score


def rank_of_truth(draws: np.ndarray, real: np.ndarray, jitter: np.ndarray) -> np.ndarray:
    """Where each real value falls among its draws, from 0 to 1: uniform if the model is calibrated.

    draws: (n, k, d). real, jitter: (n, d), with `jitter` uniform in [0, 1) to break ties.
    """
    below, ties = (draws < real[:, None]).sum(axis=1), (draws == real[:, None]).sum(axis=1)
    ranks: np.ndarray = (below + jitter * (ties + 1)) / (draws.shape[1] + 1)
    return ranks


def distance_from_uniform(ranks: np.ndarray) -> float:
    """The Kolmogorov-Smirnov distance of values in [0, 1] from the uniform distribution."""
    return float(stats.ks_1samp(ranks.ravel(), stats.uniform.cdf, method="asymp").statistic)


class Estimate(NamedTuple):
    """A mean with its 95% confidence interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:.3f} ({self.low:.3f} to {self.high:.3f})"


def estimate_mean(values: np.ndarray) -> Estimate:
    """Student's t interval; it needs two values or more."""
    mean = float(values.mean())
    margin = float(stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / np.sqrt(len(values)))
    return Estimate(mean, mean - margin, mean + margin)
