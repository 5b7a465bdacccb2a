"""The command that a saved run was made with, for `rlmesh replay` to use again.

It names code to run, so it counts only in the very folder that this user wrote it to. Secrets are
left out of it, and asked for when they are needed.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from rlmesh._secrets import REDACTED, redact
from rlmesh._watch.hooks import RunContext, RunHooks
from rlmesh.results import EpisodeResult
from rlmesh.results.files import write_atomically
from rlmesh.results.text import printable

_FILE = "command.json"


def _folder_stamp(folder: Path) -> list[int]:
    """Identify this very folder and this user, so that a copy of the folder does not match."""
    status = folder.stat()
    return [status.st_ino, os.getuid()]


class CommandSaver(RunHooks):
    """Hooks that save the command once the run has been let into its folder."""

    needed_roles = ()

    def __init__(self, folder: Path, command: dict[str, object]) -> None:
        self._folder, self._command = folder.absolute(), redact(command) | {"cwd": os.getcwd()}
        self.resumed = 0
        """How many episodes were in the folder already."""

    def _on_resume(self, saved: Iterable[EpisodeResult]) -> None:
        self.resumed += sum(1 for _ in saved)

    def on_run_start(self, context: RunContext) -> None:
        write_atomically(
            self._folder / _FILE,
            json.dumps(self._command | {"folder": _folder_stamp(self._folder)}),
        )


def read_command(folder: Path) -> dict[str, Any]:
    """Read a folder's saved command. It is empty if there is none, or if the folder is a copy."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        command = dict(json.loads((path := folder / _FILE).read_bytes()))
        if command["folder"] == _folder_stamp(folder) and path.stat().st_uid == os.getuid():
            return command
    return {}


def with_secrets(saved: Any, given: Any, flag: str, name: str = "") -> Any:
    """Return `saved` with each secret taken from what was `given` with `flag`, or asked for."""
    if REDACTED not in json.dumps(saved):
        return saved if given is None else given
    if isinstance(saved, dict) and isinstance(given := given or {}, dict):
        return given | {
            key: with_secrets(item, given.get(key), flag, f"{name}.{key}".lstrip("."))
            for key, item in saved.items()
            if key not in given or given[key] is not None
        }
    if given is not None:
        return given
    what = name or flag.lstrip("-")
    if not sys.stdin.isatty():
        raise click.UsageError(f"the secret in {what} was not saved, so give it with {flag}")
    if isinstance(saved, list):
        return [with_secrets(item, None, flag, f"{what}[{i}]") for i, item in enumerate(saved)]
    question = what if saved == REDACTED else f"The secret in {what}, {printable(saved)}"
    first, *rest = saved.split(REDACTED)
    text = first + "".join(
        click.prompt(question, hide_input=True, err=True) + part for part in rest
    )
    with contextlib.suppress(ValueError):
        return json.loads(text) if text[0] in "[{" else text
    return text
