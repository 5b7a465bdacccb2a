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
    """The result of a coroutine that is advanced by whichever thread ends its present wait."""

    def __init__(self, coroutine: Coroutine[Any, Any, T], is_cancelled: Callable[[], bool]) -> None:
        super().__init__()
        self._is_cancelled = is_cancelled
        self._coroutine, self._context = coroutine, contextvars.copy_context()
        self._loop, self._loop_thread = (
            sys.modules["asyncio"].get_running_loop(),
            threading.get_ident(),
        )
        self._waiting: Future[Any] | None = None
        self._ended = False
        self._lock = threading.Lock()

    def _is_ready(self) -> bool:
        waited = self._waiting is None or self._waiting.done
        return waited and not (self._ended or self._is_cancelled())

    def start(self) -> None:
        # Whoever has the lock looks again after letting go, so nobody ever waits for it here.
        while self._is_ready() and self._lock.acquire(blocking=False):
            try:
                self._context.run(self._advance)
            finally:
                self._lock.release()

    def _advance(self) -> None:
        on_loop_thread = threading.get_ident() == self._loop_thread
        while self._is_ready():
            try:
                self._waiting = future = self._coroutine.send(None)
            except BaseException as end:
                self._ended = True
                self.finish(end.value) if type(end) is StopIteration else self.finish(error=end)
                return
            if not on_loop_thread:
                future.spin()
            future.wake = self.start
            if future.done:
                continue
            if on_loop_thread:
                future.start()
            elif future.needs_start:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(future.start)

    def abandon(self) -> None:
        self._ended = True

    def close(self) -> None:
        """Wait for any thread that is advancing the coroutine, and then close it."""
        self._ended = True
        with self._lock:
            if (waiting := self._waiting) is not None:
                waiting.wake, self._waiting = None, None
                waiting.abandon()
            self._coroutine.close()


async def continue_inline(coroutine: Coroutine[Any, Any, T], is_cancelled: Callable[[], bool]) -> T:
    """Await `coroutine`, letting the thread that ends each of its waits run it up to the next.

    Use it only under the async driver, and only for a coroutine that needs nothing of the task.
    `is_cancelled` says, on any thread, whether that task has been cancelled.
    """
    runner = _InlineRunner(coroutine, is_cancelled)
    try:
        return await runner
    finally:
        runner.close()
