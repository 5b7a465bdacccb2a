"""Lanes at work on one queue of episodes, of one task or of many.

Invariants:
- A station counts in the crowd only while it has an episode, or is about to take one.
- Nothing is played until every task with saved episodes has been checked.
- A station takes an episode only once its env is ready, so one that never starts holds nothing up.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from rlmesh._episode.lane import Lane
from rlmesh._episode.resources import Capacity, LaneCounter
from rlmesh._rlmesh import NoRoomError, RetryableError
from rlmesh._runner.connected import Connected
from rlmesh._runner.task_run import TaskRun
from rlmesh._runtime.caller import polled_by
from rlmesh._runtime.driver import Cleanup, Driver
from rlmesh._runtime.future import Future
from rlmesh._runtime.poller import Poller
from rlmesh._runtime.scheduler import Job, Scheduler

R = TypeVar("R")


class Slot:
    """Where one episode at a time is played. This one keeps its lane, and a worker changes it."""

    def __init__(
        self, evaluation: TaskRun | None = None, lane: Lane | None = None, share: int = 0
    ) -> None:
        """`share` says which of its task's episodes it may play, if they are shared out."""
        self.evaluation, self.lane, self.share = evaluation, lane, share
        self.ready = lane is not None
        self.active = self.dismissed = False

    async def prepare(self, evaluation: TaskRun) -> bool:
        """Get ready for that task. Returns False if this station has no part in the run."""
        assert self.lane is not None
        await self.lane.reconnect()
        return True

    async def leave(self) -> None:
        """The run goes on without it."""


class _AllPlayed(Exception):
    """Ends a shift, interrupting the stations that are still waiting."""


class EpisodeDispatcher:
    def __init__(
        self, evaluations: Sequence[TaskRun], lane_counter: LaneCounter, driver: Driver
    ) -> None:
        self.stations: list[Slot] = []
        self._open, self._lane_counter, self._driver = list(evaluations), lane_counter, driver
        self._unchecked = [one for one in evaluations if one.unchecked]
        self._idle: list[Future[None]] = []
        self._alone, self._wrapping = False, 0

    async def run(self, stations: Sequence[Slot], manager: Job | None = None) -> None:
        """`manager` runs beside the stations, and may `add` more."""
        self._alone = len(stations) == 1 and manager is None
        jobs = [*map(self._enrol, stations), *filter(None, [manager])]
        try:
            with contextlib.suppress(_AllPlayed):
                await (jobs[0] if self._alone else self._run_together(jobs))
                raise RuntimeError("every worker has been lost, with episodes left to play")
        finally:
            self._lane_counter.active = self._lane_counter.parked = 0

    async def _run_together(self, jobs: Sequence[Job]) -> None:
        poller = Poller() if self._driver.blocking and sys.platform == "linux" else None
        self._scheduler = Scheduler(poller)
        for job in jobs:
            self._scheduler.spawn(job)
        with contextlib.nullcontext() if poller is None else polled_by(poller):
            await self._scheduler.run()

    def add(self, station: Slot) -> None:
        self._scheduler.spawn(self._enrol(station))

    def _enrol(self, station: Slot) -> Job:
        self.stations.append(station)
        self._set_active(station, station.ready)
        return self._work(station)

    def _set_active(self, station: Slot, active: bool) -> None:
        if station.active != active:
            station.active = active
            self._lane_counter.change(active=1 if active else -1)

    def _wake_the_idle(self) -> None:
        while self._idle:
            self._idle.pop().finish()

    def _choose(self, station: Slot) -> TaskRun | None:
        """A station stays with its task while it can, as building an env takes time."""
        held, share = station.evaluation, station.share
        if held is not None and (not held.met or (held.has_work(share) and not self._unchecked)):
            return held
        staff = Counter(other.evaluation for other in self.stations if other is not station)
        unvisited = [one for one in self._unchecked or self._open if not (one.met or staff[one])]
        if unvisited:
            return unvisited[0]
        if held is not None and held.has_work(share):
            return held
        wanting = [one for one in self._open if one.has_work(share)]
        return max(wanting, key=lambda one: one.unplayed / (staff[one] + 1), default=None)

    async def _work(self, station: Slot) -> None:
        while not (station.dismissed and len(self.stations) > 1):
            evaluation = self._choose(station)
            if evaluation and not (station.ready and evaluation is station.evaluation):
                # A lockstep env's lanes all lose it together, and must come back together.
                self._set_active(station, station.active and self._lane_counter.in_lockstep)
                if not await self._prepare(station, evaluation):
                    break
            elif evaluation is None or self._unchecked:
                self._set_active(station, False)
                self._idle.append(news := Future[None]())
                await news
                continue
            else:
                await self._play(station, evaluation)
            if evaluation.finished and evaluation in self._open:
                self._set_active(station, False)
                await self._wrap_up(evaluation)
        self._set_active(station, False)
        self.stations.remove(station)
        self._wake_the_idle()
        await station.leave()

    async def _play(self, station: Slot, evaluation: TaskRun) -> None:
        """One episode, once the model has room for it."""
        assert station.lane is not None
        capacity = station.lane.capacity
        if not capacity.try_acquire():
            await self._wait_for_room(station, capacity)
            if (
                capacity.most < math.inf
                and not capacity.provisional
                and evaluation.pair is not None
            ):
                evaluation.pair.resources.advisories.warn(capacity.advice)
        try:
            if evaluation.has_work(station.share):
                self._set_active(station, True)
                index, attempt = evaluation.take(station.share)
                station.ready = await evaluation.play(
                    station.lane, index, attempt, alone=self._alone
                )
        finally:
            capacity.release()
        if not station.ready:
            self._wake_the_idle()

    async def _wait_for_room(self, station: Slot, capacity: Capacity) -> None:
        def admit() -> None:
            self._set_active(station, True)  # at once, or a vector env would step without it
            admitted.finish()

        admitted = Future[None]()
        self._set_active(station, False)
        capacity.acquire_later(admit)
        await admitted

    async def _prepare(self, station: Slot, evaluation: TaskRun) -> bool:
        station.evaluation, station.ready = evaluation, False
        tries = max(evaluation.options.retries + (station.lane is None), 1)
        while not station.ready:
            try:
                if not await station.prepare(evaluation):
                    return False
                station.ready = True
            except Exception as error:
                crowded = isinstance(error, NoRoomError)
                bearable = isinstance(error, RetryableError) and evaluation.options.survives_errors
                if bearable and not crowded and (tries := tries - 1):
                    continue
                needed = self.stations == [station] or evaluation.queue.shares > 1
                if needed or not (bearable or crowded):
                    evaluation.name_task_in(error)
                    raise
                evaluation.card.advisories.warn(f"the run goes on with a lane less: {error}")
                return False
        if self._unchecked:
            self._unchecked = [one for one in self._unchecked if one.unchecked]
            self._wake_the_idle()
        return True

    async def _wrap_up(self, evaluation: TaskRun) -> None:
        self._open.remove(evaluation)
        if self._open:  # the last is left to the run's own ending
            self._wrapping += 1
            await evaluation.wrap_up()
            self._wrapping -= 1
        quitting = evaluation.quitting and not any(one.playing for one in self._open)
        if not self._wrapping and (quitting or not self._open):
            raise _AllPlayed


