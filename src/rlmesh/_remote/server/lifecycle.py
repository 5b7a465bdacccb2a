"""The life of a server of any kind and protocol: idling, stuck calls, draining and stopping."""

from __future__ import annotations

import logging
import math
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

from rlmesh._remote.options import DEFAULT_GRACE, SLOW_SECONDS, ServeOptions
from rlmesh._remote.transport.streams import StreamState
from rlmesh._remote.wire.messages import Request
from rlmesh._runtime.timers import DeadlineTimer

_WATCHDOG_SECONDS = 5.0
_PACKAGE = str(Path(__file__).parents[2])
_log = logging.getLogger("rlmesh")


class ClientSession(Protocol):
    """The server's side of one client's connection, in any protocol."""

    @property
    def stream(self) -> StreamState: ...

    in_flight: set[Request]
    """The requests that have not yet been answered."""

    def run(self) -> None:
        """Serve the client until it leaves."""


class UnaryCall:
    """A call with a single request, as a session in which that request is always in flight."""

    def __init__(self, kind: str, stream: StreamState, answer: Callable[[], None]) -> None:
        self.kind: str | None = kind
        self.stream, self._answer, self.received = stream, answer, time.perf_counter_ns()
        self.in_flight: set[Request] = {self}

    def run(self) -> None:
        try:
            self._answer()
        finally:
            self.in_flight.clear()  # a cycle would keep the call, and stopping waits for each


class Watchdog:
    """Notices calls that take long, or that outlive their client, and logs where they are."""

    def __init__(self, sessions: set[ClientSession]) -> None:
        self._sessions = sessions
        self._logged: weakref.WeakSet[Request] = weakref.WeakSet()
        self._timer = DeadlineTimer(self._check)

    def schedule_check(self) -> None:
        self._timer.set(min(self._timer.deadline, time.monotonic() + _WATCHDOG_SECONDS))

    def close(self) -> None:
        self._timer.close()

    def finds_stuck_call(self) -> bool:
        """Whether some call is still running although its client has given up on it.

        A call that is merely slow is not stuck. Both kinds are logged, once each.
        """
        found, to_log = False, None
        for session in self._sessions.copy():
            for request in session.in_flight.copy():
                seconds = (time.perf_counter_ns() - request.received) / 1e9
                stuck = seconds > 0.5 and session.stream.has_ended()
                found |= stuck
                if (stuck or seconds > SLOW_SECONDS) and request not in self._logged:
                    self._logged.add(request)
                    to_log = request.kind, seconds, ", and its client has left" * stuck
        if to_log:
            _log.warning("%s has run for %.2g s%s\n%s", *to_log, "".join(_user_stacks()).rstrip())
        return found

    def _check(self) -> None:
        self.finds_stuck_call()
        if self._sessions:
            self.schedule_check()


def _user_stacks() -> Collection[str]:
    """The stack of each thread on which rlmesh has called the user's code, from that call on."""
    stacks = set()
    for frame in sys._current_frames().values():
        frames = traceback.extract_stack(frame)
        ours = [i for i, entry in enumerate(frames) if entry.filename.startswith(_PACKAGE)]
        theirs = frames[ours[-1] + 1 :] if ours else []
        if theirs and theirs[0].filename != threading.__file__:
            stacks.add("".join(traceback.format_list(theirs)))
    return stacks


class Listener(Protocol):
    """A bound socket, and the calls that have come through it."""

    @property
    def address(self) -> object: ...

    def start(self) -> None: ...

    def stop_accepting(self) -> None:
        """Free the address. Calls in progress go on."""

    def cancel_calls(self) -> None: ...

    def close(self, seconds: float) -> None:
        """Free what is left, waiting no longer than that for calls that are stuck."""


class Lifecycle:
    """Keeps track of a listening server's sessions, and stops it in order.

    Stopping frees the address, lets the calls in flight finish, cancels every stream, and then
    closes the env or the model. Each protocol's endpoint is a subclass.
    """

    def __init__(
        self, close_service: Callable[[float], None], options: ServeOptions, listener: Listener
    ) -> None:
        self.stopping, self.stopped = threading.Event(), threading.Event()
        self.on_overdue: Callable[[], None] = lambda: None
        """Called if a call is still in flight when the drain timeout runs out."""
        self.on_closed: Callable[[], None] = lambda: None
        """Called when everything is closed, just before `stopped` is set."""
        self.close_error: Exception | None = None
        self._close_service, self._options = close_service, options
        self._listener, self.address = listener, listener.address
        self._sessions: set[ClientSession] = set()
        self._watchdog = Watchdog(self._sessions)
        self._first_to_stop = threading.Lock()
        self._idle_timer = DeadlineTimer(self._stop_if_idle)

    def start(self) -> None:
        self._listener.start()
        self._restart_idle_timer()

    def _is_unhealthy(self) -> bool:
        return self.stopping.is_set() or self._watchdog.finds_stuck_call()

    def _restart_idle_timer(self) -> None:
        self._idle_timer.set(time.monotonic() + (self._options.idle_timeout_seconds or math.inf))

    def _stop_if_idle(self) -> None:
        if not self._sessions:
            self.stop()

    def _run_session(self, session: ClientSession) -> None:
        self._sessions.add(session)
        self._watchdog.schedule_check()
        try:
            session.run()
        finally:
            self._restart_idle_timer()
            self._sessions.discard(session)

    def stop(self) -> None:
        """Begin to drain and close, and return at once. `stopped` is set at the end."""
        if self._first_to_stop.acquire(blocking=False):
            self.stopping.set()
            threading.Thread(target=self._drain_and_close, name="rlmesh-stop", daemon=True).start()

    def _drain_and_close(self) -> None:
        try:
            self._idle_timer.close()
            self._watchdog.close()
            self._listener.stop_accepting()
            deadline = time.monotonic() + (self._options.drain_timeout_seconds or DEFAULT_GRACE)
            while any(
                session.in_flight or session.stream.sending for session in self._sessions.copy()
            ):
                if time.monotonic() > deadline:
                    _log.warning("%s is stopping with a call still in flight", self.address)
                    self.on_overdue()
                    break
                time.sleep(0.005)
            self._listener.cancel_calls()
            self._close_service(self._options.close_timeout_seconds or DEFAULT_GRACE)
            self._listener.close(0.5)
        except Exception as error:
            self.close_error = error
        finally:
            self.on_closed()
            self.stopped.set()
