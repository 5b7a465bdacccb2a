"""The life of a server, whatever it hosts and speaks: idling, draining and stopping."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Protocol

from rlmesh._remote.options import DEFAULT_GRACE, ServeOptions
from rlmesh._remote.server.watchdog import ClientSession, Watchdog
from rlmesh._runtime.timers import DeadlineTimer

_log = logging.getLogger("rlmesh")


class Listener(Protocol):
    """A bound socket, and the calls that have come through it."""

    @property
    def address(self) -> object: ...

    def start(self) -> None: ...

    def stop_accepting(self) -> None: ...

    def cancel_calls(self) -> None: ...

    def close(self, seconds: float) -> None: ...


class Lifecycle:
    def __init__(
        self, close_service: Callable[[float], None], options: ServeOptions, listener: Listener
    ) -> None:
        self.stopping, self.stopped = threading.Event(), threading.Event()
        self.on_overdue: Callable[[], None] = lambda: None
        """Called if a call is still in flight when the drain timeout runs out."""
        self.on_closed: Callable[[], None] = lambda: None
        self.close_error: Exception | None = None
        self._close_service, self._options = close_service, options
        self._listener, self.address = listener, listener.address
        self._sessions: set[ClientSession] = set()
        self._watchdog = Watchdog(self._sessions)
        self._first_to_stop = threading.Lock()
        self._idle = DeadlineTimer(self._idled)

    def start(self) -> None:
        self._listener.start()
        self._touch()

    def _ailment(self) -> bool:
        return self.stopping.is_set() or self._watchdog.finds_stuck_call()

    def _touch(self) -> None:
        self._idle.set(time.monotonic() + (self._options.idle_timeout_seconds or math.inf))

    def _idled(self) -> None:
        if not self._sessions:
            self.stop()

    def _entertain(self, session: ClientSession) -> None:
        self._sessions.add(session)
        self._watchdog.wake()
        try:
            session.run()
        finally:
            self._touch()
            self._sessions.discard(session)

    def stop(self) -> None:
        """Begin to drain and close, and return at once. `stopped` is set at the end."""
        if self._first_to_stop.acquire(blocking=False):
            self.stopping.set()
            threading.Thread(target=self._wind_down, name="rlmesh-stop", daemon=True).start()

    def _wind_down(self) -> None:
        try:
            self._idle.close()
            self._watchdog.alarm.close()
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
