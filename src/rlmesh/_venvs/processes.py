"""Runs the processes that build or use an environment, so that none of them outlives this one."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlmesh._rlmesh import Cancelled
from rlmesh._secrets import redact

Stopped = Callable[[], bool]
POLL_SECONDS = 0.05
_QUIET_SECONDS = 20
# Each of these would bring the caller's packages, or its standard library, to another Python.
_NOT_INHERITED = {
    "PYTHONEXECUTABLE",
    "PYTHONHOME",
    "PYTHONINSPECT",
    "PYTHONPATH",
    "PYTHONPLATLIBDIR",
    "VIRTUAL_ENV",
    "__PYVENV_LAUNCHER__",
}


def never() -> bool:
    return False


def check_stopped(stopped: Stopped) -> None:
    if stopped():
        raise Cancelled("stopped while waiting for an env's own environment")


def say(line: str) -> None:
    """Show one line of progress. A build does not fail for want of anywhere to show it."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"{redact(line)}\n")
        sys.stderr.flush()


def without_our_python(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in _NOT_INHERITED}


def how_it_ended(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


@contextlib.contextmanager
def child(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """A process with no input and no terminal, killed with all that it started as the block ends.

    A shell waits for a pipe from this process to close, and so does that even after a SIGKILL.
    """
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
    with contextlib.ExitStack() as stack:
        stack.callback(process.wait)
        stack.callback(process.kill)
        watcher = subprocess.Popen(
            ["/bin/sh", "-c", f"read line; kill -s KILL -- -{process.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.callback(watcher.communicate, b"\n")
        yield process


def has_ended(process: subprocess.Popen[bytes], stopped: Stopped) -> bool:
    """Wait a moment for a process to end."""
    check_stopped(stopped)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(POLL_SECONDS)
    return process.returncode is not None


def run(
    command: Sequence[str | Path],
    stopped: Stopped,
    *,
    folder: Path | None = None,
    variables: Mapping[str, str] | None = None,
    on_line: Callable[[str], None] | None = None,
) -> tuple[int, str]:
    """Run a command to its end, and give its status and all that it printed."""
    variables = without_our_python(os.environ if variables is None else variables)
    started = heard = time.monotonic()
    printed, shown, ended = b"", 0, False
    with (
        tempfile.TemporaryFile() as log,
        child(command, cwd=folder, env=variables, stdout=log, stderr=log) as process,
    ):
        while not ended:
            ended = has_ended(process, stopped)
            printed += os.pread(log.fileno(), os.fstat(log.fileno()).st_size, len(printed))
            whole = printed.rfind(b"\n") + 1
            if on_line is not None:
                for line in printed[shown:whole].decode(errors="replace").splitlines():
                    on_line(line)
            if whole > shown:
                shown, heard = whole, time.monotonic()
            elif time.monotonic() - heard > _QUIET_SECONDS:
                heard = time.monotonic()
                say(f"  Still working, after {heard - started:.0f} s")
    return process.returncode, printed.decode(errors="replace")
