"""Keeps a value for an object as long as that lives, without touching the object itself."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Attached(Generic[T]):
    """Gives each object that it is called with a value of its own, made on first use.

    It goes by identity, as envs need not be hashable. An attribute would break their pickling.
    `make` is given the name of the object's class, and `release` the value once the object is gone.
    """

    def __init__(self, make: Callable[[str], T], release: Callable[[T], object] = id) -> None:
        self._make, self._release = make, release
        self._values: dict[int, T] = {}

    def __call__(self, owner: object) -> T:
        key = id(owner)
        if (value := self._values.get(key)) is None:
            value = self._make(type(owner).__name__)
            with contextlib.suppress(TypeError):  # it has no weak references, so gets one each time
                weakref.finalize(owner, self._forget, key).atexit = False
                value = self._values.setdefault(key, value)
        return value

    def _forget(self, key: int) -> None:
        if (value := self._values.pop(key, None)) is not None:
            self._release(value)
