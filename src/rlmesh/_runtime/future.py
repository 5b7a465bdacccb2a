"""The only things that rlmesh's own coroutines wait for.

They yield a `Future` to their driver, which blocks on it or awaits it. So each piece of logic is
written once, and knows nothing of event loops.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")


class Future(Generic[T]):
    """A result that another thread, task or process will supply."""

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
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # its traceback holds this frame, which holds us
        return cast(T, self._value)

    def finish(self, value: T | None = None, error: BaseException | None = None) -> None:
        self._value, self._error, self.done = value, error, True
        if (wake := self.wake) is not None:
            wake()

    def pump(self) -> None:
        """Spare a thread hop by fetching the result on the waiter's thread, if that is possible."""

    def start(self) -> None:
        """Make sure that the result will arrive although nobody pumps."""

    @property
    def needs_start(self) -> bool:
        return False

    def linger(self) -> None:
        """As `pump`, but for some microseconds at most."""

    def abandon(self) -> None:
        """The waiter has been cancelled. Any thread may call this, more than once."""

    @property
    def stalled(self) -> bool:
        """Whether cleanup that is in a hurry should leave this to finish by itself."""
        return True


class AwaitInTask(Future[T]):
    """A user's awaitable, for the async driver to await in the caller's own task."""

    __slots__ = ("awaitable",)

    def __init__(self, awaitable: Awaitable[Any]) -> None:
        super().__init__()
        self.awaitable = awaitable


class Interruption(BaseException):
    """Ours, to unwind a call that nobody waits for any more."""


def is_failure(error: BaseException) -> bool:
    """Whether hosted code has failed, which it may do with SystemExit or the like too."""
    return not isinstance(error, Interruption | GeneratorExit | KeyboardInterrupt)


class SingleFlight:
    """The first to ask does the work. Whoever asks meanwhile shares its outcome."""

    def __init__(self) -> None:
        self.busy = False
        self._others: list[Future[None]] = []

    async def run(self, work: Callable[[], Awaitable[object]]) -> None:
        if self.busy:
            self._others.append(done := Future[None]())
            await done
            return
        self.busy = True
        try:
            await work()
        except BaseException as error:
            self._tell(error if isinstance(error, Exception) else InterruptedError("cancelled"))
            raise
        self._tell(None)

    def _tell(self, error: Exception | None) -> None:
        others, self._others, self.busy = self._others, [], False
        for other in others:
            other.finish(error=error)
