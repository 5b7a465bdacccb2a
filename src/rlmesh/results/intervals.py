"""How far a rate or a mean may be from the truth. SciPy is slow to import, so that waits."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

Interval = tuple[float, float]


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


@functools.cache
def episodes_for_width(width: float) -> int:
    """How many it takes for `sequence` to be that narrow whatever the rate."""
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
    """Adjusted so that the chance of any false finding among them all keeps to the level."""
    adjusted, floor = list(p_values), 0.0
    for rank, place in enumerate(np.argsort(p_values, kind="stable")):
        adjusted[place] = floor = max(floor, min(1.0, (len(p_values) - rank) * p_values[place]))
    return adjusted
