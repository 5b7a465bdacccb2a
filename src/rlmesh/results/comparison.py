"""Whether one run, or one suite, did better than another."""

from __future__ import annotations

import dataclasses
import math
import os
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rlmesh.results import intervals, matching
from rlmesh.results.differences import brief, differences
from rlmesh.results.intervals import Interval
from rlmesh.results.matching import Matched
from rlmesh.results.run import RunResult
from rlmesh.results.suite import SuiteResult
from rlmesh.results.text import aligned, printable

Comparable = RunResult | SuiteResult | str | os.PathLike[str]


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Comparison:
    """Of A with B. It prints as a sentence and its evidence."""

    metric: str
    """"success" or, where some episode has no verdict, "reward"."""
    a: float
    """A's rate or mean, over the episodes that were compared."""
    b: float
    counts: tuple[int, int]
    """How many episodes of A and of B those were."""
    difference: float
    """A's less B's."""
    interval: Interval
    p_value: float
    """For one task of a suite, after Holm's correction."""
    paired: bool
    level: float
    episodes_needed: int | None
    """About how many it would take to tell, for each task, if these do not."""
    notes: tuple[str, ...] = ()
    differences: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """The fields of the fingerprints, and of what was run and how, that differ."""
    tasks: dict[str, Comparison] = field(default_factory=dict)

    @property
    def verdict(self) -> Literal["better", "worse", "undecided"]:
        """Of A."""
        if not (self.p_value < 1 - self.level and self.difference):
            return "undecided"
        return "better" if self.difference > 0 else "worse"

    @property
    def sentence(self) -> str:
        low, high = map(self._gap, self.interval)
        unit = " points of success" if self.metric == "success" else " in mean reward"
        evidence = (
            f"{self._gap(self.difference)}{unit} ({self.level * 100:g}% interval {low} to {high}, "
            f"p = {self.p_value:.3g}, {'paired' if self.paired else 'unpaired'})"
        )
        if self.verdict != "undecided":
            return f"A is {self.verdict} than B: {evidence}."
        if self.episodes_needed is None:
            return f"These episodes do not tell A from B: {evidence}."
        size = "a difference of that size" if self.difference else "a difference of 5 points"
        return (
            f"Too few episodes to tell A from B: {evidence}. It would take about "
            f"{self.episodes_needed:,}{' a task' * bool(self.tasks)} to show {size}."
        )

    def _gap(self, gap: float) -> str:
        return f"{gap * 100:+.1f}" if self.metric == "success" else f"{gap:+.4g}"

    def _row(self, name: str) -> list[str]:
        sides = [
            f"{mean:.1%} of {count}" if self.metric == "success" else f"{mean:.6g} over {count}"
            for mean, count in zip((self.a, self.b), self.counts, strict=True)
        ]
        gap, interval = self._gap(self.difference), " to ".join(map(self._gap, self.interval))
        return [name, *sides, gap, interval, f"{self.p_value:.3g}", self.verdict]

    def table(self) -> list[list[str]]:
        head = ["", "A", "B", "A - B", f"{self.level * 100:g}% interval", "p", "A is"]
        rows = [task._row(name) for name, task in self.tasks.items()]
        return [head, *rows, self._row("mean over tasks" if rows else self.metric)]

    def remarks(self) -> list[str]:
        changes = self.differences.items()
        return [
            *(f"note: {note}" for note in self.notes),
            *(f"differs: {name} is {brief(a)} in A, {brief(b)} in B" for name, (a, b) in changes),
        ]

    def to_dict(self) -> dict[str, Any]:
        tasks = {name: task.to_dict() for name, task in self.tasks.items()}
        said = {"verdict": self.verdict, "sentence": self.sentence, "tasks": tasks}
        return dataclasses.asdict(self) | said

    def __str__(self) -> str:
        return "\n".join(
            [self.sentence, "", aligned(self.table()), *map(printable, self.remarks())]
        )

    __repr__ = __str__


def compare(
    a: Comparable,
    b: Comparable,
    *,
    level: float = 0.95,
    metric: Literal["success", "reward"] | None = None,
) -> Comparison:
    """Compare two runs or two suites, each a result or the folder where it was saved.

    Episodes are paired where their seed, trial and first observation agree, which takes far fewer
    of them to show a difference.
    """
    intervals.normal_quantile(level)
    first, second = _loaded(a), _loaded(b)
    if isinstance(first, RunResult) and isinstance(second, RunResult):
        return _of_runs(first, second, _metric([first, second], metric), level)[0]
    if isinstance(first, SuiteResult) and isinstance(second, SuiteResult):
        return _of_suites(first, second, level, metric)
    raise ValueError("one is a suite and the other a single run; pick that task from the suite")


def _loaded(side: Comparable) -> RunResult | SuiteResult:
    from rlmesh.results.store import load

    return side if isinstance(side, RunResult | SuiteResult) else load(side)


def _metric(results: list[RunResult], asked: str | None) -> str:
    if asked not in (None, "success", "reward"):
        raise ValueError(f'metric must be "success", "reward" or None, got {asked!r}')
    if not all(result.scored for result in results):
        raise ValueError("a run with no scored episode cannot be compared")
    if asked != "reward" and all(result.success_rate is not None for result in results):
        return "success"
    if asked == "success":
        raise ValueError("success cannot be compared, as some episodes have no success flag")
    if not all(math.isfinite(result.mean_reward) for result in results):
        raise ValueError("rewards cannot be compared, as some are not finite")
    return "reward"


