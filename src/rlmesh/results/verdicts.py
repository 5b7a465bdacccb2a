"""Tests the difference between two sides, over one task or many.

The episodes are read in several ways: all of them or each copy once, and with those that have no
ending of their own left out, all against A, or all for A. The p-value is the largest of any
reading, and the interval holds those of all.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlmesh.results import intervals
from rlmesh.results.intervals import Interval, Sample, Stratum, mean_of
from rlmesh.results.matching import Matched, Outcomes

Evidence = tuple[Interval, float]
"""An interval for a difference, and the p-value of there being none."""
Tasks = Sequence[Outcomes]

_NO_EVIDENCE: Evidence = (-math.inf, math.inf), 1.0
_POWER_QUANTILE = 0.8416  # the normal quantile of 80%
_SMALLEST_GAP_OF_INTEREST = 0.05


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """What the tests found. `Comparison` describes the fields that it shares."""

    seen: Tasks
    """The scored episodes that were compared, for each task that has some on both sides."""
    alone: Evidence
    """The evidence from those episodes alone, with nothing assumed about the rest."""
    interval: Interval
    p_value: float
    depends_on: int
    episodes_needed: int | None


def judge(tasks: Sequence[Matched], metric: str, level: float) -> Finding:
    """Test the difference in this metric between A and B, under every reading of the episodes."""

    def read(assume: float | None) -> list[Tasks]:
        readings: list[Tasks] = []
        for once in (False, True):
            outcomes = (task.outcomes(metric, once=once, assume=assume) for task in tasks)
            if (reading := [one for one in outcomes if one.a and one.b]) not in readings:
                readings.append(reading)
        return readings

    def weakest(readings: list[Tasks]) -> Evidence:
        found = [(of_successes if rates else of_rewards)(reading, level) for reading in readings]
        agreed = len({mean_difference(reading) > 0 for reading in readings}) == 1
        p_value = max(p_value for _, p_value in found) if agreed else 1.0
        return intervals.hull(interval for interval, _ in found), p_value

    rates, scored, unknown = metric == "success", read(None), sum(x.num_unknown for x in tasks)
    interval, p_value = alone = weakest(scored)
    if unknown and rates:
        extremes = [read(0.0), read(1.0)]
        interval, p_value = weakest([*scored, *extremes[0], *extremes[1]])
        could_tell = min(alone[1], *(weakest(one)[1] for one in extremes)) < 1 - level
        unknown *= could_tell and not p_value < 1 - level
    elif unknown:  # nothing bounds the reward that they would have had
        interval, p_value = _NO_EVIDENCE
    return Finding(
        seen=scored[0],
        alone=alone,
        interval=interval,
        p_value=p_value,
        depends_on=unknown,
        episodes_needed=None if unknown else _episodes_needed(scored[-1], level, rates=rates),
    )


def mean_difference(tasks: Tasks) -> float:
    """The mean over tasks of A less B, or zero if all that is left of it is rounding."""
    gaps = [one.difference for one in tasks]
    mean = math.fsum(gaps) / len(gaps)
    return mean if abs(mean) > 1e-12 * max(map(abs, gaps)) else 0.0


def _gaps(task: Outcomes) -> Sample | None:
    """The task's paired differences, or None if it has none.

    One episode against one is a gap too, and so is free of how hard the task is.
    """
    if task.gaps is None and task.a.total() == task.b.total() == 1:
        return Counter([task.difference])
    return task.gaps


def _strata(tasks: Tasks) -> list[Stratum]:
    weight, found = 1 / len(tasks), []
    for task in tasks:
        if (gaps := _gaps(task)) is not None:
            found.append(Stratum(gaps, weight, (-1.0, 1.0)))
        else:
            found += [Stratum(task.a, weight), Stratum(task.b, -weight)]
    return found


def _mcnemar(ahead: int, behind: int) -> float:
    """McNemar's exact test: among the pairs that disagree, is one side ahead beyond chance?"""
    from scipy import special

    fewer, more = sorted((ahead, behind))
    return min(1.0, 2 * float(special.betainc(more, fewer + 1, 0.5))) if more > fewer + 1 else 1.0


