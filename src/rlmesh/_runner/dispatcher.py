"""Hands episodes to slots, until none is left.

Invariants:
- A slot counts as an active lane only while it has an episode, or is about to take one. One whose
  env is repeatable counts, and takes a place on the model, only once that env has been reset.
- Nothing is played until every task with saved episodes has been checked.
- A slot takes an episode only once its env is ready, so one that never starts holds nothing up.
"""

from __future__ import annotations

import contextlib
import math
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence

from rlmesh._episode.lane import Lane
from rlmesh._episode.resources import Capacity
from rlmesh._rlmesh import NoRoomError, RetryableError
from rlmesh._runner.resources import RunResources
from rlmesh._runner.task_run import TaskRun
from rlmesh._runtime.caller import polled_by
from rlmesh._runtime.future import Future
from rlmesh._runtime.poller import Poller
from rlmesh._runtime.scheduler import Job, Scheduler


class Slot:
    """A place where one episode at a time is played.

    This one keeps the task and the lane that it is given. A worker's slot can change them.
    """

    def __init__(self, task: TaskRun | None = None, lane: Lane | None = None, share: int = 0):
        self.task, self.lane = task, lane
        self.share = share
        """Which of its task's episodes it may play, if they are shared out."""
        self.ready = lane is not None
        """Whether its lane is connected to its task's env."""
        self.active = False
        self.dismissed = False
        """It is to leave once its present episode is over."""

    async def prepare(self, task: TaskRun) -> bool:
        """Get ready for that task. Returns False if this slot can have no part in the run."""
        assert self.lane is not None
        await self.lane.reconnect()
        return True

    async def leave(self) -> None:
        """Called when the run goes on without this slot."""


class SlotPool(ABC):
    """Where a run's slots come from: envs that it has at hand, or workers that it starts."""

    mixes_tasks = False
    """Whether its slots play all the tasks at once. If not, they play one task after another."""

    @abstractmethod
    async def open_slots(self, tasks: Sequence[TaskRun]) -> Sequence[Slot]:
        """The slots on which to play these tasks. Unless it mixes tasks, it is given one."""

    async def check(self, task: TaskRun) -> None:  # noqa: B027
        """Start a task ahead of its turn, which checks its saved episodes."""

    def manager(self, dispatcher: EpisodeDispatcher) -> Job | None:
        """A coroutine that runs beside the slots, and may add or dismiss some."""
        return None


class _AllPlayed(Exception):
    """Ends the dispatcher's run, and so interrupts the slots that are still waiting."""


