"""Runs many of rlmesh's coroutines inside one, so that lanes overlap under either driver.

Invariants:
- Coroutines run one at a time, on the driver's thread, so what they share needs no locks.
- Only `spawn` and a future's `wake` may come from other threads.
- The first failure is raised once every other coroutine has been interrupted and has ended.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Coroutine, Generator, Iterable
from functools import partial
from typing import Any, TypeVar

from rlmesh._runtime.future import AwaitInTask, Future, Interruption
from rlmesh._runtime.poller import Poller

T = TypeVar("T")
Job = Coroutine[Any, Any, object]
"""A coroutine that awaits only rlmesh's own futures, and whose result is not wanted."""


def next_turn() -> Future[None]:
    """Awaiting this lets every other coroutine that is ready go first."""
    turn: Future[None] = Future()
    turn.finish()
    return turn


class _Idle(Future[None]):
    """The wait of a scheduler that has nothing ready. A blocking driver spends it in the poller."""

    __slots__ = ("_poller",)

    def __init__(self, poller: Poller) -> None:
        super().__init__()
        self._poller = poller

    def fetch(self) -> None:
        self._poller.poll_until(self)

    def abandon(self) -> None:
        self.finish()


class Scheduler:
    """Takes turns among its coroutines, in the order in which they become ready.

    A scheduler under a blocking driver may be given a poller, which it runs while it is idle.
    """

    def __init__(self, poller: Poller | None = None) -> None:
        self._poller = poller
        self._waiting: dict[Job, Future[Any]] = {}
        self._ready: deque[tuple[Job, Future[Any] | None]] = deque()
        self._wakeup = Future[None]()

    def spawn(self, job: Job) -> None:
        """Add a coroutine, which starts once `run` gets to it. Any thread may call this."""
        self._wake(job, None)

    def _wake(self, job: Job, future: Future[Any] | None) -> None:
        self._ready.append((job, future))
        self._wakeup.finish()

    async def run(self) -> None:
        """Run until no coroutine is left."""
        poller, turns = self._poller, 0
        try:
            while self._ready or self._waiting:
                if not self._ready:
                    self._wakeup = wakeup = Future() if poller is None else _Idle(poller)
                    if not self._ready:
                        await wakeup
                    continue
                if poller is not None and (turns := turns + 1) % 1024 == 0:
                    poller.poll()  # so that busy coroutines cannot starve the sockets
                job, future = self._ready.popleft()
                if future is None or self._waiting.get(job) is future:  # it may be woken twice
                    while (in_task := self._advance(job)) is not None:
                        await _Relay(in_task)
        except BaseException:
            self._interrupt()
            raise

    def _advance(self, job: Job) -> Future[Any] | None:
        """Run `job` up to its next wait. Returns that wait if only the driver's task can do it."""
        self._waiting.pop(job, None)
        try:
            future: Future[Any] = job.send(None)
        except StopIteration:
            return None
        self._waiting[job] = future
        if type(future) is AwaitInTask:
            return future
        future.wake = wake = partial(self._wake, job, future)
        future.start()
        if future.done:
            wake()
        return None

    def _interrupt(self) -> None:
        """Unwind every coroutine at once. None of them gets to wait for anything more."""
        for job, future in self._waiting.items():
            future.wake = None
            future.abandon()
            with contextlib.suppress(BaseException):
                while True:
                    job.throw(Interruption())
        for job, _ in self._ready:
            job.close()
        self._waiting.clear()
        self._ready.clear()


class _Relay:
    """Hands a future to the driver, and leaves its result for the coroutine that made it."""

    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def __await__(self) -> Generator[Future[Any], None, None]:
        yield self._future


async def gather(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run `jobs` concurrently, and return their results in order.

    It may itself be one of a scheduler's coroutines.
    """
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
