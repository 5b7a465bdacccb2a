"""Gathers the observations of many episodes into one call of a model. Runs and servers share it.

The first lane to ask is the leader: it waits for the others, makes the call, and hands them their
results. It waits for at most half the model's measured time, beyond which a second call is cheaper,
and only for lanes that are due back by then, going by how long lanes have lately been away. So envs
with steady step times stay in one batch, and a stalled lane or an idle client holds nobody up.

Steady envs that began at different times would stay in separate batches for good, and queue for the
model. So where lanes are punctual, a few wait for many: for up to twice the model's time.
"""

from __future__ import annotations

import bisect
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar

from rlmesh._episode.resources import LaneCounter
from rlmesh._runtime.future import Future
from rlmesh._runtime.scheduler import next_turn
from rlmesh._runtime.timers import DeadlineTimer

Row = TypeVar("Row")
MAX_BATCH = 256
_FIRST_LINGER, _LEAST_LINGER, _MOST_LINGER = 0.05, 0.0005, 0.25
_PUNCTUAL = 0.2  # how far lanes' time away may be from the usual, as a share of it
_MOST_STRETCH = 4  # how many times longer than usual a few lanes may wait for many


async def _refuse(rows: Sequence[object]) -> list[Any]:
    return [RuntimeError("the model is closed") for _ in rows]


class Batcher(Generic[Row]):
    """Turns many lanes' separate requests into batches, without waiting long for any of them."""

    def __init__(
        self, call: Callable[[list[Row]], Awaitable[list[Any]]], lanes: LaneCounter | None
    ) -> None:
        """`call` gives a result for each row, which may be an exception for that row alone."""
        self._call: Callable[[list[Row]], Awaitable[list[Any]]] = call
        self._lanes = lanes
        self._rows: list[tuple[Row, Future[Any]]] = []
        self._gathering: Future[None] | None = None
        self._in_flight: Future[None] | None = None
        self._departures: deque[float] = deque(maxlen=16 * MAX_BATCH)  # when absent lanes left
        self._away: float | None = None  # the usual time from an answer to the lane's next row
        self._jitter = 1.0  # how far a lane's time away is from the usual, as a share of it
        self._linger, self._deadline = _FIRST_LINGER, 0.0
        self._timer = DeadlineTimer(self._stop_waiting)
        if lanes is not None:
            lanes.listeners.append(self._stop_waiting_if_complete)

    def close(self) -> None:
        self._timer.close()
        self._call = _refuse  # which lets go of the model

    def _someone_is_due(self) -> bool:
        departures, away = self._departures, self._away
        return away is not None and bool(departures) and departures[0] + away <= self._deadline

    def _worth_waiting_until(self) -> float:
        now, away = time.monotonic(), self._away
        if away is None or self._jitter > _PUNCTUAL:
            return now + self._linger
        due = bisect.bisect(self._departures, now + _MOST_STRETCH * self._linger - away)
        return now + self._linger * max(_MOST_STRETCH * due / (due + len(self._rows)), 1)

    def _is_complete(self) -> bool:
        """Whether nobody else is worth waiting for."""
        count, lanes = len(self._rows), self._lanes
        if count >= MAX_BATCH or (lanes is not None and count >= lanes.active - lanes.parked):
            return True
        return not (self._someone_is_due() or (lanes is not None and self._away is None))

    def _stop_waiting_if_complete(self) -> None:
        if self._gathering is not None and self._is_complete():
            self._stop_waiting()

    def _stop_waiting(self) -> None:
        if (gathering := self._gathering) is not None:
            gathering.finish()

    def _note_return(self, left: float | None) -> None:
        """Learn how long a lane has been away, given when its last answer was."""
        departures = self._departures
        if left is None:  # it begins an episode, and so is likely the lane that left longest ago
            if not departures:
                return
            left = departures.popleft()
        elif (place := bisect.bisect(departures, left)) and departures[place - 1] == left:
            del departures[place - 1]
        away = time.monotonic() - left
        if usual := self._away:
            self._jitter += 0.02 * (min(abs(away / usual - 1), 1) - self._jitter)
            away = 0.9 * usual + 0.1 * min(away, 4 * usual)
        self._away = away

    async def ask(self, row: Row, left: float | None) -> tuple[Any, float]:
        """The row's result and its time, which is to be `left` for the episode's next row."""
        self._note_return(left)
        answer: Future[tuple[Any, float]] = Future()
        self._rows.append((row, answer))
        if len(self._rows) == 1:
            await self._lead()
            return answer.result()
        self._stop_waiting_if_complete()
        return await answer

    async def _lead(self) -> None:
        """Wait for the batch to fill, call the model, and hand out the results."""
        try:
            await self._gather()
        finally:
            waiting, self._rows = self._rows, []
        in_flight: Future[None] = Future()
        self._in_flight = in_flight
        try:
            for start in range(0, len(waiting), MAX_BATCH):
                rows, answers = zip(*waiting[start : start + MAX_BATCH], strict=True)
                began = time.monotonic()
                results = await self._call(list(rows))
                ended = time.monotonic()
                self._linger = min(max((ended - began) / 2, _LEAST_LINGER), _MOST_LINGER)
                self._departures.extend([ended] * len(rows))
                for answer, result in zip(answers, results, strict=True):
                    failed = isinstance(result, BaseException)
                    answer.finish(None if failed else (result, ended), result if failed else None)
        finally:
            self._in_flight = None
            in_flight.finish()

    async def _gather(self) -> None:
        if self._in_flight is not None:
            await self._in_flight
        if self._lanes is None or self._lanes.active > 1:
            await next_turn()
        self._deadline = self._worth_waiting_until()
        if self._is_complete():
            return
        self._gathering = Future()
        self._timer.set(self._deadline)
        try:
            await self._gathering
        finally:
            self._gathering = None
            self._timer.set(math.inf)
        while time.monotonic() >= self._deadline and self._someone_is_due():
            self._departures.popleft()  # it did not come, so do not wait for it again