class EpisodeDispatcher:
    """Runs a loop for each slot: choose a task, prepare for it, and play one of its episodes."""

    def __init__(self, tasks: Sequence[TaskRun], run: RunResources) -> None:
        self.slots: list[Slot] = []
        self._unfinished, self._run, self._lanes = list(tasks), run, run.lane_counter
        self._unchecked = [task for task in tasks if task.unchecked]
        self._idle: list[Future[None]] = []
        self._alone, self._finishing = False, 0

    async def run(self, slots: Sequence[Slot], manager: Job | None = None) -> None:
        """Play every episode. Each task but the last to end is also finished here."""
        self._alone = len(slots) == 1 and manager is None
        jobs = [*map(self._enrol, slots), *filter(None, [manager])]
        try:
            with contextlib.suppress(_AllPlayed):
                await (jobs[0] if self._alone else self._run_concurrently(jobs))
                raise RuntimeError("every worker has been lost, with episodes left to play")
        finally:
            self._lanes.active = self._lanes.parked = 0

    async def _run_concurrently(self, jobs: Sequence[Job]) -> None:
        poller = Poller() if self._run.driver.blocking and sys.platform == "linux" else None
        self._scheduler = Scheduler(poller)
        for job in jobs:
            self._scheduler.spawn(job)
        with contextlib.nullcontext() if poller is None else polled_by(poller):
            await self._scheduler.run()

    def add(self, slot: Slot) -> None:
        """Put another slot to work. Only a manager may call this."""
        self._scheduler.spawn(self._enrol(slot))

    def _enrol(self, slot: Slot) -> Job:
        self.slots.append(slot)
        self._set_active(slot, slot.ready)
        return self._work(slot)

    async def _work(self, slot: Slot) -> None:
        while not (slot.dismissed and len(self.slots) > 1):
            task = self._choose_task(slot)
            if task and not (slot.ready and task is slot.task):
                # A vector env's lanes all lose it together, and must come back together.
                self._set_active(slot, slot.active and self._lanes.in_lockstep)
                if not await self._prepare(slot, task):
                    break
            elif task is None or self._unchecked:
                self._set_active(slot, False)
                self._idle.append(change := Future[None]())
                await change
                continue
            else:
                await self._play_episode(slot, task)
            if task.finished and task in self._unfinished:
                self._set_active(slot, False)
                await self._finish(task)
        self._set_active(slot, False)
        self.slots.remove(slot)
        self._wake_idle_slots()
        await slot.leave()

    def _choose_task(self, slot: Slot) -> TaskRun | None:
        """A slot stays with its task while it can, as building an env takes time."""
        held, share = slot.task, slot.share
        if held is not None and (
            not held.started or (held.has_work(share) and not self._unchecked)
        ):
            return held
        others_on = Counter(other.task for other in self.slots if other is not slot)
        for task in self._unchecked or self._unfinished:
            if not (task.started or others_on[task]):
                return task
        if held is not None and held.has_work(share):
            return held
        wanting = [task for task in self._unfinished if task.has_work(share)]
        return max(wanting, key=lambda task: task.unplayed / (others_on[task] + 1), default=None)

    async def _prepare(self, slot: Slot, task: TaskRun) -> bool:
        """Get a slot ready, trying again as the options allow. Returns False if it drops out."""
        slot.task, slot.ready = task, False
        tries = max(task.options.retries + (slot.lane is None), 1)
        while not slot.ready:
            try:
                if not await slot.prepare(task):
                    return False
                slot.ready = True
            except Exception as error:
                no_room = isinstance(error, NoRoomError)
                survivable = isinstance(error, RetryableError) and task.options.survives_errors
                if survivable and not no_room and (tries := tries - 1):
                    continue
                needed = self.slots == [slot] or task.queue.shares > 1
                if needed or not (survivable or no_room):
                    task.name_task_in(error)
                    raise
                task.results.advisories.warn(f"the run goes on with a lane less: {error}")
                return False
        if self._unchecked:
            self._unchecked = [one for one in self._unchecked if one.unchecked]
            self._wake_idle_slots()
        return True

    async def _play_episode(self, slot: Slot, task: TaskRun) -> None:
        lane = slot.lane
        assert lane is not None
        capacity, has_place = lane.capacity, False

        async def take_place() -> None:
            nonlocal has_place
            if not capacity.try_acquire():
                await self._wait_for_model(slot, capacity)
                if capacity.limit < math.inf and not capacity.provisional and task.bound:
                    task.bound.resources.advisories.warn(capacity.advice)
            has_place = True
            self._set_active(slot, True)

        # A repeatable env is none the worse for waiting, so the model need not wait for its reset.
        may_wait = lane.env.contract.is_repeatable and not self._lanes.in_lockstep
        resets_first = may_wait and not self._alone
        try:
            if resets_first:
                self._set_active(slot, False)
            else:
                await take_place()
            if task.has_work(slot.share):
                waiter = take_place if resets_first else None
                slot.ready = await task.play(
                    lane, slot.share, alone=self._alone, wait_for_model=waiter
                )
        finally:
            if has_place:
                capacity.release()
        if not slot.ready:
            self._wake_idle_slots()

    async def _wait_for_model(self, slot: Slot, capacity: Capacity) -> None:
        def admit() -> None:
            self._set_active(slot, True)  # at once, or a vector env would step without it
            admitted.finish()

        admitted = Future[None]()
        self._set_active(slot, False)
        capacity.acquire_later(admit)
        await admitted

    async def _finish(self, task: TaskRun) -> None:
        self._unfinished.remove(task)
        if self._unfinished:  # the last is left to the Runner
            self._finishing += 1
            await task.finish()
            self._finishing -= 1
        quitting = self._run.quitting and not any(one.playing for one in self._unfinished)
        if not self._finishing and (quitting or not self._unfinished):
            raise _AllPlayed

    def _set_active(self, slot: Slot, active: bool) -> None:
        if slot.active != active:
            slot.active = active
            self._lanes.change(active=1 if active else -1)

    def _wake_idle_slots(self) -> None:
        while self._idle:
            self._idle.pop().finish()
