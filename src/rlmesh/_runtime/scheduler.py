"""Many of our coroutines inside one, so that lanes overlap under either driver.

Invariants:
- Coroutines run one at a time, on the driver's thread, so what they share needs no locks.
- Only `spawn` and a pending's `wake` may come from other threads.
- The first failure is raised once every other coroutine has been interrupted and has ended.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Coroutine, Iterable
from functools import partial
from typing import Any, Protocol, TypeVar

from rlmesh._runtime.future import AwaitInTask, Future, Interruption

T = TypeVar("T")
Job = Coroutine[Any, Any, object]


def next_turn() -> Future[None]:
    """Awaiting this lets every other coroutine that is ready go first."""
    turn: Future[None] = Future()
    turn.finish()
    return turn


class Inbox(Protocol):
    """Where a blocking scheduler looks for more coroutines to spawn."""

    def read(self) -> None: ...

    def read_until(self, bell: Future[None]) -> None: ...


class _Idle(Future[None]):
    __slots__ = ("_inbox",)

    def __init__(self, inbox: Inbox) -> None:
        super().__init__()
        self._inbox = inbox

    def pump(self) -> None:
        self._inbox.read_until(self)

    def abandon(self) -> None:
        self.finish()


class Scheduler:
    def __init__(self, inbox: Inbox | None = None) -> None:
        self._inbox = inbox
        self._waiting: dict[Job, Future[Any]] = {}
        self._ready: deque[tuple[Job, Future[Any] | None]] = deque()
        self._bell = Future[None]()

    def spawn(self, job: Job) -> None:
        self._wake(job, None)

    def _wake(self, job: Job, pending: Future[Any] | None) -> None:
        self._ready.append((job, pending))
        self._bell.finish()

    async def run(self) -> None:
        """Until no coroutine is left."""
        inbox, jobs = self._inbox, 0
        try:
            while self._ready or self._waiting:
                if not self._ready:
                    self._bell = bell = Future() if inbox is None else _Idle(inbox)
                    if not self._ready:
                        await bell
                    continue
                if inbox is not None and (jobs := jobs + 1) % 1024 == 0:
                    inbox.read()  # however busy others keep us
                job, pending = self._ready.popleft()
                if pending is None or self._waiting.get(job) is pending:  # it may be woken twice
                    while (foreign := self._advance(job)) is not None:
                        await _Relay(foreign)
        except BaseException:
            self._interrupt()
            raise

    def _advance(self, job: Job) -> Future[Any] | None:
        """Run `job` up to its next wait. Returns that if only the driver can see to it."""
        self._waiting.pop(job, None)
        try:
            pending: Future[Any] = job.send(None)
        except StopIteration:
            return None
        self._waiting[job] = pending
        if type(pending) is AwaitInTask:
            return pending
        pending.wake = wake = partial(self._wake, job, pending)
        pending.start()
        if pending.done:
            wake()
        return None

    def _interrupt(self) -> None:
        for job, pending in self._waiting.items():
            pending.wake = None
            pending.abandon()
            with contextlib.suppress(BaseException):
                while True:
                    job.throw(Interruption())
        for job, _ in self._ready:
            job.close()
        self._waiting.clear()
        self._ready.clear()


class _Relay:
    """Hands a pending to the driver, and leaves its result for the coroutine that made it."""

    def __init__(self, pending: Future[Any]) -> None:
        self._pending = pending

    def __await__(self) -> Any:
        yield self._pending


async def gather(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The results of `jobs`, in order. It may itself be one of a scheduler's coroutines."""
    jobs = list(jobs)
    if len(jobs) == 1:
        return [await jobs[0]]
    results: list[Any] = [None] * len(jobs)

    async def keep(index: int, job: Coroutine[Any, Any, T]) -> None:
        results[index] = await job

    scheduler = Scheduler()
    for index, job in enumerate(jobs):
        scheduler.spawn(keep(index, job))
    try:
        await scheduler.run()
    finally:
        for job in jobs:
            job.close()  # in case it never started
    return results
