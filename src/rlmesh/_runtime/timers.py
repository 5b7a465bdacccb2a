"""Timers: a deadline that costs next to nothing to set on every request, and a sleep."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from rlmesh._runtime.future import Future


class DeadlineTimer:
    """Calls `callback` on a thread of its own once `time.monotonic()` passes the deadline.

    The thread sleeps until the earliest deadline it has seen and then looks again, so moving the
    deadline later, as each new request does, wakes nobody.
    """

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback: Callable[[], object] | None = callback
        self.deadline = self._next_check = math.inf
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._unstarted = threading.Lock()

    def set(self, deadline: float) -> None:
        """Replace the deadline. `math.inf` clears it, and so does its passing."""
        self.deadline = deadline
        if deadline < self._next_check:
            self._wakeups.put(None)
            if self._unstarted.acquire(blocking=False):
                threading.Thread(target=self._run, name="rlmesh-timer", daemon=True).start()

    def close(self) -> None:
        """End the timer's thread. No deadline is acted on after this."""
        self._callback = None
        self._wakeups.put(None)

    def _run(self) -> None:
        while (callback := self._callback) is not None:
            self._next_check = math.inf  # so that a `set` during the next line wakes us
            self._next_check = deadline = self.deadline
            if (left := deadline - time.monotonic()) <= 0:
                self.deadline = math.inf
                callback()
                continue
            with contextlib.suppress(Empty):
                self._wakeups.get(timeout=min(left, threading.TIMEOUT_MAX / 2))


class Sleep(Future[None]):
    """Awaiting this takes `seconds`, under either driver."""

    __slots__ = ("_timer",)

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._timer = threading.Timer(seconds, self.finish)
        self._timer.daemon = True
        self._timer.start()

    def abandon(self) -> None:
        self._timer.cancel()
