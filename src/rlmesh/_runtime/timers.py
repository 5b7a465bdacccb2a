"""A deadline that costs next to nothing to set and clear on every request."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from rlmesh._runtime.future import Future


class DeadlineTimer:
    """Calls `ring` on a thread of its own once `time.monotonic()` passes the deadline.

    The thread sleeps until the earliest deadline it has seen and then looks again, so moving the
    deadline later, as each new request does, wakes nobody.
    """

    def __init__(self, ring: Callable[[], object]) -> None:
        self._ring: Callable[[], object] | None = ring
        self.deadline = self._next_look = math.inf
        self._nudges: SimpleQueue[None] = SimpleQueue()
        self._unstarted = threading.Lock()

    def set(self, deadline: float) -> None:
        """`math.inf` clears it."""
        self.deadline = deadline
        if deadline < self._next_look:
            self._nudges.put(None)
            if self._unstarted.acquire(blocking=False):
                threading.Thread(target=self._watch, name="rlmesh-alarm", daemon=True).start()

    def close(self) -> None:
        self._ring = None
        self._nudges.put(None)

    def _watch(self) -> None:
        while (ring := self._ring) is not None:
            self._next_look = math.inf  # so that a `set` during the next line nudges
            self._next_look = deadline = self.deadline
            if (left := deadline - time.monotonic()) <= 0:
                self.deadline = math.inf
                ring()
                continue
            with contextlib.suppress(Empty):
                self._nudges.get(timeout=min(left, threading.TIMEOUT_MAX / 2))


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
