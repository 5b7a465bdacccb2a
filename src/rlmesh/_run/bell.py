"""Wakes an asyncio task from any thread."""

from __future__ import annotations

import asyncio

import anyio


class Bell:
    __slots__ = ("_loop", "_rung")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._rung = self._loop.create_future()

    def ring(self) -> None:
        try:  # noqa: SIM105 (this is on the path of every step)
            self._loop.call_soon_threadsafe(self._wake)
        except RuntimeError:  # the loop has closed, so nobody is waiting
            pass

    def _wake(self) -> None:
        if not self._rung.done():
            self._rung.set_result(None)

    async def wait(self, seconds: float | None) -> None:
        """Only cleanup waits for a limited time, and a cancelled scope must not cut it short."""
        try:
            if seconds is None:
                await self._rung
            else:
                with anyio.move_on_after(seconds, shield=True):
                    await self._rung
        finally:
            self._rung = self._loop.create_future()
