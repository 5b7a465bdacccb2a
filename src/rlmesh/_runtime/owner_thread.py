"""The thread that belongs to one env or model.

OpenGL contexts, and much else in simulators, work only on the thread that made them. A pool hands
out any idle thread, so each env and model gets a thread of its own instead.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
import time
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from rlmesh._runtime.future import Future

T = TypeVar("T")
_STUCK_FACTOR = 3


class ThreadCall(Future[T]):
    """The result of one call on an `OwnerThread`. It runs in its submitter's context variables."""

    __slots__ = ("_arguments", "_cancelled", "_context", "_function", "_owner", "essential")

    def __init__(
        self, thread: OwnerThread, function: Callable[..., T], arguments: tuple[object, ...]
    ) -> None:
        super().__init__()
        self._owner, self._function, self._arguments = thread, function, arguments
        self._context = contextvars.copy_context()
        self._cancelled = False
        self.essential = False
        """Whether it is to run even if its caller stops waiting."""

    def run(self) -> None:
        value = error = None
        try:
            if not self._cancelled:
                value = self._context.run(self._function, *self._arguments)
        except BaseException as raised:
            error = raised
        del self._function, self._arguments
        self._owner.slowest = max(self._owner.slowest, time.monotonic() - self._owner.began)
        self._owner.backlog.discard(self)
        self.finish(value, error)

    def abandon(self) -> None:
        self._cancelled = not self.essential

    @property
    def is_stuck(self) -> bool:
        """Whether it is queued behind a call that seems stuck. One that has begun is waited for."""
        return self._owner.running not in (self, None) and self._owner.seems_stuck

    def join(self, timeout: float | None = None) -> bool:
        """Wait without a driver. Returns whether the call is done."""
        finished = threading.Event()
        self.wake = finished.set
        return self.done or finished.wait(timeout)


class PerObject(Generic[T]):
    """Gives each object that it is called with a value of its own, made on first use.

    It goes by identity, as envs need not be hashable. An attribute would break their pickling.
    `make` is given the name of the object's class, and `release` the value once the object is gone.
    """

    def __init__(self, make: Callable[[str], T], release: Callable[[T], object] = id) -> None:
        self._make, self._release = make, release
        self._values: dict[int, T] = {}

    def __call__(self, owner: object) -> T:
        key = id(owner)
        if (value := self._values.get(key)) is None:
            value = self._make(type(owner).__name__)
            with contextlib.suppress(TypeError):  # it has no weak references, so gets one each time
                weakref.finalize(owner, self._forget, key).atexit = False
                value = self._values.setdefault(key, value)
        return value

    def _forget(self, key: int) -> None:
        if (value := self._values.pop(key, None)) is not None:
            self._release(value)


class OwnerThread:
    """Runs calls in order on one daemon thread, which starts with the first of them."""

    def __init__(self, name: str, *, pinned: bool = False) -> None:
        self.pinned = pinned
        """Whether its env or model was built on it, so that even sync callers must use it."""
        self.backlog: set[ThreadCall[Any]] = set()
        """The calls that are queued or running."""
        self.running: ThreadCall[Any] | None = None
        self.began = self.slowest = 0.0
        """When the latest call began, and how long the slowest has taken."""
        self._name = f"rlmesh-{name}"
        self._calls: SimpleQueue[ThreadCall[Any] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()

    def submit(self, function: Callable[..., T], *arguments: object) -> ThreadCall[T]:
        """Queue a call. Any thread may do this."""
        call = ThreadCall(self, function, arguments)
        self.backlog.add(call)
        with self._lock:
            if self._thread is None or not self._thread.is_alive():  # it dies in a fork
                self._thread = threading.Thread(
                    target=_run_calls, args=(self, self._calls), name=self._name, daemon=True
                )
                self._thread.start()
            self._calls.put(call)
        return call

    @property
    def seems_stuck(self) -> bool:
        """Whether the present call has taken far longer than any before it."""
        return time.monotonic() - self.began > _STUCK_FACTOR * self.slowest

    @property
    def is_current(self) -> bool:
        """Whether the caller is running on this thread."""
        return self._thread is threading.current_thread()

    def adopt(self) -> Callable[[], None]:
        """Use the calling thread in place of a new one.

        The caller must then call the function returned, which runs the calls until `stop`.
        """
        self._thread, calls = threading.current_thread(), self._calls
        return lambda: _run_calls(self, calls)

    def stop(self) -> None:
        """Let the thread end once it has run the calls submitted so far."""
        with self._lock:
            self._calls.put(None)
            self._calls, self._thread = SimpleQueue(), None


def _run_calls(thread: OwnerThread, calls: SimpleQueue[ThreadCall[Any] | None]) -> None:
    while (call := calls.get()) is not None:
        thread.began, thread.running = time.monotonic(), call
        call.run()
        thread.running = call = None


owner_thread_of = PerObject(OwnerThread, OwnerThread.stop)
"""Gives the thread that an env or a model has for life, whichever sessions use it."""
