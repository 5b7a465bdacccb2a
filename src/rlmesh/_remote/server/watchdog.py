"""Notices calls that take long, or that outlive their client, and says where they are."""

from __future__ import annotations

import logging
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

from rlmesh._remote.options import SLOW_SECONDS
from rlmesh._runtime.timers import DeadlineTimer

_ROUND_SECONDS = 5.0
_PACKAGE = str(Path(__file__).parents[2])
_log = logging.getLogger("rlmesh")


class Line(Protocol):
    @property
    def sending(self) -> bool: ...

    def has_ended(self) -> bool: ...


class ClientSession(Protocol):
    """One client's stream."""

    @property
    def stream(self) -> Line: ...

    in_flight: set[Any]
    """Requests, each with its `kind` and when it was `received`, by `perf_counter_ns`."""

    def run(self) -> None: ...


class Watchdog:
    def __init__(self, sessions: set[ClientSession]) -> None:
        self._sessions = sessions
        self._logged: weakref.WeakSet[Any] = weakref.WeakSet()
        self.alarm = DeadlineTimer(self._make_round)

    def wake(self) -> None:
        self.alarm.set(min(self.alarm.deadline, time.monotonic() + _ROUND_SECONDS))

    def finds_stuck_call(self) -> bool:
        """A slow call is not stuck. One is, once its client has given up on it. Both are logged."""
        found, news = False, None
        for session in self._sessions.copy():
            for request in session.in_flight.copy():
                seconds = (time.perf_counter_ns() - request.received) / 1e9
                stuck = seconds > 0.5 and session.stream.has_ended()
                found |= stuck
                if (stuck or seconds > SLOW_SECONDS) and request not in self._logged:
                    self._logged.add(request)
                    news = request.kind, seconds, ", and its client has left" * stuck
        if news:
            _log.warning("%s has run for %.2g s%s\n%s", *news, "".join(_hosted_stacks()).rstrip())
        return found

    def _make_round(self) -> None:
        self.finds_stuck_call()
        if self._sessions:
            self.wake()


def _hosted_stacks() -> Collection[str]:
    """Where each thread is that we have called into the user's code on."""
    stacks = set()
    for frame in sys._current_frames().values():
        frames = traceback.extract_stack(frame)
        ours = [i for i, entry in enumerate(frames) if entry.filename.startswith(_PACKAGE)]
        theirs = frames[ours[-1] + 1 :] if ours else []
        if theirs and theirs[0].filename != threading.__file__:
            stacks.add("".join(traceback.format_list(theirs)))
    return stacks
