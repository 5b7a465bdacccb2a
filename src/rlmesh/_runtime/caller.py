"""Says which thread and task are waiting for a coroutine, and which loop runs while they do."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from rlmesh._runtime.poller import EventLoop, Poller


class Caller:
    """A waiting thread, and its asyncio task if the wait is async.

    Comparing two of them lets a wait that could never end be refused instead.
    """

    __slots__ = ("task", "thread")

    def __init__(self, thread: int, task: object) -> None:
        self.thread, self.task = thread, task

    @classmethod
    def now(cls, *, blocking: bool) -> Caller:
        """The present thread and, unless it is about to block, its present task."""
        # An async caller has imported asyncio. A sync one need not pay for that.
        task = None if blocking else sys.modules["asyncio"].current_task()
        return cls(threading.get_ident(), task)

    def would_block(self, other: Caller) -> bool:
        """Whether our waiting would keep `other` from going on."""
        return self.thread == other.thread and (
            self.task is None or other.task is None or self.task is other.task
        )


class _ThreadState(threading.local):
    """What the present thread is waiting in."""

    sync_calls = 0
    """How many sync calls it is inside. Its asyncio loop, if it has one, is then blocked."""
    poller: EventLoop | None = None
    poller_depth = 0
    """The number of `sync_calls` at which a wait goes to the poller."""


this_thread = _ThreadState()


@contextlib.contextmanager
def polled_by(poller: Poller) -> Iterator[None]:
    """Make `poller` the `awaiting_loop` of the present sync call, and close it afterwards."""
    outer = this_thread.poller, this_thread.poller_depth
    this_thread.poller, this_thread.poller_depth = poller, this_thread.sync_calls
    try:
        yield
    finally:
        this_thread.poller, this_thread.poller_depth = outer
        poller.close()


def awaiting_loop() -> EventLoop | None:
    """The asyncio loop or the poller that will run while the present caller waits, if any."""
    if this_thread.sync_calls:
        return this_thread.poller if this_thread.sync_calls == this_thread.poller_depth else None
    try:
        loop: EventLoop = sys.modules["asyncio"].get_running_loop()
    except RuntimeError:  # an async run is continuing inline, on another thread than its loop's
        return None
    return loop