async def play_on(evaluation: TaskRun, pair: Connected, driver: Driver) -> None:
    """One task, on the lanes that it came with."""
    await evaluation.meet(pair, pair.lanes[0])
    lanes = pair.lanes
    if evaluation.queue.shares > 1:
        stations = [Slot(evaluation, lane, share) for share, lane in enumerate(lanes)]
        stations = [station for station in stations if evaluation.has_work(station.share)]
    else:
        spares = evaluation.options.retries and evaluation.unplayed and len(lanes)
        stations = [Slot(evaluation, lane) for lane in lanes[: spares or evaluation.unplayed]]
    if stations:
        await EpisodeDispatcher([evaluation], pair.resources.lane_counter, driver).run(stations)


async def conduct(
    evaluations: Sequence[TaskRun],
    play: Cleanup,
    releases: Sequence[Cleanup],
    outcome: Callable[[], R],
    driver: Driver,
) -> R:
    """A whole run. However `play` ends, all is tidied, and an error carries what was finished."""
    error: BaseException | None = None
    try:
        await play()
        if driver.stopped:
            driver.raise_stop()
        for evaluation in evaluations:
            evaluation.card.conclude()
    except GeneratorExit:
        raise
    except BaseException as raised:
        error = raised
        if isinstance(error, SystemExit) and not error.code:  # or the script would exit with 0
            error.code = "rlmesh: sys.exit() was called before the run had finished"
    steps = [step for evaluation in evaluations for step in evaluation.endings()]
    if error := await driver.clean_up([*steps, *releases], error):
        vars(error)["partial_result"] = outcome()
        try:
            raise error
        finally:
            error = None  # else it would hold this frame, and this frame it
    return outcome()
