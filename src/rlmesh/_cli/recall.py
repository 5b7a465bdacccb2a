"""The words that a saved run was made with, for `rlmesh replay` to use again.

They name code to run, so they count only in the very folder that this user wrote them to.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlmesh._run.hooks import RunContext, RunHooks
from rlmesh.results import EpisodeResult
from rlmesh.results.files import write_whole

_FILE = "command.json"


def _stamp(folder: Path) -> list[int]:
    status = folder.stat()
    return [status.st_ino, os.getuid()]


class Reminder(RunHooks):
    """Writes them down once the run has been let into its folder, and counts what was there."""

    kept = 0

    def __init__(self, folder: Path, words: dict[str, Any]) -> None:
        self._folder, self._words = folder.absolute(), words | {"cwd": os.getcwd()}

    def _on_resume(self, saved: Iterable[EpisodeResult]) -> None:
        self.kept += sum(1 for _ in saved)

    def on_run_start(self, context: RunContext) -> None:
        write_whole(
            self._folder / _FILE, json.dumps(self._words | {"folder": _stamp(self._folder)})
        )


def recall(folder: Path) -> dict[str, Any]:
    """Empty if there are none, or if the folder is a copy."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        words = dict(json.loads((path := folder / _FILE).read_bytes()))
        if words["folder"] == _stamp(folder) and path.stat().st_uid == os.getuid():
            return words
    return {}
