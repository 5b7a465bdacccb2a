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
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from rlmesh._remote.options import DEFAULT_GRACE
from rlmesh._rlmesh import LostConnectionError, RequestTimeoutError
from rlmesh._runtime.machine import cores
from rlmesh.launchers._protocol import (
    Launcher,
    LaunchRequest,
    LaunchResult,
    WorkerHandle,
    WorkerInfo,
)

if TYPE_CHECKING:
    from rlmesh._venvs.environment import Environment
    from rlmesh._venvs.interpreter import Interpreter

# Not multiprocessing's spawn, which runs the user's script again and so needs a main guard.
_PROGRAM = "import sys; from rlmesh.launchers._worker import main; main(*sys.argv[1:4])"
_ON_OUR_PATH = f"import sys; sys.path[:] = sys.argv[4:]; {_PROGRAM}"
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
    """Starts each worker as a process on this machine. It is the default."""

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
        return LocalWorker(variables, self._starting)


class _Process:
    """A child process that runs `_worker.main`. It dies with this process, however that ends."""

    def __init__(
        self, interpreter: Interpreter | None, variables: Mapping[str, str], host: str
    ) -> None:
        """Without an `interpreter`, it has this one, and imports what this process would."""
        ours, theirs = socket.socketpair()
        watched, held = os.pipe()
        self.channel, self._lifeline = Connection(ours.detach()), open(held, "wb", 0)  # noqa: SIM115
        with theirs, open(watched, "rb", 0):
            passed = theirs.fileno(), watched
            arguments = *map(str, passed), host
            self.child = subprocess.Popen(
                [sys.executable, "-c", _ON_OUR_PATH, *arguments, *map(str, sys.path)]
                if interpreter is None
                else interpreter.command(_PROGRAM, *arguments),
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                env=variables if interpreter is None else interpreter.variables(variables),
                start_new_session=True,  # Ctrl-C is for the run, which then stops its workers
            )

    def receive(self, seconds: float | None) -> LaunchResult:
        if not self.channel.poll(seconds and min(seconds, 1e6)):
            raise RequestTimeoutError(
                f"a worker did not start within {seconds:g} s; to wait longer, raise "
                "request_timeout_seconds"
            )
        result: LaunchResult = self.channel.recv()
        return result

    def wait(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.child.wait(seconds)
        return None

    def stop(self) -> None:
        if not self._lifeline.closed:
            with contextlib.suppress(OSError):
                self.channel.send(None)

    def kill(self) -> None:
        if not self._lifeline.closed:
            self._lifeline.close()  # which takes the rest of its group with it
            self.child.kill()


class LocalWorker(WorkerHandle):
    """A worker on this machine. It gets a new process when a task needs another interpreter."""

    def __init__(
        self,
        variables: Mapping[str, str],
        starting: AbstractContextManager[object],
        host: str = "127.0.0.1",
    ) -> None:
        """It holds `starting` while its process imports rlmesh, and serves on `host`."""
        self._variables, self._starting, self._host = variables, starting, host
        self._process: _Process | None = None
        self._environment: Environment | None = None
        self._lock, self._ended = threading.Lock(), False

    def _start(self, environment: Environment | None, timeout: float | None) -> _Process:
        # No timeout covers building an environment, which shows its own progress.
        interpreter = environment.prepare(lambda: self._ended) if environment else None
        if (old := self._process) is not None:
            with self._lock:
                old.stop()
            old.wait(DEFAULT_GRACE)
            old.kill()
            old.wait(DEFAULT_GRACE)
        with self._starting:
            with self._lock:
                if self._ended:
                    raise EOFError
                self._process = _Process(interpreter, self._variables, self._host)
                self._environment = environment
            self._process.receive(timeout)
        return self._process

    def serve(self, request: LaunchRequest, timeout: float | None) -> LaunchResult:
        try:
            if (process := self._process) is None or request.environment != self._environment:
                process = self._start(request.environment, timeout)
            process.channel.send(request)
            return process.receive(timeout)
        except (EOFError, BrokenPipeError, ConnectionResetError):
            raise LostConnectionError(
                f"{self.exit_reason() or 'a worker ended'} as it started"
            ) from None

    def exit_reason(self) -> str | None:
        if self._process is None or (status := self._process.wait(0.5)) is None:
            return None
        how = (
            f"was killed by {signal.Signals(-status).name}"
            if status < 0
            else f"exited with status {status}"
        )
        return f"the worker process {self._process.child.pid} {how}"

    def wait(self, seconds: float) -> int | None:
        return 0 if self._process is None else self._process.wait(seconds)

    def stop(self) -> None:
        with self._lock:
            self._ended = True
            if self._process is not None:
                self._process.stop()

    def kill(self) -> None:
        with self._lock:
            self._ended = True
            if self._process is not None:
                self._process.kill()
