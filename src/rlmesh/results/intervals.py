"""Confidence intervals and tests: for one rate, and for a weighted sum of means.

Such a sum is a mean over tasks, or a difference. Each task is a stratum: only the spread within
tasks counts, so the answers are about these tasks and not others like them.
`benchmarks/coverage.py` simulates how well they hold their level.

SciPy is slow to import, so only the functions that need it import it.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

Interval = tuple[float, float]
Sample = Counter[float]
"""How often each value came up."""
_ENOUGH_FOR_A_RANGE = 6  # the fewest values whose range holds their median 95% of the time


def normal_quantile(level: float) -> float:
    """How many standard deviations either way hold `level` of a normal distribution."""
    from statistics import NormalDist

    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, got {level!r}")
    return NormalDist().inv_cdf((1 + level) / 2)


def wilson(successes: int, count: int, level: float = 0.95) -> Interval:
    """Wilson's score interval for a rate. It needs no SciPy, as every printed rate has one."""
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


@functools.cache
def episodes_for_width(width: float) -> int:
    """How many episodes it takes for `sequence` to be that narrow, whatever the rate."""
    count = 2
    while np.ptp(sequence(count // 2, count)) > width:
        count += 2 * max(1, count // 200)
    return count


def hull(parts: Iterable[Interval]) -> Interval:
    """The narrowest interval that holds all of these."""
    lows, highs = zip(*parts, strict=True)
    return min(lows), max(highs)


def clipped(interval: Interval, bounds: Interval) -> Interval:
    low, high = (min(max(end, bounds[0]), bounds[1]) for end in interval)
    return low, high


def holm(p_values: Sequence[float]) -> list[float]:
    """The p-values with Holm's correction.

    The chance of any false finding among them all then keeps to the level.
    """
    adjusted, floor = list(p_values), 0.0
    for rank, place in enumerate(np.argsort(p_values, kind="stable")):
        adjusted[place] = floor = max(floor, min(1.0, (len(p_values) - rank) * p_values[place]))
    return adjusted


def mean_of(sample: Sample) -> float:
    total = sample.total()
    if len(sample) == 1:
        return next(iter(sample))
    return math.fsum(value * times for value, times in sample.items()) / total


def variance_of(sample: Sample) -> float:
    """The unbiased estimate of the variance, or zero for a single value."""
    mean = mean_of(sample)
    squares = sum((value - mean) * (value - mean) * times for value, times in sample.items())
    return squares / max(sample.total() - 1, 1)


@dataclass(frozen=True, slots=True)
class Stratum:
    """A sample whose mean enters the sum with this weight, and the range of its values."""

    sample: Sample
    weight: float
    bounds: Interval = (0.0, 1.0)

    @property
    def variance(self) -> float:
        """The variance of its term in the sum."""
        return self.weight**2 * variance_of(self.sample) / self.sample.total()


def _pooled(strata: Sequence[Stratum]) -> list[Stratum]:
    """Merge the strata that have one value each, and so show no spread. This can only widen."""
    kept, singles = [], dict[tuple[float, Interval], Sample]()
    for one in strata:
        if one.sample.total() > 1:
            kept.append(one)
        else:
            singles.setdefault((one.weight, one.bounds), Counter()).update(one.sample)
    return kept + [
        Stratum(sample, weight * sample.total(), bounds)
        for (weight, bounds), sample in singles.items()
    ]


def _lower_end(strata: Sequence[Stratum], sign: int, tail: float) -> tuple[float, float]:
    """The quantile at `tail` of `sign` times the sum, and the chance that this is 0 or less."""
    from scipy import special

    floor = span = height = variance = drop = 0.0
    for one in strata:
        weight = sign * one.weight
        least, most = sorted(weight * bound for bound in one.bounds)
        above, count = weight * mean_of(one.sample) - least, one.sample.total()
        floor, span, height = floor + least, span + most - least, height + above
        variance += one.variance
        drop = max(drop, above / (count + abs(weight)))
    if drop <= 0:
        return floor, float(floor <= 0)
    mean, variance = (height - drop) / span, variance / span / span + (drop / span) ** 2
    size = mean * (1 - mean) / variance + 1
    shape = mean * size, (1 - mean) * size
    at_zero = min(max(-floor / span, 0.0), 1.0)
    quantile = floor + span * float(special.betaincinv(*shape, tail))
    return quantile, float(special.betainc(*shape, at_zero))


def bounded_test(strata: Sequence[Stratum], level: float) -> tuple[Interval, float]:
    """An interval that stays within the strata's bounds, and the p-value of a sum of zero.

    This is a stratified bootstrap in closed form: a beta distribution with the sum's mean and
    variance. Alone that would claim certainty from 50 successes of 50, so for each end one more
    episode is imagined, as extreme as can be and in the task where it matters most. For one task's
    successes, that is close to Clopper and Pearson's interval.
    """
    normal_quantile(level)
    pooled = _pooled(strata)
    (low, below), (high, above) = (_lower_end(pooled, sign, (1 - level) / 2) for sign in (1, -1))
    return (low, 0.0 - high), min(1.0, 2 * below, 2 * above)


def mean_interval(samples: Sequence[Sample], level: float, *, rates: bool) -> Interval:
    """An interval for the mean of the samples' means.

    With `rates` the values lie from 0 to 1. Otherwise they are rewards, of which only those that
    were seen are known to be possible.
    """
    normal_quantile(level)
    if not all(math.isfinite(value) for sample in samples for value in sample):
        return math.nan, math.nan
    if not rates and sum(sample.total() for sample in samples) < 2:
        return -math.inf, math.inf
    ranges = [(0.0, 1.0) if rates else (min(sample), max(sample)) for sample in samples]
    widest = hull(ranges)
    tasks = [
        Stratum(sample, 1 / len(samples), own if sample.total() >= _ENOUGH_FOR_A_RANGE else widest)
        for sample, own in zip(samples, ranges, strict=True)
    ]
    mean = math.fsum(map(mean_of, samples)) / len(samples)
    parts = [bounded_test(tasks, level)[0], (mean, mean)]
    if not rates and (found := t_test(tasks, level)):  # a few rewards understate their range
        parts.append(found[0])
    least, most = (math.fsum(one.bounds[end] for one in tasks) / len(tasks) for end in (0, 1))
    return clipped(clipped(hull(parts), (least, most)), widest)


def t_test(strata: Sequence[Stratum], level: float) -> tuple[Interval, float] | None:
    """Welch and Satterthwaite's t-test of a sum of zero. None if there is no spread to go by."""
    from scipy import special

    pooled = _pooled(strata)
    counts, shares = [one.sample.total() for one in pooled], []
    for one, count in zip(pooled, counts, strict=True):
        # A value that is still alone may owe all its distance from the middle to chance.
        distance = one.weight * (mean_of(one.sample) - sum(one.bounds) / 2)
        shares.append(one.variance if count > 1 else distance * distance)
    total, variance = math.fsum(one.weight * mean_of(one.sample) for one in pooled), sum(shares)
    if not 1e-24 * total * total < variance < math.inf:
        return None
    freedom = 1 / sum(
        (share / variance) ** 2 / max(count - 1, 1)
        for share, count in zip(shares, counts, strict=True)
    )
    error = math.sqrt(variance)
    half = float(special.stdtrit(freedom, (1 + level) / 2)) * error
    return (total - half, total + half), 2 * float(special.stdtr(freedom, -abs(total) / error))
