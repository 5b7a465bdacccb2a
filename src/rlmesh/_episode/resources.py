"""What the lanes of a task share: its telemetry, its cleanup, and the counts that pace them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rlmesh.results.advisories import Advisories
from rlmesh.results.telemetry import Telemetry


class LaneCounter:
    def __init__(self, *, survives_errors: bool = False) -> None:
        self.survives_errors = survives_errors
        """One lane's failure does not end the others, so it must not be blamed on them."""
        self.active = 0
        """Lanes that have work."""
        self.parked = 0
        """Those among them that are waiting for all the others, to step in lockstep."""
        self.in_lockstep = False
        self.watchers: list[Callable[[], None]] = []

    def change(self, *, active: int = 0, parked: int = 0) -> None:
        self.active += active
        self.parked += parked
        for watcher in self.watchers:
            watcher()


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


@dataclass(frozen=True, slots=True)
class TaskResources:
    """What the ports of one session share."""

    telemetry: Telemetry = field(default_factory=Telemetry)
    advisories: Advisories = field(default_factory=Advisories)
    lane_counter: LaneCounter = field(default_factory=LaneCounter)
