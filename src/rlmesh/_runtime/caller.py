"""Who is waiting, so that a wait which could never end is refused instead."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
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
    poller: Any = None
    poller_depth = 0
    """The number of `drivers` at which a wait goes to the poller."""


blocking = _Blocking()
"""How many sync calls this thread is inside. Its event loop, if it has one, is then stuck."""


@contextlib.contextmanager
def polled_by(poller: Any) -> Iterator[None]:
    outer = blocking.poller, blocking.poller_depth
    blocking.poller, blocking.poller_depth = poller, blocking.drivers
    try:
        yield
    finally:
        blocking.poller, blocking.poller_depth = outer
        poller.close()


def awaiting_loop() -> Any:
    """The event loop or the poller that will run while the present caller waits, or None."""
    if blocking.drivers:
        return blocking.poller if blocking.drivers == blocking.poller_depth else None
    try:
        return sys.modules["asyncio"].get_running_loop()
    except RuntimeError:  # a run has roamed away from its loop
        return None
