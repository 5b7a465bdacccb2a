"""Lines up two runs' episodes, and tests the difference between them."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlmesh.results import intervals
from rlmesh.results.episode import EpisodeResult
from rlmesh.results.intervals import Interval
from rlmesh.results.run import RunResult

_POWER = 0.8416  # the normal quantile of 80%
_LEAST_OF_INTEREST = 0.05


@dataclass(frozen=True, slots=True)
class Matched:
    """Two runs' successes or rewards. If they are `paired`, they line up one for one."""

    a: list[float]
    b: list[float]
    paired: bool
    note: str | None

    @property
    def difference(self) -> float:
        return math.fsum(self.a) / len(self.a) - math.fsum(self.b) / len(self.b)

    @property
    def gaps(self) -> list[float]:
        return [one - other for one, other in zip(self.a, self.b, strict=True)]

    def strata(self) -> list[dict[float, int]]:
        """Of successes, for a bootstrap of the difference."""
        if self.paired:
            gaps = Counter(self.gaps)
            return [{gap: gaps[gap] for gap in (1.0, -1.0, 0.0)}]
        won = self.a.count(1), self.b.count(1)
        return [{1.0: won[0], 0.0: len(self.a) - won[0]}, {-1.0: won[1], 0.0: len(self.b) - won[1]}]


def _starts(result: RunResult) -> dict[object, EpisodeResult]:
    named = (one for one in result.scored if (one.seed, one.trial) != (None, None))
    uses: Counter[object] = Counter()
    starts: dict[object, EpisodeResult] = {}
    for episode in named:
        uses[episode.seed, episode.trial] += 1
        starts[episode.seed, episode.trial, uses[episode.seed, episode.trial]] = episode
    return starts


def match(a: RunResult, b: RunResult, metric: str) -> Matched:
    """Pairs, unless that would leave out most of the shorter run."""
    ours, theirs = _starts(a), _starts(b)
    alike = [(ours[start], theirs[start]) for start in ours if start in theirs]
    pairs = [(one, other) for one, other in alike if one.start_digest == other.start_digest]
    sides, note = [a.scored, b.scored], None
    counts = [len(side) for side in sides]
    why = (
        f"{len(alike) - len(pairs)} episodes with the same seed and trial began with different "
        "observations, so the env was not seeded, ignores its seed, or is not the same"
        if len(pairs) < len(alike)
        else "the runs' seeds or trials differ"
    )
    if not (paired := 2 * len(pairs) >= min(counts)):
        note = f"the episodes cannot be paired: {why}"
    else:
        sides = [list(side) for side in zip(*pairs, strict=True)]
        if counts != [len(pairs)] * 2:
            left = f"{counts[0] - len(pairs)} episodes of A and {counts[1] - len(pairs)} of B"
            note = f"{left} have no partner and are left out" + f": {why}" * (
                len(pairs) < len(alike)
            )
    first, second = ([float(getattr(one, metric)) for one in side] for side in sides)
    return Matched(first, second, paired, note)


def mcnemar(gaps: list[float]) -> float:
    """The exact test: among the pairs that disagree, is either side ahead by more than chance?"""
    from scipy import stats

    ahead, behind = gaps.count(1), gaps.count(-1)
    return float(stats.binomtest(ahead, ahead + behind).pvalue) if ahead + behind else 1.0


def judge_successes(matched: Matched, level: float) -> tuple[Interval, float]:
    from scipy import stats

    difference, a, b = matched.difference, matched.a, matched.b
    if matched.paired:  # Bonett and Price's interval
        gaps = matched.gaps
        ahead, behind = ((gaps.count(gap) + 1) / (len(gaps) + 2) for gap in (1, -1))
        variance = (ahead + behind - (ahead - behind) ** 2) / (len(gaps) + 2)
        half = intervals.normal_quantile(level) * math.sqrt(variance)
        low, high = min(ahead - behind - half, difference), max(ahead - behind + half, difference)
        return (max(low, -1.0), min(high, 1.0)), mcnemar(gaps)
    # Newcombe's interval, from how far each side's Wilson interval reaches down and up.
    (a_down, a_up), (b_down, b_up) = (
        np.abs(np.subtract(intervals.wilson(side.count(1), len(side), level), np.mean(side)))
        for side in (a, b)
    )
    interval = difference - math.hypot(a_down, b_up), difference + math.hypot(a_up, b_down)
    table = np.array([[side.count(1), side.count(0)] for side in (a, b)])
    return interval, float(stats.fisher_exact(table).pvalue)


def _variance(matched: Matched) -> float:
    """Of the difference, were there one episode on each side."""
    samples = [matched.gaps] if matched.paired else [matched.a, matched.b]
    return float(sum(np.var(sample) for sample in samples))


def judge_rewards(matched: Matched, level: float) -> tuple[Interval, float]:
    from scipy import stats

    a, b, difference = matched.a, matched.b, matched.difference
    if min(len(a), len(b)) < 2:
        return (-math.inf, math.inf), 1.0
    if _variance(matched) <= 1e-24 * difference**2:  # no spread to go by, so only signs count
        return (difference, difference), mcnemar([float(np.sign(difference))] * min(len(a), len(b)))
    test = stats.ttest_1samp(matched.gaps, 0) if matched.paired else _welch(a, b)
    low, high = test.confidence_interval(level)
    return (float(low), float(high)), float(test.pvalue)


def _welch(a: list[float], b: list[float]) -> Any:
    from scipy import stats

    with warnings.catch_warnings():  # SciPy takes a side with no spread for a loss of precision
        warnings.simplefilter("ignore", RuntimeWarning)
        return stats.ttest_ind(a, b, equal_var=False)


def mean_difference(tasks: list[Matched]) -> float:
    """Zero if all that is left of the tasks' differences is rounding."""
    gaps = [one.difference for one in tasks]
    mean = math.fsum(gaps) / len(gaps)
    return mean if abs(mean) > 1e-12 * max(map(abs, gaps)) else 0.0


def episodes_needed(tasks: list[Matched], level: float, *, rates: bool) -> int | None:
    """For each task and side, to have an 80% chance of telling a difference of the size seen.

    Where rates show none at all, it is for one of five points.
    """
    gap = abs(mean_difference(tasks)) or _LEAST_OF_INTEREST * rates
    if not gap:
        return None
    variance = sum(map(_variance, tasks)) / len(tasks)
    if rates:  # what the test sees if there is no difference, and no less than the gap implies
        variance = max(variance + gap**2, gap)
    reach = intervals.normal_quantile(level) + _POWER
    needed = reach**2 * variance / gap**2 / len(tasks)
    needed = max(needed, 1.25 * max(min(len(one.a), len(one.b)) for one in tasks), 6 / len(tasks))
    step = 10 ** max(int(math.log10(needed)) - 1, 0)
    return int(math.ceil(needed / step) * step)
