"""Lets a stretch of a run go on wherever its last wait ended, instead of back on the event loop.

Between an env's thread and a model's, returning to the loop doubles the thread hops of each step.
So while no hook needs the awaiting task, the thread that finishes one call starts the next.

Invariants:
- The coroutine is advanced by one thread at a time, and runs none of the user's blocking calls.
- Once its caller has been cancelled, it is never advanced again, however busy the loop is.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from rlmesh._runtime.future import Future

T = TypeVar("T")


class _InlineRunner(Future[T]):
    def __init__(self, coroutine: Coroutine[Any, Any, T], is_cancelled: Callable[[], bool]) -> None:
        super().__init__()
        self._is_cancelled = is_cancelled
        self._coroutine, self._context = coroutine, contextvars.copy_context()
        self._loop, self._home = sys.modules["asyncio"].get_running_loop(), threading.get_ident()
        self._waiting: Future[Any] | None = None
        self._over = False
        self._lock = threading.Lock()

    def _is_ready(self) -> bool:
        waited = self._waiting is None or self._waiting.done
        return waited and not (self._over or self._is_cancelled())

    def start(self) -> None:
        # Whoever has the lock looks again after letting go, so nobody ever waits for it here.
        while self._is_ready() and self._lock.acquire(blocking=False):
            try:
                self._context.run(self._advance)
            finally:
                self._lock.release()

    def _advance(self) -> None:
        at_home = threading.get_ident() == self._home
        while self._is_ready():
            try:
                self._waiting = pending = self._coroutine.send(None)
            except BaseException as end:
                self._over = True
                self.finish(end.value) if type(end) is StopIteration else self.finish(error=end)
                return
            if not at_home:
                pending.linger()
            pending.wake = self.start
            if pending.done:
                continue
            if at_home:
                pending.start()
            elif pending.needs_start:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(pending.start)

    def abandon(self) -> None:
        self._over = True

    def close(self) -> None:
        self._over = True
        with self._lock:
            if (waiting := self._waiting) is not None:
                waiting.wake, self._waiting = None, None
                waiting.abandon()
            self._coroutine.close()


async def continue_inline(coroutine: Coroutine[Any, Any, T], is_cancelled: Callable[[], bool]) -> T:
    """Only under the async driver, and only for a coroutine that needs nothing of the task."""
    roamer = _InlineRunner(coroutine, is_cancelled)
    try:
        return await roamer
    finally:
        roamer.close()
