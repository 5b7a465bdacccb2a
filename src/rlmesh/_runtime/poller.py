"""Lets a blocking scheduler read same-host links on its own thread, saving a hop for each reply."""

from __future__ import annotations

import os
import select
import sys
from collections import deque
from collections.abc import Callable
from typing import Protocol

from rlmesh._core.link import Waiter
from rlmesh._runtime.future import Future
from rlmesh._runtime.machine import cores


def new_waiter() -> Waiter:
    """Something to wait on a socket with. It spins before it sleeps, given a core to spare."""
    return Waiter(sys.platform == "linux" and cores() > 1)


class HasFileno(Protocol):
    """A socket or a file."""

    def fileno(self) -> int: ...


class EventLoop(Protocol):
    """The methods of an asyncio loop by which a socket is watched. A `Poller` has them too."""

    def add_reader(self, file: HasFileno, read: Callable[[], object], /) -> object: ...

    def remove_reader(self, file: HasFileno, /) -> object: ...

    def call_soon_threadsafe(self, callback: Callable[[], object], /) -> object: ...


class Poller:
    """An `EventLoop` over epoll, which a scheduler runs whenever it is idle. It needs Linux."""

    def __init__(self) -> None:
        self._epoll, self._waiter = select.epoll(), new_waiter()
        self._wakeup = open(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+b", 0)  # noqa: SIM115
        self._readers: dict[int, Callable[[], object]] = {}
        self._callbacks: deque[Callable[[], object]] = deque()
        self._closed = False
        self.add_reader(self._wakeup, self._run_callbacks)

    def add_reader(self, file: HasFileno, read: Callable[[], object]) -> None:
        self._readers[file.fileno()] = read
        self._epoll.register(file, select.EPOLLIN)

    def remove_reader(self, file: HasFileno) -> None:
        self._epoll.unregister(file)
        del self._readers[file.fileno()]

    def call_soon_threadsafe(self, callback: Callable[[], object]) -> None:
        if self._closed:
            raise RuntimeError("the poller is closed")
        self._callbacks.append(callback)
        self._wake()

    def _wake(self) -> None:
        os.eventfd_write(self._wakeup.fileno(), 1)

    def _run_callbacks(self) -> None:
        self._wakeup.read(8)
        while self._callbacks:
            self._callbacks.popleft()()

    def poll(self) -> None:
        """Call the reader of each file that has something to read, without blocking."""
        for fd, _ in self._epoll.poll(0, 256):
            if read := self._readers.get(fd):  # an earlier callback may have removed it
                read()

    def poll_until(self, future: Future[None]) -> None:
        """Block until `future` is finished, by a reader called here or by another thread."""
        while True:
            future.wake = self._wake
            if future.done:
                return
            self._waiter.wait(self._epoll.fileno())
            future.wake = None
            self.poll()
            if future.done:
                return

    def close(self) -> None:
        """Run the callbacks that are still queued, and refuse any more."""
        self._closed = True
        self._run_callbacks()
        self._readers.clear()

    def __del__(self) -> None:
        self._wakeup.close()
