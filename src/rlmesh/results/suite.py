"""The outcome of a suite: a run for each task, and what they come to together."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlmesh.results import text
from rlmesh.results.intervals import Interval
from rlmesh.results.run import RunResult, interval_over_tasks


class SuiteResult(Mapping[str, RunResult]):
    """Each task's result, by name. In the overall figures, every task weighs the same."""

    def __init__(self, results: Mapping[str, RunResult]) -> None:
        self._results = dict(results)

    @staticmethod
    def load(out: str | os.PathLike[str]) -> SuiteResult:
        """Read a saved suite, finished or not."""
        from rlmesh.results import store  # a run that is not saved never imports msgspec

        def load_task(folder: Path, planned: int) -> RunResult:
            has_begun = (folder / store.HEADER).exists()
            return RunResult.load(folder) if has_begun else RunResult(num_missing=planned)

        return SuiteResult(
            {name: load_task(*task) for name, task in store.task_folders(out).items()}
        )

    def __getitem__(self, task: str) -> RunResult:
        return self._results[task]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def num_episodes(self) -> int:
        return sum(result.num_episodes for result in self.values())

    @property
    def num_errors(self) -> int:
        return sum(result.num_errors for result in self.values())

    @property
    def num_missing(self) -> int:
        return sum(result.num_missing for result in self.values())

    @property
    def mean_reward(self) -> float | None:
        """The mean over tasks. It is None unless every task has a scored episode."""
        return self._mean([run.mean_reward if run.scored else None for run in self.values()])

    @property
    def mean_extras(self) -> dict[str, float]:
        """The mean over tasks of each of a benchmark's own columns that every task has."""
        own = [run.mean_extras for run in self.values()]
        means = {
            name: self._mean([one.get(name) for one in own]) for one in own[:1] for name in one
        }
        return {name: mean for name, mean in means.items() if mean is not None}

    @property
    def groups(self) -> dict[str, SuiteResult]:
        """The suites within this one, if it has several and its tasks are named "suite/task"."""
        found: dict[str, dict[str, RunResult]] = {}
        for name, run in self.items():
            found.setdefault(name.rpartition("/")[0], {})[name] = run
        if "" in found or len(found) < 2 or min(map(len, found.values())) < 2:
            return {}
        return {name: SuiteResult(runs) for name, runs in found.items()}

    @property
    def success_rate(self) -> float | None:
        """The mean over tasks. It is None unless every task has a rate."""
        return self._mean([result.success_rate for result in self.values()])

    @property
    def success_rate_if_errors_failed(self) -> float | None:
        return self._mean([result.success_rate_if_errors_failed for result in self.values()])

    @staticmethod
    def _mean(figures: list[float | None]) -> float | None:
        known = [figure for figure in figures if figure is not None]
        return math.fsum(known) / len(known) if known and len(known) == len(figures) else None

    def success_interval(self, level: float = 0.95) -> Interval | None:
        """The interval for `success_rate`. It is about these tasks, not others like them."""
        if self.success_rate is None:
            return None
        if any(result.until_width for result in self.values()):  # all of which hold at once
            each = 1 - (1 - level) / len(self)
            lows, highs = zip(
                *(run.success_interval(each) or () for run in self.values()), strict=True
            )
            return math.fsum(lows) / len(self), math.fsum(highs) / len(self)
        return interval_over_tasks(list(self.values()), "success", level)

    def reward_interval(self, level: float = 0.95) -> Interval | None:
        if self.mean_reward is None:
            return None
        return interval_over_tasks(list(self.values()), "reward", level)

    def table(self) -> list[list[str]]:
        """A heading, a row for each task and each group, and one for the mean over tasks."""
        errors, missing, extras = bool(self.num_errors), bool(self.num_missing), self.mean_extras

        def share(rate: float | None) -> str:
            return "n/a" if rate is None else f"{rate:.1%}"

        def row(name: str, whole: RunResult | SuiteResult, runs: list[RunResult]) -> list[str]:
            interval, scored = whole.success_interval(), sum(len(run.scored) for run in runs)
            won = f"{sum(run.num_successes or 0 for run in runs)}/" if interval else ""
            reward = whole.mean_reward if scored else None
            cells = [name, share(whole.success_rate), f"{won}{scored}"]
            cells.append(text.percent_range(interval) if interval else "n/a")
            cells.append("n/a" if reward is None else f"{reward:.6g}")
            cells += [f"{whole.mean_extras[column]:.6g}" for column in extras]
            if errors:
                cells += [str(whole.num_errors), share(whole.success_rate_if_errors_failed)]
            return cells + [str(whole.num_missing)] * missing

        head = ["task", "success", "episodes", "95% interval", "mean reward"]
        head += [f"mean {name}" for name in extras]
        head += ["errors", "if they failed"] * errors
        head += ["not played"] * missing
        rows = [row(name, result, [result]) for name, result in self.items()]
        rows += [
            row(f"mean over {k}", part, list(part.values())) for k, part in self.groups.items()
        ]
        return [head, *rows, row("mean over tasks", self, list(self.values()))]

    def notes(self) -> list[str]:
        """The success rules, and the runs' remarks. Each names its tasks, unless it is of all."""
        tasks: dict[str, list[str]] = {}
        for name, result in self.items():
            rule = [f"success rule: {result.success_rule}"] * (result.success_rate is not None)
            for note in rule + [f"{label}: {remark}" for label, remark in result.remarks()]:
                tasks.setdefault(note, []).append(name)
        return [
            note if len(names) == len(self) else f"{note} ({', '.join(names)})"
            for note, names in tasks.items()
        ]

    def to_markdown(self) -> str:
        notes = map(text.markdown_text, self.notes())
        return "\n\n".join([text.markdown(self.table()), *notes]) + "\n"

    def to_latex(self) -> str:
        notes = (f"% {text.printable(note)}" for note in self.notes())
        return "\n".join([*notes, text.latex(self.table())]) + "\n"

    def to_dict(self) -> dict[str, Any]:
        interval = self.success_interval()
        return {
            "tasks": {name: result.to_dict() for name, result in self.items()},
            "mean_reward": self.mean_reward,
            "mean_extras": self.mean_extras,
            "success_rate": self.success_rate,
            "success_interval": interval and list(interval),
            "num_errors": self.num_errors,
            "num_missing": self.num_missing,
            "overruled": {name: list(run.overruled) for name, run in self.items() if run.overruled},
        }

    def __str__(self) -> str:
        return "\n".join([text.aligned(self.table()), *map(text.printable, self.notes())])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        notes = [[note] for note in self.notes()]
        return text.html_table(self.table()) + text.html_table(notes, headed=False)


def load(out: str | os.PathLike[str]) -> RunResult | SuiteResult:
    """Read whichever of a run and a suite is saved in that folder."""
    from rlmesh.results import store

    is_suite = (Path(out).expanduser() / store.SUITE).is_file()
    return SuiteResult.load(out) if is_suite else RunResult.load(out)
