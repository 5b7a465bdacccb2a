"""Starting, waiting for and stopping a server, whatever it hosts."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from rlmesh._remote.address import Address
from rlmesh._remote.options import ServeOptions
from rlmesh._runtime.owner_thread import OwnerThread

if TYPE_CHECKING:
    from rlmesh._remote.server.lifecycle import Lifecycle

S = TypeVar("S", bound="Server")


class Server:
    """What `EnvServer` and `ModelServer` share. A subclass sets the two attributes below."""

    _endpoint: Lifecycle
    _description: str
    """What it serves and where, for the line that announces it."""

    def __init__(self, address: Address, options: ServeOptions) -> None:
        from rlmesh._remote.server.endpoint import check_address  # a local run never imports grpc

        check_address(address, options)
        self._token = options.token
        self._thread = OwnerThread("server")
        """Where a lone env or model is called. Unless it is pinned, `serve` adopts it."""
        self._started, self._lock = False, threading.Lock()

    def _before_serving(self, *, here: bool) -> None:
        """Called once before serving. With `here`, this thread will run the calls of `_thread`."""

    @property
    def address(self) -> str:
        """Where it listens, with the port that was picked if 0 was asked for."""
        return str(self._endpoint.address)

    def _take_thread(self, *, here: bool) -> Callable[[], None]:
        """With `here`, make this thread `_thread`. Returns the function that runs its calls."""
        adopts = here and not self._thread.pinned
        run_calls = self._thread.adopt() if adopts else lambda: None
        self._before_serving(here=here)
        return run_calls

    def _begin(self, *, here: bool) -> Callable[[], None]:
        """Start listening. Returns the function that runs any calls which are for this thread."""
        with self._lock:
            if self._started or self._endpoint.stopping.is_set():
                raise RuntimeError("the server has already been started or shut down")
            run_calls = self._take_thread(here=here)
            self._started = True
            self._endpoint.start()
        return run_calls

    def serve(self) -> None:
        """Serve until stopped, calling what was handed over as an object on this thread.

        On the main thread, SIGTERM and Ctrl-C drain and close; Ctrl-C then raises.
        """
        self._serve(lambda: None)

    def _announce(self) -> None:
        print(f"RLMesh serving {self._description}", flush=True)

    def _serve(self, when_ready: Callable[[], None] | None = None) -> None:
        """As `serve`, but call `when_ready` once it listens. By default that prints its address."""
        from rlmesh._remote.server.signals import stop_on_signals

        run_calls = self._begin(here=True)
        with stop_on_signals(self._endpoint, self._thread):
            (when_ready or self._announce)()
            run_calls()
            self._endpoint.stopped.wait()
        self._raise_close_error()

    def start(self) -> None:
        """Serve on background threads, which never hold up the process's exit."""
        self._begin(here=False)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the server to stop. Returns whether it has."""
        if timeout is not None and not (math.isfinite(timeout) and timeout >= 0):
            raise ValueError(f"timeout must be finite and not negative, or None, got {timeout!r}")
        if not (self._started or self._endpoint.stopping.is_set()):
            raise RuntimeError("wait() was called before start()")
        return self._endpoint.stopped.wait(timeout)

    def shutdown(self) -> None:
        """Let calls in flight finish, close the env or the model, and free the address."""
        with self._lock:
            first = not (self._started or self._endpoint.stopping.is_set())
            run_calls = self._take_thread(here=True) if first else None
            self._endpoint.stop()
        if run_calls is not None:
            run_calls()
        if (
            not self._thread.is_current
        ):  # else this is a call of the env or the model, which must end first
            self._endpoint.stopped.wait()
            self._raise_close_error()

    def _raise_close_error(self) -> None:
        error, self._endpoint.close_error = self._endpoint.close_error, None
        if error is not None:
            raise error

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()
