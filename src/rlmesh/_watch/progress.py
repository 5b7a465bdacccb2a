"""The progress bar."""

from __future__ import annotations

import sys
from typing import Any

from rlmesh._run.hooks import RunContext, RunHooks
from rlmesh.results import EpisodeResult, RunResult


def progress_hooks(wanted: bool | None, episodes: int) -> list[RunHooks]:
    if wanted is None:
        in_notebook = "ipykernel" in sys.modules
        wanted = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
    return [_Progress(episodes)] if wanted else []


class _Progress(RunHooks):
    def __init__(self, episodes: int) -> None:
        self._episodes, self._judged, self._succeeded = episodes, 0, 0
        self._bar: Any = None

    def on_run_start(self, context: RunContext) -> None:
        from tqdm import tqdm

        # tqdm's monitor is a thread that would outlive the run.
        bar_type = type("Bar", (tqdm,), {"monitor_interval": 0})
        self._bar = bar_type(total=self._episodes, unit="episode", miniters=1, dynamic_ncols=True)

    def on_episode_end(self, result: EpisodeResult) -> None:
        if result.success is not None:
            self._judged += 1
            self._succeeded += result.success
            self._bar.set_postfix_str(f"success {self._succeeded}/{self._judged}", refresh=False)
        self._bar.update()

    def on_run_end(self, result: RunResult) -> None:
        if self._bar is not None:
            self._bar.close()
