"""Runs users' coroutines, such as an `async def predict`, beside the one loop."""

from __future__ import annotations

import asyncio
import functools
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from rlmesh._run.pending import Pending

T = TypeVar("T")


@functools.cache
def _spare_loop(pid: int) -> asyncio.AbstractEventLoop:
    """The loop for sync callers, who may have none or be blocking their own. One per process."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rlmesh-coroutines", daemon=True).start()
    return loop


async def on_spare_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    if (loop := _spare_loop(os.getpid())) is asyncio.get_running_loop():
        return await coroutine
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))


async def _outcome(coroutine: Coroutine[Any, Any, T]) -> tuple[T | None, BaseException | None]:
    try:
        return await coroutine, None
    except (Exception, SystemExit, KeyboardInterrupt) as error:  # the last two would end the loop
        return None, error


class Task(Pending[T]):
    __slots__ = ("_future",)

    def __init__(
        self, coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None
    ) -> None:
        super().__init__()
        loop = loop or _spare_loop(os.getpid())
        self._future = asyncio.run_coroutine_threadsafe(_outcome(coroutine), loop)
        self._future.add_done_callback(self._report)

    def _report(self, future: Any) -> None:
        try:
            self.finish(*future.result())
        except BaseException as error:  # it was cancelled
            self.finish(error=error)

    def abandon(self) -> None:
        self._future.cancel()
