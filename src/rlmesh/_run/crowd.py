"""How many lanes could still turn up, for whatever gathers them: a batch, or a lockstep env."""

from __future__ import annotations

from collections.abc import Callable


class Crowd:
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
