"""The progress bar of a run or a suite."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rlmesh._watch.hooks import RunContext, RunHooks
from rlmesh.results import EpisodeResult, RunResult


def progress_hooks(wanted: bool | None, counts: Callable[[], Sequence[int]]) -> list[RunHooks]:
    """Make the hooks of one bar, if a bar is wanted.

    `counts` gives each task's number of episodes, which a served benchmark tells only as it starts.
    """
    if wanted is None:
        in_notebook = "ipykernel" in sys.modules
        wanted = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
    return [_ProgressBar(counts)] if wanted else []


class _ProgressBar(RunHooks):
    """Counts episodes, successes and errors on a tqdm bar, which opens with the first task."""

    needed_roles = ()

    def __init__(self, counts: Callable[[], Sequence[int]]) -> None:
        self._counts, self._tasks_left = counts, len(counts())
        self._scored = self._succeeded = self._errors = 0
        self._bar: Any = None

    def on_run_start(self, context: RunContext | None) -> None:
        from tqdm import tqdm

        total = sum(self._counts())
        if self._bar is None:
            # tqdm's monitor is a thread that would outlive the run.
            kind = type("Bar", (tqdm,), {"monitor_interval": 0})
            self._bar = kind(total=total, unit="episode", miniters=1, dynamic_ncols=True)
        self._bar.total = total

    def _count(self, result: EpisodeResult) -> None:
        self._scored += result.success is not None
        self._succeeded += bool(result.success)
        self._errors += result.error is not None

    def _show_counts(self) -> None:
        parts = [f"success {self._succeeded}/{self._scored}"] * bool(self._scored)
        parts += [f"errors {self._errors}"] * bool(self._errors)
        self._bar.set_postfix_str(", ".join(parts), refresh=False)

    def _on_resume(self, saved: Iterable[EpisodeResult]) -> None:
        self.on_run_start(None)
        for result in saved:
            self._count(result)
            self._bar.n = self._bar.last_print_n = self._bar.n + 1  # so the rate leaves them out
            self._bar.initial += 1
        self._show_counts()

    def on_episode_end(self, result: EpisodeResult) -> None:
        self._count(result)
        self._show_counts()
        self._bar.update()

    def on_run_end(self, result: RunResult) -> None:
        self._tasks_left -= 1
        if self._bar is not None and not self._tasks_left:
            self._bar.close()
