"""The slots of a run without workers: the lanes of an env in this process, or on servers."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

from rlmesh._runner.bound_task import BoundTask
from rlmesh._runner.dispatcher import Slot, SlotPool
from rlmesh._runner.task_run import TaskRun


class LanePool(SlotPool):
    """Connects to one task's env at a time, and gives a slot for each of its lanes."""

    def __init__(self, connect: Callable[[TaskRun], Awaitable[BoundTask]]) -> None:
        self._connect = connect

    async def _start(self, task: TaskRun) -> BoundTask:
        try:
            bound = task.bound or await self._connect(task)
            await task.start(bound, bound.lanes[0])
        except Exception as error:
            task.name_task_in(error)
            raise
        return bound

    async def check(self, task: TaskRun) -> None:
        bound = await self._start(task)
        # The next task may be on the same server, which takes one client at a time.
        if not task.finished and await bound.env.disconnect():
            task.bound = None

    async def open_slots(self, tasks: Sequence[TaskRun]) -> Sequence[Slot]:
        (task,) = tasks
        lanes = (await self._start(task)).lanes
        if task.queue.shares > 1:
            slots = (Slot(task, lane, share) for share, lane in enumerate(lanes))
            return [slot for slot in slots if task.has_work(slot.share)]
        keeps_spares = task.options.retries and task.unplayed  # to take over from a lost server
        return [Slot(task, lane) for lane in (lanes if keeps_spares else lanes[: task.unplayed])]
