"""Where the runtime meets asyncio: waking a task from any thread, and running users' coroutines."""

from __future__ import annotations

import asyncio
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
    """A ring from another thread is acted on by the loop, so it cannot slip in before a `wait`."""

    __slots__ = ("_rung", "_thread", "loop")

    def __init__(self) -> None:
        self.loop, self._thread = asyncio.get_running_loop(), get_ident()
        self._rung: asyncio.Future[None] | None = None

    def ring(self) -> None:
        try:  # noqa: SIM105 (this is on the path of every step)
            self.loop.call_soon_threadsafe(self._wake)
        except RuntimeError:  # the loop has closed, so nobody is waiting
            pass

    def ring_now(self) -> None:
        """Saves a turn of the loop. Not for a signal handler, which runs while the loop sleeps."""
        if get_ident() == self._thread:
            self._wake()
        else:
            self.ring()

    @property
    def cancelled(self) -> bool:
        """Cancelling a task cancels the future that it awaits, at once."""
        return self._rung is not None and self._rung.cancelled()

    def _wake(self) -> None:
        if self._rung is not None and not self._rung.done():
            self._rung.set_result(None)

    def wait(self, seconds: float | None) -> Awaitable[None]:
        self._rung = rung = self.loop.create_future()
        return rung if seconds is None else self.shielded(rung, seconds)

    async def shielded(self, awaitable: Awaitable[Any], seconds: float | None = None) -> None:
        """For cleanup, which a scope that has been cancelled would cut short at every await."""
        with anyio.move_on_after(seconds, shield=True):
            await awaitable


@functools.cache
def _background_loop(pid: int) -> asyncio.AbstractEventLoop:
    """The loop for sync callers, who may have none or be blocking their own. One per process."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rlmesh-coroutines", daemon=True).start()
    return loop


async def on_background_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    if (loop := _background_loop(os.getpid())) is asyncio.get_running_loop():
        return await coroutine
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))


async def _outcome(coroutine: Coroutine[Any, Any, T]) -> tuple[T | None, BaseException | None]:
    try:
        return await coroutine, None
    except (Exception, SystemExit, KeyboardInterrupt) as error:  # the last two would end the loop
        return None, error


class CoroutineFuture(Future[T]):
    __slots__ = ("_future",)

    def __init__(
        self, coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None
    ) -> None:
        super().__init__()
        loop = loop or _background_loop(os.getpid())
        self._future = asyncio.run_coroutine_threadsafe(_outcome(coroutine), loop)
        self._future.add_done_callback(self._report)

    def _report(self, future: Any) -> None:
        try:
            self.finish(*future.result())
        except BaseException as error:  # it was cancelled
            self.finish(error=error)

    def abandon(self) -> None:
        self._future.cancel()
