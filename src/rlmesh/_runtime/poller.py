"""Lets a blocking scheduler read same-host links on its own thread, which spares each a hop."""

from __future__ import annotations

import os
import select
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from rlmesh._core.link import Waiter
from rlmesh._runtime.future import Future
from rlmesh._runtime.machine import cores


def new_waiter() -> Waiter:
    return Waiter(sys.platform == "linux" and cores() > 1)


class Poller:
    """It has the three methods of an event loop by which a link is watched. Linux only."""

    def __init__(self) -> None:
        self._epoll, self._waiter = select.epoll(), new_waiter()
        self._knocks = open(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+b", 0)  # noqa: SIM115
        self._readers: dict[int, Callable[[], object]] = {}
        self._errands: deque[Callable[[], object]] = deque()
        self._closed = False
        self.add_reader(self._knocks, self._answer_knock)

    def add_reader(self, file: Any, read: Callable[..., object], *arguments: Any) -> None:
        self._readers[file.fileno()] = partial(read, *arguments)
        self._epoll.register(file, select.EPOLLIN)

    def remove_reader(self, file: Any) -> None:
        self._epoll.unregister(file)
        del self._readers[file.fileno()]

    def call_soon_threadsafe(self, errand: Callable[[], object]) -> None:
        if self._closed:
            raise RuntimeError("the poller is closed")
        self._errands.append(errand)
        self._knock()

    def _knock(self) -> None:
        os.eventfd_write(self._knocks.fileno(), 1)

    def _answer_knock(self) -> None:
        self._knocks.read(8)
        while self._errands:
            self._errands.popleft()()

    def read(self) -> None:
        for fd, _ in self._epoll.poll(0, 256):
            if read := self._readers.get(fd):  # an errand may have removed it
                read()

    def read_until(self, bell: Future[None]) -> None:
        """Block until `bell` is done, by a message that is read here or by another thread."""
        while True:
            bell.wake = self._knock
            if bell.done:
                return
            self._waiter.wait(self._epoll.fileno())
            bell.wake = None
            self.read()
            if bell.done:
                return

    def close(self) -> None:
        self._closed = True
        self._answer_knock()
        self._readers.clear()

    def __del__(self) -> None:
        self._knocks.close()
