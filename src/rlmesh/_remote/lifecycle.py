"""The life of a server, whatever it hosts and speaks: idling, draining and stopping."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Protocol

from rlmesh._remote.options import DEFAULT_GRACE, ServeOptions
from rlmesh._remote.watchman import Guest, Watchman
from rlmesh._run.alarm import Alarm

_log = logging.getLogger("rlmesh")


class Door(Protocol):
    """A bound socket, and the calls that have come through it."""

    @property
    def address(self) -> object: ...

    def start(self) -> None: ...

    def stop_accepting(self) -> None: ...

    def cancel_calls(self) -> None: ...

    def close(self, seconds: float) -> None: ...


class Lifecycle:
    def __init__(
        self, close_service: Callable[[float], None], options: ServeOptions, listener: Door
    ) -> None:
        self.stopping, self.stopped = threading.Event(), threading.Event()
        self.on_overdue: Callable[[], None] = lambda: None
        """Called if a call is still in flight when the drain timeout runs out."""
        self.on_closed: Callable[[], None] = lambda: None
        self.close_error: Exception | None = None
        self._close_service, self._options = close_service, options
        self._listener, self.address = listener, listener.address
        self._guests: set[Guest] = set()
        self._watchman = Watchman(self._guests)
        self._first_to_stop = threading.Lock()
        self._idle = Alarm(self._idled)

    def start(self) -> None:
        self._listener.start()
        self._touch()

    def _ailment(self) -> bool:
        return self.stopping.is_set() or self._watchman.finds_stuck_call()

    def _touch(self) -> None:
        self._idle.set(time.monotonic() + (self._options.idle_timeout_seconds or math.inf))

    def _idled(self) -> None:
        if not self._guests:
            self.stop()

    def _entertain(self, guest: Guest) -> None:
        self._guests.add(guest)
        self._watchman.wake()
        try:
            guest.run()
        finally:
            self._touch()
            self._guests.discard(guest)

    def stop(self) -> None:
        """Begin to drain and close, and return at once. `stopped` is set at the end."""
        if self._first_to_stop.acquire(blocking=False):
            self.stopping.set()
            threading.Thread(target=self._wind_down, name="rlmesh-stop", daemon=True).start()

    def _wind_down(self) -> None:
        try:
            self._idle.close()
            self._watchman.alarm.close()
            self._listener.stop_accepting()
            deadline = time.monotonic() + (self._options.drain_timeout_seconds or DEFAULT_GRACE)
            while any(guest.in_flight or guest.stream.sending for guest in self._guests.copy()):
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
