"""Who is waiting, so that a wait which could never end is refused instead."""

from __future__ import annotations

import sys
import threading
from typing import Any


class Caller:
    __slots__ = ("task", "thread")

    def __init__(self, thread: int, task: object) -> None:
        self.thread, self.task = thread, task

    @classmethod
    def now(cls, *, blocking: bool) -> Caller:
        # An async caller has imported asyncio. A sync one need not pay for that.
        task = None if blocking else sys.modules["asyncio"].current_task()
        return cls(threading.get_ident(), task)

    def would_block(self, other: Caller) -> bool:
        """Whether our waiting would keep `other` from going on."""
        return self.thread == other.thread and (
            self.task is None or other.task is None or self.task is other.task
        )


class _Blocking(threading.local):
    drivers = 0


blocking = _Blocking()
"""How many sync calls this thread is inside. Its event loop, if it has one, is then stuck."""


def awaiting_loop() -> Any:
    """The event loop that will run while the present caller waits, or None."""
    try:
        return None if blocking.drivers else sys.modules["asyncio"].get_running_loop()
    except RuntimeError:  # a run has roamed away from its loop
        return None