def _changes(a: RunResult, b: RunResult) -> dict[str, tuple[Any, Any]]:
    known = a.identity.keys() & b.identity.keys() - {"adapter"}
    one, other = (
        {name: run.identity[name] for name in sorted(known)} | {"success_rule": run.success_rule}
        for run in (a, b)
    )
    software = differences(a.fingerprint, b.fingerprint, shared_only=True, path="fingerprint")
    return {name: (old, new) for name, old, new in (*differences(one, other), *software)}


def _of_runs(a: RunResult, b: RunResult, metric: str, level: float) -> tuple[Comparison, Matched]:
    matched = matching.match(a, b, metric)
    judge = matching.judge_successes if metric == "success" else matching.judge_rewards
    interval, p_value = judge(matched, level)
    notes = [matched.note] if matched.note else []
    for name, side in (("A", a), ("B", b)):
        caveats = {
            f"{name} has {side.num_errors} episodes with errors, left out here": side.num_errors,
            f"{name} is unfinished, by {side.num_missing} episodes": side.num_missing,
            f"{name} could stop early, so p and the interval are approximate": side.until_width,
            f"{name} has episodes with no success flag": metric == "reward"
            and side.success_rate is None,
        }
        notes += [caveat for caveat, applies in caveats.items() if applies]
    comparison = Comparison(
        metric=metric,
        a=float(np.mean(matched.a)),
        b=float(np.mean(matched.b)),
        counts=(len(matched.a), len(matched.b)),
        difference=matched.difference,
        interval=interval,
        p_value=p_value,
        paired=matched.paired,
        level=level,
        episodes_needed=matching.episodes_needed([matched], level, rates=metric == "success"),
        notes=tuple(notes),
        differences=_changes(a, b),
    )
    return comparison, matched


def _overall(all_matched: list[Matched], metric: str, level: float) -> tuple[Interval, float]:
    """A bootstrap stratified by task. Equal numbers of pairs allow the exact test."""
    count = len(all_matched)
    if metric == "success":
        strata = [stratum for one in all_matched for stratum in one.strata()]
        low, high = (draws / count for draws in intervals.count_draws(strata, count))
    else:
        signed = [
            sample
            for one in all_matched
            for sample in ([(one.gaps, 1)] if one.paired else [(one.a, 1), (one.b, -1)])
        ]
        if min(len(sample) for sample, _ in signed) < 2:
            return (-math.inf, math.inf), 1.0
        weights = [sign / count for _, sign in signed]
        low = high = intervals.mean_draws([sample for sample, _ in signed], weights, level)
    tail = min(np.count_nonzero(low <= 0), np.count_nonzero(high >= 0))
    p_value = min(1.0, 2 * (int(tail) + 1) / (len(low) + 1))
    if metric == "reward" and not np.ptp(low) > 1e-12 * abs(low[0]):  # as for one task
        p_value = matching.mcnemar([float(np.sign(x.difference)) for x in all_matched for _ in x.a])
    alike = {(one.paired, len(one.a)) for one in all_matched} == {(True, len(all_matched[0].a))}
    if alike and metric == "success":
        p_value = matching.mcnemar([gap for one in all_matched for gap in one.gaps])
    return intervals.middle(low, high, level), p_value


def _of_suites(a: SuiteResult, b: SuiteResult, level: float, asked: str | None) -> Comparison:
    for label, side, other in (("A", a, b), ("B", b, a)):
        if lost := [
            name
            for name in other
            if name in side and side[name].num_errors and not side[name].scored
        ]:
            raise ValueError(
                f"every episode of {lost[0]!r} has an error in {label}, and leaving that task out "
                "would flatter it; resume the run, which plays them again"
            )
    names = [name for name in a if name in b and a[name].scored and b[name].scored]
    if not names:
        raise ValueError("the suites have no task in common that both have played")
    metric = _metric([side[name] for side in (a, b) for name in names], asked)
    compared = [_of_runs(a[name], b[name], metric, level) for name in names]
    tasks, all_matched = [one for one, _ in compared], [matched for _, matched in compared]
    corrected = intervals.holm([task.p_value for task in tasks])
    tasks = [dataclasses.replace(t, p_value=p) for t, p in zip(tasks, corrected, strict=True)]
    notes = ["each task's p has Holm's correction, and its interval has not"]
    notes += [f"{name}: {note}" for name, t in zip(names, tasks, strict=True) for note in t.notes]
    if others := [name for name in {**a, **b} if name not in names]:
        notes.append(f"left out, as only one side has played them: {', '.join(others)}")
    interval, p_value = _overall(all_matched, metric, level)
    return Comparison(
        metric=metric,
        a=float(np.mean([task.a for task in tasks])),
        b=float(np.mean([task.b for task in tasks])),
        counts=(sum(task.counts[0] for task in tasks), sum(task.counts[1] for task in tasks)),
        difference=matching.mean_difference(all_matched),
        interval=interval,
        p_value=p_value,
        paired=all(task.paired for task in tasks),
        level=level,
        episodes_needed=matching.episodes_needed(all_matched, level, rates=metric == "success"),
        notes=tuple(notes),
        differences={name: pair for task in tasks for name, pair in task.differences.items()},
        tasks=dict(zip(names, tasks, strict=True)),
    )
