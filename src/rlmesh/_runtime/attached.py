"""Gives an object a companion for its lifetime, without touching the object itself."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Attached(Generic[T]):
    """Goes by identity, as envs need not be hashable. An attribute would break their pickling."""

    def __init__(self, make: Callable[[str], T], retire: Callable[[T], object] = id) -> None:
        self._make, self._retire = make, retire
        self._companions: dict[int, T] = {}

    def __call__(self, owner: object) -> T:
        key = id(owner)
        if (companion := self._companions.get(key)) is None:
            companion = self._make(type(owner).__name__)
            with contextlib.suppress(TypeError):  # it has no weak references, so gets one each time
                weakref.finalize(owner, self._forget, key).atexit = False
                companion = self._companions.setdefault(key, companion)
        return companion

    def _forget(self, key: int) -> None:
        if (companion := self._companions.pop(key, None)) is not None:
            self._retire(companion)
