import asyncio
import threading
import time

import pytest
from rigs import Clock, Watcher, idle

import rlmesh


async def test_no_step_begins_after_a_cancel_while_the_loop_is_busy():
    env = Clock(steps=10**9)
    task = asyncio.create_task(rlmesh.run_async(idle(), env, max_episode_steps=10**9))
    while len(env.actions) < 50:  # noqa: ASYNC110 (a hook would keep the run on the loop)
        await asyncio.sleep(0.001)
    task.cancel()
    steps = len(env.actions)
    time.sleep(0.1)  # noqa: ASYNC251 (the loop is busy)
    assert len(env.actions) <= steps + 1  # the one in flight
    await asyncio.wait([task])


async def test_a_cancelled_run_waits_for_a_step_that_is_as_slow_as_its_others():
    entered = threading.Event()

    class Slow(Clock):
        def step(self, action):
            if self.t:
                entered.set()
            time.sleep(0.6)
            return super().step(action)

    task = asyncio.create_task(rlmesh.run_async(idle(), env := Slow()))
    await asyncio.to_thread(entered.wait)
    task.cancel()
    await asyncio.wait([task])
    assert env.t == 2


@pytest.mark.parametrize(
    "start",
    [
        lambda hooks: rlmesh.run(idle(), "no_such_file.py", hooks=hooks),
        lambda hooks: rlmesh.run(idle(), Clock(), workers=2, hooks=hooks),
        lambda hooks: rlmesh.run(object(), Clock(), hooks=hooks),
        lambda hooks: rlmesh.run_suite(idle(), {"a": "Missing-v9"}, hooks=hooks),
        lambda hooks: asyncio.run(rlmesh.run_async(idle(), "Missing-v9", hooks=hooks)),
    ],
)
def test_on_run_end_fires_once_when_set_up_fails(start):
    with pytest.raises((TypeError, ValueError)):
        start(watcher := Watcher())
    assert watcher.log == ["done 0"]
