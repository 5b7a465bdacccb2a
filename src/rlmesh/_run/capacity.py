"""How many of a run's lanes may have an episode open on one instance of a model."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable


class Capacity:
    """A first-come, first-served semaphore whose size may change as the model is watched."""

    def __init__(self, most: float = math.inf, advice: str = "") -> None:
        self.most, self.advice = most, advice
        self.provisional = False
        """The limit holds only until the model's first prediction has been seen."""
        self.held = 0
        self._waiting: deque[Callable[[], None]] = deque()

    def try_acquire(self) -> bool:
        free = self.held < self.most and not self._waiting
        self.held += free
        return free

    def acquire_later(self, granted: Callable[[], None]) -> None:
        self._waiting.append(granted)

    def release(self) -> None:
        self.held -= 1
        self._grant()

    def resize(self, most: float, *, provisional: bool = False) -> None:
        self.most, self.provisional = most, provisional
        self._grant()

    def _grant(self) -> None:
        while self._waiting and self.held < self.most:
            self.held += 1
            self._waiting.popleft()()
