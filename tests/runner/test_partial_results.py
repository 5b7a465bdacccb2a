"""`partial_result` finds a run's episodes behind the errors that asyncio makes of its own."""

import asyncio
import sys

import pytest
from rigs import Clock, idle

import rlmesh

from_3_11 = pytest.mark.skipif(sys.version_info < (3, 11), reason="new in Python 3.11")


class Stall(rlmesh.RunHooks):
    """Holds the run for ever as its third episode starts."""

    def __init__(self):
        self.reached = asyncio.Event()

    async def on_episode_start(self, *, episode, seed):
        if episode == 2:
            self.reached.set()
            await asyncio.Event().wait()


async def stalled(start=lambda hooks: rlmesh.run_async(idle(), Clock(), episodes=9, hooks=hooks)):
    task = asyncio.ensure_future(start(stall := Stall()))
    await stall.reached.wait()
    return task


async def by_wait_for(task):
    await asyncio.wait_for(task, 0.001)


async def by_wait_for_with_no_time(task):
    await asyncio.wait_for(task, 0)


async def by_wait_for_around_gather(task):
    await asyncio.wait_for(asyncio.gather(task), 0.001)


async def by_wait_for_around_another_task(task):
    async def outer():
        await task

    await asyncio.wait_for(asyncio.create_task(outer()), 0.001)


async def by_cancel(task):
    task.cancel()
    await task


async def by_timeout(task):
    async with asyncio.timeout(0.001):
        await task


async def in_a_task_group(task):
    async with asyncio.TaskGroup() as group:
        group.create_task(by_timeout(task))


@pytest.mark.parametrize(
    "end",
    [
        by_wait_for,
        by_wait_for_with_no_time,
        by_wait_for_around_gather,
        by_wait_for_around_another_task,
        by_cancel,
        pytest.param(by_timeout, marks=from_3_11),
        pytest.param(in_a_task_group, marks=from_3_11),
    ],
)
async def test_the_episodes_are_found_however_asyncio_ends_the_run(end):
    with pytest.raises((Exception, asyncio.CancelledError)) as caught:
        await end(await stalled())

    partial = rlmesh.partial_result(caught.value)
    assert (partial.num_episodes, partial.num_missing) == (2, 7)


async def test_a_suites_episodes_are_found_too():
    def start(hooks):
        return rlmesh.run_suite_async(idle(), {"one": Clock()}, episodes=9, hooks=hooks)

    with pytest.raises(asyncio.TimeoutError) as caught:
        await by_wait_for(await stalled(start))

    assert rlmesh.partial_result(caught.value)["one"].num_episodes == 2


def test_the_nearest_run_is_found_and_a_cycle_of_causes_ends():
    earlier, later, outer = ValueError(), ValueError(), RuntimeError()
    outer.__cause__, later.__context__, earlier.__cause__ = later, earlier, outer
    assert rlmesh.partial_result(outer) is None

    earlier.partial_result, later.partial_result = (rlmesh.RunResult(num_missing=n) for n in (1, 2))
    assert rlmesh.partial_result(outer).num_missing == 2
