"""Workers as processes on this machine."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection

from rlmesh._rlmesh import LostConnectionError, RequestTimeoutError
from rlmesh._runtime.machine import cores
from rlmesh.launchers._protocol import (
    Launcher,
    LaunchRequest,
    LaunchResult,
    WorkerHandle,
    WorkerInfo,
)

# Not multiprocessing's spawn, which runs the user's script again and so needs a main guard.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; from rlmesh.launchers._worker import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]))"
)
_THREAD_VARIABLES = (
    *(f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR")),
    "VECLIB_MAXIMUM_THREADS",
    "LP_NUM_THREADS",  # Mesa's software renderer
)


def thread_limits(variables: Mapping[str, str], share: int) -> dict[str, str]:
    """Variables that limit numerical libraries, for a worker with that `share` of the cores.

    The limit is one thread, so that sums do not depend on the number of workers, or else what the
    user has set in `variables`, if that fits.
    """
    asked = {name: variables.get(name, "") for name in _THREAD_VARIABLES}
    return {
        name: str(max(1, min(int(n), share)) if n.isdecimal() else 1) for name, n in asked.items()
    }


class Local(Launcher):
    """Starts each worker as a process of this interpreter, on this machine. It is the default."""

    shares_files = True

    def __init__(self) -> None:
        # Imports are all CPU. A few at a time, the first workers are soon at work, and a short
        # run never starts the rest.
        self._starting = threading.Semaphore(cores())
        self._variables: dict[str, str] = {}

    def open(self) -> None:
        # Taken now, so that what a model sets as it loads reaches none of the workers, not some.
        self._variables = dict(os.environ)

    def create_worker(self, info: WorkerInfo) -> WorkerHandle:
        variables = self._variables | thread_limits(self._variables, cores() // info.count)
        return _Process(variables, self._starting)


class _Process(WorkerHandle):
    """A child process that runs `_worker.main`. It dies with this process, however that ends."""

    def __init__(self, variables: dict[str, str], starting: threading.Semaphore) -> None:
        self._variables, self._starting, self._lock = variables, starting, threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._ended = False

    def _spawn(self) -> None:
        ours, theirs = socket.socketpair()
        watched, held = os.pipe()
        self._channel, self._lifeline = Connection(ours.detach()), open(held, "wb", 0)  # noqa: SIM115
        with theirs, open(watched, "rb", 0):
            passed = theirs.fileno(), watched
            self._child = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, (*passed, *sys.path))],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                env=self._variables,
                start_new_session=True,  # Ctrl-C is for the run, which then stops its workers
            )

    def serve(self, request: LaunchRequest, timeout: float | None) -> LaunchResult:
        try:
            if self._child is None:
                with self._starting:
                    with self._lock:
                        if self._ended:
                            raise EOFError
                        self._spawn()
                    self._receive(timeout)
            self._channel.send(request)
            return self._receive(timeout)
        except (EOFError, BrokenPipeError, ConnectionResetError):
            raise LostConnectionError(
                f"{self.exit_reason() or 'a worker ended'} as it started"
            ) from None

    def _receive(self, seconds: float | None) -> LaunchResult:
        if not self._channel.poll(seconds and min(seconds, 1e6)):
            raise RequestTimeoutError(
                f"a worker did not start within {seconds:g} s; to wait longer, raise "
                "request_timeout_seconds"
            )
        result: LaunchResult = self._channel.recv()
        return result

    def exit_reason(self) -> str | None:
        if self._child is None or (status := self.wait(0.5)) is None:
            return None
        how = (
            f"was killed by {signal.Signals(-status).name}"
            if status < 0
            else f"exited with status {status}"
        )
        return f"the worker process {self._child.pid} {how}"

    def wait(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return 0 if self._child is None else self._child.wait(seconds)
        return None

    def stop(self) -> None:
        with self._lock:
            self._ended = True
            if self._child is not None and not self._lifeline.closed:
                with contextlib.suppress(OSError):
                    self._channel.send(None)

    def kill(self) -> None:
        with self._lock:
            self._ended = True
            if self._child is not None and not self._lifeline.closed:
                self._lifeline.close()  # which takes the rest of its group with it
                self._child.kill()
