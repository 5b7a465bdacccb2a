"""Futures, which are the only things that rlmesh's own coroutines wait for.

A coroutine yields a `Future` to its driver, which blocks on it or awaits it. So each piece of logic
is written once, and knows nothing of event loops.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator
from typing import Generic, TypeVar, cast

T = TypeVar("T")


class Future(Generic[T]):
    """A result that another thread, task or process will supply.

    It has one waiter. The supplier calls `finish`. The methods after that one are called by whoever
    waits, and do nothing unless a subclass overrides them.
    """

    __slots__ = ("_error", "_value", "done", "wake")

    def __init__(self) -> None:
        self.done = False
        self._value: T | None = None
        self._error: BaseException | None = None
        # The waiter sets `wake` and then reads `done`; `finish` does the reverse. So no lock is
        # needed, at the price that a waiter may be woken when it has already gone on.
        self.wake: Callable[[], object] | None = None

    def __await__(self) -> Generator[Future[T], None, T]:
        yield self
        return self.result()

    def result(self) -> T:
        """Return the value of a future that is done, or raise its error. It raises only once."""
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # its traceback holds this frame, which holds us
        return cast(T, self._value)

    def finish(self, value: T | None = None, error: BaseException | None = None) -> None:
        """Supply the value or the error, and wake the waiter. Any thread may call this."""
        self._value, self._error, self.done = value, error, True
        if (wake := self.wake) is not None:
            wake()

    def fetch(self) -> None:
        """Block to get the result on the waiter's own thread, if possible, to save a thread hop."""

    def start(self) -> None:
        """Make sure that the result will arrive although nobody calls `fetch`."""

    @property
    def needs_start(self) -> bool:
        """Whether the result would never arrive without a call of `start`."""
        return False

    def spin(self) -> None:
        """Try to get the result as `fetch` does, but for some microseconds at most."""

    def abandon(self) -> None:
        """Called when the waiter is cancelled. Any thread may call this, more than once."""

    @property
    def is_stuck(self) -> bool:
        """Whether cleanup that is past its deadline should leave this to finish by itself."""
        return True


class AwaitInTask(Future[T]):
    """A user's awaitable, for the async driver to await in the caller's own task."""

    __slots__ = ("awaitable",)

    def __init__(self, awaitable: Awaitable[T]) -> None:
        super().__init__()
        self.awaitable = awaitable


class Interruption(BaseException):
    """Raised by rlmesh inside a call that nobody waits for any more, to unwind it."""


def is_failure(error: BaseException) -> bool:
    """Whether an error means that the user's code failed, and not that it was interrupted.

    SystemExit and the like count as failures.
    """
    return not isinstance(error, Interruption | GeneratorExit | KeyboardInterrupt)


class SingleFlight:
    """Runs one piece of work at a time. Whoever asks for it meanwhile shares its outcome."""

    def __init__(self) -> None:
        self.busy = False
        self._waiters: list[Future[None]] = []

    async def run(self, work: Callable[[], Awaitable[object]]) -> None:
        if self.busy:
            self._waiters.append(done := Future[None]())
            await done
            return
        self.busy = True
        try:
            await work()
        except BaseException as error:
            self._finish_waiters(
                error if isinstance(error, Exception) else InterruptedError("cancelled")
            )
            raise
        self._finish_waiters(None)

    def _finish_waiters(self, error: Exception | None) -> None:
        waiters, self._waiters, self.busy = self._waiters, [], False
        for waiter in waiters:
            waiter.finish(error=error)
