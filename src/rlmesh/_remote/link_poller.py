"""Lets a model server's own thread read every same-host link, which spares each request a hop."""

from __future__ import annotations

import os
import select
from collections.abc import Callable

from rlmesh._remote.same_host import new_waiter
from rlmesh._run.pending import Pending


class LinkPoller:
    def __init__(self) -> None:
        self._epoll, self._waiter = select.epoll(), new_waiter()
        self._knocks = open(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+b", 0)  # noqa: SIM115
        self._readers: dict[int, Callable[[], object]] = {}
        self.add(self._knocks.fileno(), lambda: self._knocks.read(8))

    def add(self, fd: int, read: Callable[[], object]) -> None:
        self._readers[fd] = read
        self._epoll.register(fd, select.EPOLLIN)

    def remove(self, fd: int) -> None:
        self._epoll.unregister(fd)
        del self._readers[fd]

    def _knock(self) -> None:
        os.eventfd_write(self._knocks.fileno(), 1)

    def read(self) -> None:
        for fd, _ in self._epoll.poll(0, 256):
            self._readers[fd]()

    def read_until(self, bell: Pending[None]) -> None:
        """Block until `bell` is done, by a request that is read here or by another thread."""
        while True:
            bell.wake = self._knock
            if bell.done:
                return
            self._waiter.wait(self._epoll.fileno())
            bell.wake = None
            self.read()
            if bell.done:
                return

    def __del__(self) -> None:
        self._knocks.close()
