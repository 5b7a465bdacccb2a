"""Stopping an evaluation from another thread, task or signal handler."""

from __future__ import annotations

import weakref
from collections.abc import Callable


class CancelToken:
    """Once cancelled, the sessions that hold this token raise `Cancelled`. It cannot be undone."""

    def __init__(self) -> None:
        self._cancelled = False
        self._listeners: set[weakref.WeakMethod[Callable[[], None]]] = set()

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        # No lock, so that a signal handler may call this.
        self._cancelled = True
        for reference in self._listeners.copy():
            if listener := reference():
                listener()

    def _subscribe(self, method: Callable[[], None]) -> None:
        self._listeners.add(weakref.WeakMethod(method, self._listeners.discard))
        if self._cancelled:
            method()
