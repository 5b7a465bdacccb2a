"""The thread that belongs to one env or model.

OpenGL contexts, and much else in simulators, work only on the thread that made them. A pool hands
out any idle thread, so each env and model gets a thread of its own instead.
"""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from rlmesh._runtime.attached import Attached
from rlmesh._runtime.future import Future

T = TypeVar("T")
_STUCK = 3


class ThreadCall(Future[T]):
    __slots__ = ("_arguments", "_context", "_function", "_withdrawn", "_worker", "essential")

    def __init__(self, worker: OwnerThread, function: Callable[..., T], arguments: Any) -> None:
        super().__init__()
        self._worker, self._function, self._arguments = worker, function, arguments
        self._context = contextvars.copy_context()
        self._withdrawn = False
        self.essential = False
        """It is to run even if its caller stops waiting."""

    def run(self) -> None:
        value = error = None
        try:
            if not self._withdrawn:
                value = self._context.run(self._function, *self._arguments)
        except BaseException as raised:
            error = raised
        del self._function, self._arguments
        self._worker.slowest = max(self._worker.slowest, time.monotonic() - self._worker.began)
        self._worker.backlog.discard(self)
        self.finish(value, error)

    def abandon(self) -> None:
        self._withdrawn = not self.essential

    @property
    def stalled(self) -> bool:
        return self._worker.running not in (self, None) and self._worker.seems_stuck

    def join(self, timeout: float | None = None) -> bool:
        """Wait without a driver. Returns whether the call is done."""
        finished = threading.Event()
        self.wake = finished.set
        return self.done or finished.wait(timeout)


class OwnerThread:
    """Runs calls in order on one daemon thread, which starts with the first of them."""

    def __init__(self, name: str, *, pinned: bool = False) -> None:
        self.pinned = pinned
        """The owner was built on this thread, so even sync callers must go through it."""
        self.backlog: set[ThreadCall[Any]] = set()
        self.running: ThreadCall[Any] | None = None
        self.began = self.slowest = 0.0
        """When the latest call began, and how long the slowest has taken."""
        self._name = f"rlmesh-{name}"
        self._calls: SimpleQueue[ThreadCall[Any] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()

    def submit(self, function: Callable[..., T], *arguments: Any) -> ThreadCall[T]:
        call = ThreadCall(self, function, arguments)
        self.backlog.add(call)
        with self._lock:
            if self._thread is None or not self._thread.is_alive():  # it dies in a fork
                self._thread = threading.Thread(
                    target=_work, args=(self, self._calls), name=self._name, daemon=True
                )
                self._thread.start()
            self._calls.put(call)
        return call

    @property
    def seems_stuck(self) -> bool:
        """Whether the present call has taken far longer than any before it."""
        return time.monotonic() - self.began > _STUCK * self.slowest

    @property
    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def adopt(self) -> Callable[[], None]:
        """Take the calling thread as the worker's. It must then call the function returned."""
        self._thread, calls = threading.current_thread(), self._calls
        return lambda: _work(self, calls)

    def stop(self) -> None:
        """Let the thread end once it has run the calls submitted so far."""
        with self._lock:
            self._calls.put(None)
            self._calls, self._thread = SimpleQueue(), None


def _work(worker: OwnerThread, calls: SimpleQueue[ThreadCall[Any] | None]) -> None:
    while (call := calls.get()) is not None:
        worker.began, worker.running = time.monotonic(), call
        call.run()
        worker.running = call = None


owner_thread_of = Attached(OwnerThread, OwnerThread.stop)
"""The worker that an env or a model has for life, whichever sessions use it."""
