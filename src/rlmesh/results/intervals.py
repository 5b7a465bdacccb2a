"""How far a rate or a mean may be from the truth. SciPy is slow to import, so that waits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float]
Draws = NDArray[np.float64]
_RESAMPLES, _LEAST_RESAMPLES, _MOST_PICKS = 9_999, 999, 50_000_000


def normal_quantile(level: float) -> float:
    """How many standard deviations either way hold `level` of a normal distribution."""
    from statistics import NormalDist

    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, got {level!r}")
    return NormalDist().inv_cdf((1 + level) / 2)


def wilson(successes: int, count: int, level: float = 0.95) -> Interval:
    """In closed form, as every printed rate has one."""
    z = normal_quantile(level)
    centre = (successes + z * z / 2) / (count + z * z)
    half = z * math.sqrt(successes * (count - successes) / count + z * z / 4) / (count + z * z)
    return centre - half if successes else 0.0, centre + half if successes < count else 1.0


def sequence(successes: int, count: int, level: float = 0.95) -> Interval:
    """A confidence sequence: it holds the true rate at every count at once, so peeking is free.

    It keeps each rate that a uniform mixture of all rates does not beat by 1 / (1 - level).
    """
    from scipy import optimize, special

    normal_quantile(level)
    failures = count - successes
    bar = float(special.betaln(successes + 1, failures + 1)) + math.log(1 - level)

    def margin(rate: float) -> float:
        return successes * math.log(rate) + failures * math.log1p(-rate) - bar

    least, most = 1e-300, 1 - 1e-16
    best = min(max(successes / (count or 1), least), most)
    low = optimize.brentq(margin, least, best) if margin(least) < 0 else 0.0
    high = optimize.brentq(margin, best, most) if margin(most) < 0 else 1.0
    return float(low), float(high)


def episodes_for_width(width: float) -> int:
    """How many it takes for `sequence` to be that narrow whatever the rate."""
    count = 2
    while np.ptp(sequence(count // 2, count)) > width:
        count += 2 * max(1, count // 200)
    return count


def mean_draws(samples: Sequence[Sequence[float]], weights: Sequence[float], level: float) -> Draws:
    """A seeded bootstrap of a weighted sum of means, each sample being resampled by itself."""
    from scipy import stats

    size = sum(map(len, samples))
    resamples = min(max(_MOST_PICKS // size, _LEAST_RESAMPLES), _RESAMPLES)
    seeded: dict[str, Any] = {"random_state": np.random.default_rng(0)}
    # Resampling a few episodes is too sure of itself, by the factor that Student's t gives, at
    # Welch and Satterthwaite's degrees of freedom.
    sizes = np.array([len(sample) for sample in samples])
    shares = np.square(weights) * [np.var(sample, ddof=1) for sample in samples] / sizes
    shares = shares / shares.max() if shares.any() else np.ones(len(sizes))
    freedom = shares.sum() ** 2 / (shares**2 / (sizes - 1)).sum()
    doubt = stats.t.ppf((1 + level) / 2, freedom) / normal_quantile(level)
    draws = np.zeros(resamples)
    for sample, weight in zip(map(np.asarray, samples), weights, strict=True):
        means = stats.bootstrap(
            (sample,),
            np.mean,
            n_resamples=resamples,
            batch=max(1, 2**20 // len(sample)),
            method="percentile",
            **seeded,
        ).bootstrap_distribution
        widening = doubt * math.sqrt(len(sample) / (len(sample) - 1))
        draws += weight * (sample.mean() + widening * (means - sample.mean()))
    return draws


def mean_interval(samples: Sequence[Sequence[float]], level: float) -> Interval:
    """For the mean of the samples' means. One episode says nothing of the spread."""
    normal_quantile(level)
    if min(map(len, samples)) < 2:
        return -math.inf, math.inf
    if not all(np.isfinite(sample).all() for sample in samples):
        return math.nan, math.nan
    draws = mean_draws(samples, [1 / len(samples)] * len(samples), level)
    return middle(draws, draws, level)


def count_draws(strata: Sequence[dict[float, int]], tasks: int) -> tuple[Draws, Draws]:
    """Two seeded Bayesian bootstraps of the sum of the strata's means, for the low and high end.

    A stratum counts how often each value came up. Resampling 50 successes out of 50 would claim
    certainty, so one more episode is imagined and shared among the tasks: as bad as can be for the
    low end, and as good for the high. With one task, that is Clopper and Pearson's interval.
    """
    random, low, high = np.random.default_rng(0), np.zeros(_RESAMPLES), np.zeros(_RESAMPLES)
    for stratum in strata:
        values, counts = np.array([*stratum]), np.array([*stratum.values()], float)
        for draws, end in ((low, values.min()), (high, values.max())):
            weights = random.gamma(counts + (values == end) / tasks, size=(_RESAMPLES, len(values)))
            draws += weights @ values / weights.sum(axis=1)
    return low, high


def middle(low: Draws, high: Draws, level: float) -> Interval:
    normal_quantile(level)
    return float(np.quantile(low, (1 - level) / 2)), float(np.quantile(high, (1 + level) / 2))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them all keeps to the level."""
    adjusted, floor = list(p_values), 0.0
    for rank, place in enumerate(np.argsort(p_values, kind="stable")):
        adjusted[place] = floor = max(floor, min(1.0, (len(p_values) - rank) * p_values[place]))
    return adjusted
