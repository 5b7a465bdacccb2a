"""What the lanes of a task share: telemetry, advisories, cleanup, and the counts that pace them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rlmesh._runtime.cleanup import CleanupStack
from rlmesh.results.run import Advisories
from rlmesh.results.telemetry import Telemetry


class LaneCounter:
    """Counts a run's busy lanes, so that a batch or a vector env knows how many to wait for."""

    def __init__(self, *, survives_errors: bool = False) -> None:
        self.survives_errors = survives_errors
        """One lane's failure does not end the others, so it must not be blamed on them."""
        self.active = 0
        """How many lanes have an episode to play."""
        self.parked = 0
        """How many of those are waiting for all the others, to step a vector env."""
        self.in_lockstep = False
        """Whether the lanes belong to a vector env, so that none can step without the rest."""
        self.listeners: list[Callable[[], None]] = []

    def change(self, *, active: int = 0, parked: int = 0) -> None:
        """Add to the counts, and tell the listeners."""
        self.active += active
        self.parked += parked
        for listener in self.listeners:
            listener()


class Capacity:
    """Limits how many lanes may have an episode open on one instance of a model.

    It is a first-come, first-served semaphore. Its size can change, because a model may turn out
    to keep state only once it has been seen to predict.
    """

    def __init__(self, limit: float = math.inf, advice: str = "") -> None:
        self.limit = limit
        self.advice = advice
        """What to tell a user whose lanes have to wait."""
        self.provisional = False
        """The limit holds only until the model's first prediction has been seen."""
        self.held = 0
        self._waiting: deque[Callable[[], None]] = deque()

    def try_acquire(self) -> bool:
        free = self.held < self.limit and not self._waiting
        self.held += free
        return free

    def acquire_later(self, granted: Callable[[], None]) -> None:
        """Join the queue. `granted` is called at the moment when the caller has a place."""
        self._waiting.append(granted)

    def release(self) -> None:
        self.held -= 1
        self._grant()

    def resize(self, limit: float, *, provisional: bool = False) -> None:
        self.limit, self.provisional = limit, provisional
        self._grant()

    def _grant(self) -> None:
        while self._waiting and self.held < self.limit:
            self.held += 1
            self._waiting.popleft()()


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskResources:
    """What an env and a model are given when they are connected for one task or session."""

    telemetry: Telemetry = field(default_factory=Telemetry)
    advisories: Advisories = field(default_factory=Advisories)
    lane_counter: LaneCounter = field(default_factory=LaneCounter)
    """The whole run's, since lanes of several tasks can share a batch."""
    cleanup: CleanupStack = field(default_factory=CleanupStack)
    """For whatever is opened for this task alone."""