def of_successes(tasks: Tasks, level: float) -> Evidence:
    """Test successes: exactly where that is possible, and otherwise stratified by task."""
    if len(tasks) == 1:
        [task] = tasks
        return _unpaired(task, level) if task.gaps is None else _paired(task.gaps, level)
    interval, p_value = intervals.bounded_test(_strata(tasks), level)
    gaps = [one for task in tasks if (one := _gaps(task)) is not None]
    if len(gaps) == len(tasks) and len({one.total() for one in gaps}) == 1:  # all weigh the same
        p_value = _mcnemar(sum(one[1] for one in gaps), sum(one[-1] for one in gaps))
    return intervals.clipped(interval, (-1.0, 1.0)), p_value


def _paired(gaps: Sample, level: float) -> Evidence:
    """Bonett and Price's interval, and McNemar's test."""
    difference, count = mean_of(gaps), gaps.total() + 2
    ahead, behind = (gaps[1] + 1) / count, (gaps[-1] + 1) / count
    variance = (ahead + behind - (ahead - behind) ** 2) / count
    half = intervals.normal_quantile(level) * math.sqrt(variance)
    low, high = min(ahead - behind - half, difference), max(ahead - behind + half, difference)
    return (max(low, -1.0), min(high, 1.0)), _mcnemar(gaps[1], gaps[-1])


def _unpaired(task: Outcomes, level: float) -> Evidence:
    """Newcombe's interval, from how far each side's Wilson interval reaches, and Fisher's test."""
    from scipy import stats

    (a_down, a_up), (b_down, b_up) = (
        [abs(end - mean_of(side)) for end in intervals.wilson(side[1], side.total(), level)]
        for side in (task.a, task.b)
    )
    down, up = math.hypot(a_down, b_up), math.hypot(a_up, b_down)
    test = stats.fisher_exact(np.array([[side[1], side[0]] for side in (task.a, task.b)]))
    return (task.difference - down, task.difference + up), float(test.pvalue)


def of_rewards(tasks: Tasks, level: float) -> Evidence:
    """Test rewards with the t-test, which for one task is the paired one or Welch's."""
    pairs = [min(task.a.total(), task.b.total()) for task in tasks]
    if sum(pairs) < 2:
        return _NO_EVIDENCE
    # One episode shows no spread, so its task enters as a single gap.
    whole = [
        task if n > 1 else Outcomes(task.a, task.b, Counter([task.difference]))
        for task, n in zip(tasks, pairs, strict=True)
    ]
    if (found := intervals.t_test(_strata(whole), level)) is None:  # so only signs count
        difference = mean_difference(tasks)
        agree = sum(n for x, n in zip(tasks, pairs, strict=True) if x.difference * difference > 0)
        differ = sum(n for x, n in zip(tasks, pairs, strict=True) if x.difference * difference < 0)
        return (difference, difference), _mcnemar(agree, differ) if agree > differ else 1.0
    rewards = [reward for task in tasks for reward in (*task.a, *task.b)]
    widest = max(rewards) - min(rewards)
    return intervals.clipped(found[0], (-widest, widest)), found[1]


def _variance(task: Outcomes) -> float:
    """The variance of the difference, were there one episode on each side."""
    samples = [task.a, task.b] if task.gaps is None else [task.gaps]
    return sum(intervals.variance_of(sample) * (1 - 1 / sample.total()) for sample in samples)


def _episodes_needed(tasks: Tasks, level: float, *, rates: bool) -> int | None:
    """The episodes for each task and side that give an 80% chance of telling the difference seen.

    Where rates show none at all, it is for a difference of five points.
    """
    gap = abs(mean_difference(tasks)) or _SMALLEST_GAP_OF_INTEREST * rates
    if not gap:
        return None
    variance = sum(map(_variance, tasks)) / len(tasks)
    if rates:  # what the test sees if there is no difference, and no less than the gap implies
        variance = max(variance + gap**2, gap)
    reach = intervals.normal_quantile(level) + _POWER_QUANTILE
    needed = reach**2 * (variance / gap / gap) / len(tasks)
    played = max(min(one.a.total(), one.b.total()) for one in tasks)
    needed = max(needed, 1.25 * played, 6 / len(tasks))
    if not math.isfinite(needed):
        return None
    step = 10 ** max(int(math.log10(needed)) - 1, 0)
    return int(math.ceil(needed / step) * step)
