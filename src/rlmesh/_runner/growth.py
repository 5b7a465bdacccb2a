"""`workers="auto"`: doubles the workers for as long as that pays."""

from __future__ import annotations

import time
from collections.abc import Callable

from rlmesh._runner.dispatcher import EpisodeDispatcher, Slot
from rlmesh._runtime.machine import available_memory
from rlmesh._runtime.timers import Sleep

MOST_AUTO = 256
_WORTHWHILE = 1.2
_GLANCE, _LEAST_SECONDS, _LEAST_STEPS = 0.05, 0.75, 10


async def _steps_per_second(shift: EpisodeDispatcher, steps: Callable[[], int]) -> float:
    while not all(station.ready for station in shift.stations):
        await Sleep(_GLANCE)
    began, before = time.monotonic(), steps()
    await Sleep(_LEAST_SECONDS)
    while steps() - before < _LEAST_STEPS * len(shift.stations):
        await Sleep(_GLANCE)
    return (steps() - before) / (time.monotonic() - began)


async def grow(
    shift: EpisodeDispatcher, hire: Callable[[], Slot], steps: Callable[[], int], most: int
) -> None:
    at_first, hired = available_memory(), 1
    best = await _steps_per_second(shift, steps)
    # As many again would take at most what has been taken so far, and must leave as much free.
    while hired < most and not available_memory() < 2 * (at_first - available_memory()):
        newcomers = [hire() for _ in range(min(hired, most - hired))]
        for station in newcomers:
            shift.add(station)
        rate = await _steps_per_second(shift, steps)
        if rate < best * _WORTHWHILE ** (len(newcomers) / hired):
            for station in newcomers:
                station.dismissed = True
            return
        best, hired = rate, hired + len(newcomers)
