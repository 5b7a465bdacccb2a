"""The outcome of a run, with the advisories that its user should know of, and how it is shown."""

from __future__ import annotations

import dataclasses
import operator
import os
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlmesh._secrets import redact
from rlmesh.results import intervals
from rlmesh.results.episode import EpisodeResult, distinct
from rlmesh.results.files import write_atomically
from rlmesh.results.intervals import Interval
from rlmesh.results.telemetry import TelemetryRow, format_rows
from rlmesh.results.text import csv_text, html_table, percent_range, printable

_MAX_ADVISORIES = 200  # infos with ever new keys must not grow this without end
_COLUMNS = tuple(column.name for column in dataclasses.fields(EpisodeResult))
_TABLE_COLUMNS = ("index", "seed", "steps", "reward", "terminated", "truncated", "success")
_TABLE_ROWS = 20
_row_of = operator.attrgetter(*_COLUMNS)


class RunAdvisory(str):
    """Something about a run that its user should know, with a `severity` of "caution" or "info"."""

    severity = "caution"

    @property
    def message(self) -> str:
        return str(self)


class Advisories:
    """Collects a run's advisories, each kind once, with any secrets redacted."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, RunAdvisory] = {}

    def __iter__(self) -> Iterator[RunAdvisory]:
        return iter(list(self._seen.values()))

    def __len__(self) -> int:
        return len(self._seen)

    def add(self, message: str, *, once: Hashable = None, severity: str = "caution") -> bool:
        """Keep an advisory if it is the first of its kind, and return whether it is.

        Its kind is `once`, or else the message.
        """
        key = once or message
        if key in self._seen or len(self._seen) >= _MAX_ADVISORIES:
            return False
        self._seen[key] = RunAdvisory(redact(message))
        self._seen[key].severity = severity
        return True

    def report(self, severity: str, message: str) -> None:
        """Keep an advisory that comes with its severity. A "warning" is also issued as one."""
        if severity == "warning":
            self.warn(message)
        else:
            self.add(message, severity=severity)

    def warn(self, message: str, *, once: Hashable = None) -> None:
        """Keep a caution and, if it is the first of its kind, issue it as a Python warning."""
        if self.add(message, once=once):
            warnings.warn(redact(message), stacklevel=2)


@dataclass(frozen=True, slots=True, repr=False)
class RunResult:
    """The finished episodes of a run, in order of index.

    Rates, means and intervals are over the episodes that have no `error`. In intervals,
    those that began alike count once, unless some of them ended differently.
    """

    episodes: tuple[EpisodeResult, ...] = ()
    telemetry: tuple[TelemetryRow, ...] = ()
    advisories: tuple[RunAdvisory, ...] = ()
    """What could make these numbers mean something else than they seem to."""
    success_rule: str = "final"
    """"final", "any", or the name of the function that judged the episodes."""
    success_rule_declared: bool = True
    """False if nobody chose the rule and it is merely the default."""
    num_missing: int = 0
    """How many more episodes the run was to play, if it has failed or is still going."""
    until_width: float | None = None
    """Set if the run could stop early, which makes its interval a confidence sequence's."""
    identity: dict[str, Any] = field(default_factory=dict, compare=False)
    """What was evaluated on what, and how. Empty unless the run was saved or fingerprinted."""
    fingerprint: dict[str, Any] = field(default_factory=dict, compare=False)
    """The software that the env, the model and the run's driver each ran on."""
    execution_horizon: int | None = None
    """How many actions of each chunk were played. None unless the model predicts chunks."""
    shares: int = field(default=1, compare=False)
    """If the lanes were not known to be alike, episode i was played on lane i mod this."""
    overruled: tuple[str, ...] = ()
    """The refusals to resume that `force_resume` overruled. Its episodes may be of two models."""

    @staticmethod
    def load(out: str | os.PathLike[str]) -> RunResult:
        """Read a saved run, finished or not."""
        from rlmesh.results import store  # a run that is not saved never imports msgspec

        folder = Path(out).expanduser()
        if (folder / store.SUITE).is_file():
            raise ValueError(
                f"{folder} holds a suite; use SuiteResult.load, or name one task's folder"
            )
        if not (folder / store.HEADER).is_file():
            raise FileNotFoundError(f"{folder} is not a saved run: it has no {store.HEADER}")
        header = store.read_document(folder / store.HEADER, store.Header)
        episodes, _ = store.read_journal(folder / store.JOURNAL)
        planned = header.stopped_at or header.planned
        identity = redact(header.identity)  # a run that an earlier version saved may hold secrets
        counted = tuple(
            dataclasses.replace(one, error=redact(one.error)) if one.error else one
            for index, one in sorted(episodes.items())
            if index < planned
        )
        advisories = Advisories()
        for severity, message in header.advisories:
            advisories.add(message, severity=severity)
        return RunResult(
            counted,
            tuple(header.telemetry),
            tuple(advisories),
            success_rule=header.identity["success_rule"],
            success_rule_declared=header.success_rule_declared,
            num_missing=planned - len(counted),
            until_width=header.until_width,
            identity=identity,
            fingerprint=header.fingerprint,
            execution_horizon=header.execution_horizon,
            shares=header.shares,
            overruled=tuple(header.overruled),
        )

    @property
    def num_episodes(self) -> int:
        return len(self.episodes)

    @property
    def scored(self) -> list[EpisodeResult]:
        """The episodes that have no error."""
        return [episode for episode in self.episodes if episode.error is None]

    @property
    def num_errors(self) -> int:
        return len(self.episodes) - len(self.scored)

    @property
    def num_distinct(self) -> int:
        """How many of the scored episodes count in intervals and tests."""
        return len(distinct(self.scored))

    @property
    def total_steps(self) -> int:
        return sum(episode.steps for episode in self.episodes)

    @property
    def mean_reward(self) -> float | None:
        """The mean over the scored episodes, or None if there are none."""
        scored = self.scored
        return sum(episode.reward for episode in scored) / len(scored) if scored else None

    @property
    def mean_extras(self) -> dict[str, float]:
        """The mean of each of a benchmark's own columns that is always a number."""
        rows = [episode.extras or {} for episode in self.scored]
        columns = {name: [row.get(name) for row in rows] for name in (rows[0] if rows else ())}
        return {
            name: sum(values) / len(rows)  # type: ignore[arg-type]
            for name, values in columns.items()
            if all(isinstance(value, int | float) for value in values)
        }

    @property
    def num_successes(self) -> int | None:
        """How many episodes succeeded. None if none is scored, or if any has no verdict."""
        return self._count("success")

    @property
    def success_rate(self) -> float | None:
        return None if (count := self.num_successes) is None else count / len(self.scored)

    @property
    def success_rate_if_errors_failed(self) -> float | None:
        count = self.num_successes if self.scored or not self.episodes else 0
        return None if count is None else count / len(self.episodes)

    @property
    def success_is_ambiguous(self) -> bool:
        """Whether the rate depends on a choice of rule that nobody made."""
        return not self.success_rule_declared and any(
            episode.success_any != episode.success_final for episode in self.scored
        )

    def success_interval(self, level: float = 0.95) -> Interval | None:
        """The interval for `success_rate`, or None if there is no rate.

        It is Wilson's or, after `until_width`, one that allows for stopping early.
        """
        return None if self.num_successes is None else self._interval("success", self.scored, level)

    def reward_interval(self, level: float = 0.95) -> Interval | None:
        """The interval for `mean_reward`, or None. It stays within the range of the rewards."""
        return interval_over_tasks([self], "reward", level) if self.scored else None

    def format_telemetry(self) -> str:
        return format_rows(self.telemetry)

    def to_dict(self) -> dict[str, Any]:
        """The result as plain data, with the figures of the summary."""
        interval = self.success_interval()
        return {
            "episodes": [dict(zip(_COLUMNS, _row_of(one), strict=True)) for one in self.episodes],
            "mean_reward": self.mean_reward,
            "mean_extras": self.mean_extras,
            "success_rate": self.success_rate,
            "success_interval": interval and list(interval),
            "success_rule": self.success_rule,
            "num_errors": self.num_errors,
            "success_rate_if_errors_failed": self.success_rate_if_errors_failed,
            "num_missing": self.num_missing,
            "num_distinct": self.num_distinct,
            "execution_horizon": self.execution_horizon,
            "overruled": list(self.overruled),
            "advisories": list(map(str, self.advisories)),
            "identity": self.identity,
            "fingerprint": self.fingerprint,
        }

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write a CSV file with a row for each episode."""
        write_atomically(path, csv_text([_COLUMNS, *map(_row_of, self.episodes)]))

    def _count(self, flag: str) -> int | None:
        """How many scored episodes have this flag set. None if any lacks it, or none is scored."""
        flags = [getattr(episode, flag) for episode in self.scored]
        return None if not flags or None in flags else sum(flags)

    def _interval(
        self, flag: str, episodes: Sequence[EpisodeResult], level: float = 0.95
    ) -> Interval:
        """An interval for this flag's rate that holds whether or not repeats are counted."""
        method = intervals.wilson if self.until_width is None else intervals.sequence
        return intervals.hull(
            method(sum(bool(getattr(one, flag)) for one in counted), len(counted), level)
            for counted in (episodes, distinct(episodes))
        )

    def _rate_text(self, flag: str, rule: str, episodes: Sequence[EpisodeResult]) -> str:
        total = len(episodes)
        if (count := self._count(flag)) is not None:
            interval = percent_range(self._interval(flag, episodes))
            return f"{count / total:.1%} ({count}/{total}, rule: {rule}), 95% interval {interval}"
        if not total and self.episodes:
            return "unknown (every episode has an error)"
        missing = sum(getattr(episode, flag) is None for episode in self.scored)
        return f"unknown (no success flag in {missing} of {total} episodes)"

    def remarks(self) -> list[tuple[str, str]]:
        """What a reader of its figures must also know, each with its label."""
        lines, scored, counted = [], len(self.scored), self.num_distinct
        if counted < scored:
            once = "those that began and ended alike count once in intervals and tests"
            lines.append(("repeats", f"{scored} episodes, {counted} distinct; {once}"))
        if self.until_width and not self.num_missing and (interval := self.success_interval()):
            unmet = f"the interval is still wider than until_width={self.until_width:g}"
            lines += [("width", unmet)] * (interval[1] - interval[0] > self.until_width)
        if self.execution_horizon is not None:
            lines.append(("chunks", f"execution horizon {self.execution_horizon}"))
        if self.overruled:
            lines.append(("caution", forced_resume(self.overruled)))
        return lines + [("caution", note) for note in self.advisories if note.severity != "info"]

    def summary(self) -> list[tuple[str, str]]:
        """The lines that it prints as, each with its label."""
        scored, errors = self.scored, self.num_errors
        lines = [
            ("episodes", f"{self.num_episodes} ({self.total_steps} steps)"),
            ("mean reward", f"{self.mean_reward:.6g}" if scored else "unknown"),
            *(("mean", f"{name} {mean:.6g}") for name, mean in self.mean_extras.items()),
            ("success", self._rate_text("success", self.success_rule, scored)),
        ]
        if self.success_is_ambiguous:
            lines.append(("", self._rate_text("success_any", "any", scored)))
        if first := next((one for one in self.episodes if one.error is not None), None):
            lines.append(
                ("errors", f"{errors}, left out above; episode {first.index}: {first.error}")
            )
            if self.num_successes is not None:
                rate = self._rate_text("success", self.success_rule, self.episodes)
                lines.append(("", f"if they had all failed: {rate}"))
        if self.num_missing:
            lines.append(("unfinished", f"{self.num_missing} more episodes were to be played"))
        return lines + self.remarks()

    def __str__(self) -> str:
        return "\n".join(f"{name:13}{printable(text)}" for name, text in self.summary())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        columns = _TABLE_COLUMNS + ("error",) * bool(self.num_errors)
        rows = map(operator.attrgetter(*columns), self.episodes[:_TABLE_ROWS])
        hidden = self.num_episodes - _TABLE_ROWS
        more = f"<p>and {hidden} more</p>" if hidden > 0 else ""
        return html_table(self.summary(), headed=False) + html_table([columns, *rows]) + more


def forced_resume(overruled: Sequence[str]) -> str:
    """The caution for a run that was resumed in spite of these refusals."""
    refusals = "; ".join(overruled)
    return f"the resume was forced, so the episodes may be of two models or envs: {refusals}"


def interval_over_tasks(runs: Sequence[RunResult], metric: str, level: float) -> Interval:
    """The interval for the mean over the runs of their mean "success" or "reward".

    It is from the distinct episodes, and holds the one from all episodes too, since that is where
    the mean itself lies when some starts come up more often than others.
    """
    every = [run.scored for run in runs]
    counted = [distinct(episodes) for episodes in every]
    return intervals.hull(
        intervals.mean_interval(
            [Counter(float(getattr(one, metric)) for one in episodes) for episodes in tasks],
            level,
            rates=metric == "success",
        )
        for tasks in ([every] if counted == every else [every, counted])
    )
