"""Wakes an asyncio task from any thread."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from threading import get_ident
from typing import Any

import anyio


class Bell:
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
