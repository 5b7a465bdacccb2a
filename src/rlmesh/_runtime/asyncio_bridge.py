"""Where the runtime meets asyncio: waking a task from any thread, and running users' coroutines."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import os
import threading
from collections.abc import Awaitable, Coroutine
from threading import get_ident
from typing import Any, TypeVar

import anyio

from rlmesh._runtime.future import Future

T = TypeVar("T")


class LoopWaker:
    """Lets an asyncio task sleep until any thread wakes it.

    A wake from another thread is acted on by the loop, so it cannot slip in before a `wait`.
    """

    __slots__ = ("_thread", "_woken", "loop")

    def __init__(self) -> None:
        self.loop, self._thread = asyncio.get_running_loop(), get_ident()
        self._woken: asyncio.Future[None] | None = None

    def wake(self) -> None:
        """End the present wait at the loop's next turn. Safe in any thread or signal handler."""
        try:  # noqa: SIM105 (this is on the path of every step)
            self.loop.call_soon_threadsafe(self._end_wait)
        except RuntimeError:  # the loop has closed, so nobody is waiting
            pass

    def wake_now(self) -> None:
        """As `wake`, but on the loop's own thread it saves a turn of the loop.

        It is not for a signal handler, which runs while the loop sleeps.
        """
        if get_ident() == self._thread:
            self._end_wait()
        else:
            self.wake()

    @property
    def cancelled(self) -> bool:
        """Whether the waiting task has been cancelled, which at once cancels what it awaits."""
        return self._woken is not None and self._woken.cancelled()

    def _end_wait(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def wait(self, seconds: float | None) -> Awaitable[None]:
        """Wait to be woken. Only cleanup gives `seconds`, so that wait is also shielded."""
        self._woken = woken = self.loop.create_future()
        return woken if seconds is None else self.shielded(woken, seconds)

    async def shielded(self, awaitable: Awaitable[object], seconds: float | None = None) -> None:
        """Await part of a cleanup, which a cancelled anyio scope would cut short at each await."""
        with anyio.move_on_after(seconds, shield=True):
            await awaitable


@functools.cache
def _background_loop(pid: int) -> asyncio.AbstractEventLoop:
    """The loop for sync callers, who may have none or be blocking their own. One per process."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rlmesh-coroutines", daemon=True).start()
    return loop


async def on_background_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the process's background loop, and await it from any loop."""
    if (loop := _background_loop(os.getpid())) is asyncio.get_running_loop():
        return await coroutine
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))


async def _outcome(coroutine: Coroutine[Any, Any, T]) -> tuple[T | None, BaseException | None]:
    try:
        return await coroutine, None
    except (Exception, SystemExit, KeyboardInterrupt) as error:  # the last two would end the loop
        return None, error


class CoroutineFuture(Future[T]):
    """The result of an asyncio coroutine that runs on `loop`, or else on the background loop."""

    __slots__ = ("_future",)

    def __init__(
        self, coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None
    ) -> None:
        super().__init__()
        loop = loop or _background_loop(os.getpid())
        self._future = asyncio.run_coroutine_threadsafe(_outcome(coroutine), loop)
        self._future.add_done_callback(self._copy_outcome)

    def _copy_outcome(
        self, future: concurrent.futures.Future[tuple[T | None, BaseException | None]]
    ) -> None:
        try:
            self.finish(*future.result())
        except BaseException as error:  # it was cancelled
            self.finish(error=error)

    def abandon(self) -> None:
        self._future.cancel()
