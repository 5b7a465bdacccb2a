"""Whether one run, or one suite, did better than another."""

from __future__ import annotations

import dataclasses
import math
import os
from dataclasses import dataclass, field
from typing import Any, Literal

from rlmesh._identity.provenance import brief, differences, software_differences
from rlmesh.results import intervals, matching, verdicts
from rlmesh.results.intervals import Interval, mean_of
from rlmesh.results.matching import Matched
from rlmesh.results.run import RunResult, forced_resume
from rlmesh.results.suite import SuiteResult, load
from rlmesh.results.text import aligned, printable

Comparable = RunResult | SuiteResult | str | os.PathLike[str]


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Comparison:
    """How A, a run or a suite, compares with B. It prints as a sentence and its evidence."""

    metric: str
    """What was compared: "success" or, where some episode has no verdict, "reward"."""
    a: float
    """A's rate or mean, over the episodes that were compared."""
    b: float
    counts: tuple[int, int]
    """How many episodes of A and of B those were."""
    difference: float
    """A's rate or mean less B's."""
    interval: Interval
    """The interval for the difference.

    It allows for every way that errored, cut-short and unplayed episodes could have ended.
    """
    p_value: float
    """The largest for any of those ways. For one task of a suite, it has Holm's correction."""
    paired: bool
    level: float
    episodes_needed: int | None
    """About how many distinct episodes a task it would take to tell, if these do not."""
    depends_on: int = 0
    """How many episodes with no ending of their own stand in the way of a verdict."""
    notes: tuple[str, ...] = ()
    differences: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """The fields of the fingerprints, and of what was run and how, that differ."""
    tasks: dict[str, Comparison] = field(default_factory=dict)

    @property
    def verdict(self) -> Literal["better", "worse", "undecided"]:
        """Whether A is better or worse than B, if the episodes show it."""
        if not (self.p_value < 1 - self.level and self.difference):
            return "undecided"
        return "better" if self.difference > 0 else "worse"

    @property
    def _evidence(self) -> str:
        low, high = map(self._gap, self.interval)
        unit = " points of success" if self.metric == "success" else " in mean reward"
        return (
            f"{self._gap(self.difference)}{unit} ({self.level * 100:g}% interval {low} to {high}, "
            f"p = {self.p_value:.3g}, {'paired' if self.paired else 'unpaired'})"
        )

    @property
    def sentence(self) -> str:
        """The verdict and its evidence, in words."""
        evidence = self._evidence
        if self.verdict != "undecided":
            return f"A is {self.verdict} than B: {evidence}."
        if self.depends_on:
            return (
                f"There is no verdict, as it depends on how {self.depends_on:,} errored, cut-short "
                f"or unplayed episodes would have ended: {evidence}. Resume to play them."
            )
        if self.episodes_needed is None:
            return f"These episodes do not tell A from B: {evidence}."
        size = "a difference of that size" if self.difference else "a difference of 5 points"
        return (
            f"Too few episodes to tell A from B: {evidence}. It would take about "
            f"{self.episodes_needed:,} distinct ones{' a task' * bool(self.tasks)} to show {size}."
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
        """A heading, a row for each task of a suite, and a row for the whole."""
        head = ["", "A", "B", "A - B", f"{self.level * 100:g}% interval", "p", "A is"]
        rows = [task._row(name) for name, task in self.tasks.items()]
        return [head, *rows, self._row("mean over tasks" if rows else self.metric)]

    def remarks(self) -> list[str]:
        """The lines that follow the table: the notes, and what differs between the runs."""
        changes = self.differences.items()
        return [
            *(f"note: {note}" for note in self.notes),
            *(f"differs: {name} is {brief(a)} in A, {brief(b)} in B" for name, (a, b) in changes),
        ]

    def to_dict(self) -> dict[str, Any]:
        tasks = {name: task.to_dict() for name, task in self.tasks.items()}
        said = {"verdict": self.verdict, "sentence": self.sentence, "tasks": tasks}
        return dataclasses.asdict(dataclasses.replace(self, tasks={})) | said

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

    Episodes are paired where the env was given the same and showed the same, which takes far fewer
    of them to show a difference. There is a verdict only if it holds however the errored, cut-short
    and unplayed episodes would have ended.
    """
    intervals.normal_quantile(level)
    first, second = _loaded(a), _loaded(b)
    if isinstance(first, RunResult) and isinstance(second, RunResult):
        return _compare_runs(first, second, _choose_metric([first, second], metric), level)[0]
    if isinstance(first, SuiteResult) and isinstance(second, SuiteResult):
        return _compare_suites(first, second, level, metric)
    raise ValueError("one is a suite and the other a single run; pick that task from the suite")


def _loaded(side: Comparable) -> RunResult | SuiteResult:
    return side if isinstance(side, RunResult | SuiteResult) else load(side)


def _choose_metric(results: list[RunResult], asked: str | None) -> str:
    if asked not in (None, "success", "reward"):
        raise ValueError(f'metric must be "success", "reward" or None, got {asked!r}')
    if not all(result.scored for result in results):
        raise ValueError("a run with no scored episode cannot be compared")
    if asked != "reward" and all(result.success_rate is not None for result in results):
        return "success"
    if asked == "success":
        raise ValueError("success cannot be compared, as some episodes have no success flag")
    if not all(math.isfinite(one.reward) for result in results for one in result.scored):
        raise ValueError("rewards cannot be compared, as some are not finite")
    return "reward"


def _changes(a: RunResult, b: RunResult) -> dict[str, tuple[Any, Any]]:
    """The fields of the identities and fingerprints that differ, each with its two values."""
    known = a.identity.keys() & b.identity.keys() - {"adapter"}
    one, other = (
        {name: run.identity[name] for name in sorted(known)} | {"success_rule": run.success_rule}
        for run in (a, b)
    )
    software = software_differences(a.fingerprint, b.fingerprint, "fingerprint")
    return {name: (old, new) for name, old, new in (*differences(one, other), *software)}


def _notes(name: str, run: RunResult, metric: str) -> list[str]:
    """What a reader of the comparison must know about one side, whose `name` is A or B."""
    scored, counted = len(run.scored), run.num_distinct
    cut = sum(episode.cut_short for episode in run.episodes)
    notes = {
        f"{name} has {run.num_errors} episodes with errors, left out of its figure": run.num_errors,
        f"{name} has {cut} episodes that were cut short": cut,
        f"{name} is unfinished, by {run.num_missing} episodes": run.num_missing,
        f"{name} has {scored} episodes, {counted} distinct": counted < scored,
        f"{name} could stop early, so p and the interval are approximate": run.until_width,
        f"{name} has episodes with no success flag": metric == "reward"
        and run.success_rate is None,
        f"in {name}, {forced_resume(run.overruled)}": run.overruled,
    }
    return [note for note, applies in notes.items() if applies]


def _figures(tasks: list[Matched], metric: str, level: float) -> Comparison:
    """A comparison with its figures, but without the notes on where they came from."""
    found = verdicts.judge(tasks, metric, level)
    seen = found.seen
    comparison = Comparison(
        metric=metric,
        a=math.fsum(mean_of(task.a) for task in seen) / len(seen),
        b=math.fsum(mean_of(task.b) for task in seen) / len(seen),
        counts=(sum(task.a.total() for task in seen), sum(task.b.total() for task in seen)),
        difference=verdicts.mean_difference(seen),
        interval=found.interval,
        p_value=found.p_value,
        paired=all(task.gaps is not None for task in seen),
        level=level,
        episodes_needed=found.episodes_needed,
        depends_on=found.depends_on,
    )
    if not found.depends_on:
        return comparison
    alone = dataclasses.replace(comparison, interval=found.alone[0], p_value=found.alone[1])
    note = f"the scored episodes alone, which may flatter either side, give {alone._evidence}"
    return dataclasses.replace(comparison, notes=(note,))


def _compare_runs(
    a: RunResult, b: RunResult, metric: str, level: float
) -> tuple[Comparison, Matched]:
    matched = matching.match(a, b)
    judged = _figures([matched], metric, level)
    notes = [matched.note] if matched.note else []
    notes += [*_notes("A", a, metric), *_notes("B", b, metric), *judged.notes]
    return dataclasses.replace(judged, notes=tuple(notes), differences=_changes(a, b)), matched


def _compare_suites(a: SuiteResult, b: SuiteResult, level: float, asked: str | None) -> Comparison:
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
    shared = [side[name] for name in a if name in b for side in (a, b)]
    metric = _choose_metric([run for run in shared if run.scored], asked)
    compared = [_compare_runs(a[name], b[name], metric, level) for name in names]
    tasks, all_matched = [one for one, _ in compared], [matched for _, matched in compared]
    corrected = intervals.holm([task.p_value for task in tasks])
    tasks = [dataclasses.replace(t, p_value=p) for t, p in zip(tasks, corrected, strict=True)]
    notes = ["each task's p has Holm's correction, and its interval has not"]
    notes += [f"{name}: {note}" for name, t in zip(names, tasks, strict=True) for note in t.notes]
    unplayed = [
        name
        for name in a
        if name in b
        and not (a[name].scored and b[name].scored)
        and all(side[name].episodes or side[name].num_missing for side in (a, b))
    ]
    if unplayed:
        notes.append(f"not in the figures, as a side has yet to play them: {', '.join(unplayed)}")
    known = {*names, *unplayed}
    if others := [name for name in {**a, **b} if name not in known]:
        notes.append(f"left out, as only one side has them: {', '.join(others)}")
    all_matched += [matching.match(a[name], b[name]) for name in unplayed]
    overall = _figures(all_matched, metric, level)
    return dataclasses.replace(
        overall,
        notes=(*notes, *overall.notes),
        differences={name: pair for task in tasks for name, pair in task.differences.items()},
        tasks=dict(zip(names, tasks, strict=True)),
    )
