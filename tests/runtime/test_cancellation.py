"""Tokens, cancelled tasks and Ctrl-C: control comes back, and nothing is lost or left open."""

import asyncio
import threading

import anyio
import pytest
from rigs import Clock, Gated, Watcher, factory_of, idle, still

import rlmesh


def test_a_token_stops_a_run_before_the_next_step(run, place):
    token, env = rlmesh.CancelToken(), Clock()

    class Stopper(Watcher):
        def on_step(self, event):
            if (event.episode, event.step) == (1, 0):
                token.cancel()

    with pytest.raises(rlmesh.Cancelled) as caught:
        run(idle(), place(env), episodes=5, cancel=token, hooks=(stopper := Stopper()))

    assert isinstance(caught.value, rlmesh.RLMeshException)
    assert stopper.results == [caught.value.partial_result]
    assert (caught.value.partial_result.num_episodes, len(env.actions)) == (1, 4)


def test_a_cancelled_token_is_sticky_and_close_still_works(place):
    ended = []
    session = idle(on_episode_end=ended.append).session(place(Clock()))
    observation, _ = session.reset()
    assert session.cancel_handle() is session.cancel_handle()
    session.cancel_handle().cancel()

    for call in (lambda: session.predict(observation), lambda: session.step([0]), session.reset):
        with pytest.raises(rlmesh.Cancelled):
            call()
        assert len(ended) == 1
    session.close()


def test_a_token_frees_a_caller_that_waits_for_a_stuck_server(run, serve, gate):
    token = rlmesh.CancelToken()
    threading.Thread(target=lambda: gate.entered.wait(20) and token.cancel()).start()
    with pytest.raises(rlmesh.Cancelled) as caught:
        run(idle(), serve(Gated(gate, seed=2)), seeds=[1, 2], cancel=token)
    assert caught.value.partial_result.num_episodes == 1


async def test_a_cancelled_step_needs_a_reset_and_never_answers_a_later_one(place, gate):
    async with idle().session(place(Gated(gate))) as session:
        await session.reset_async(seed=0)
        step = asyncio.create_task(session.step_async([0]))
        await gate.reached()
        step.cancel()
        await asyncio.wait([step])
        assert step.cancelled()

        with pytest.raises(RuntimeError, match="reset"):
            await session.step_async([0])
        gate.open()
        assert (await session.reset_async(seed=1))[0] == 0
        assert (await session.step_async([0]))[0] == 1


@pytest.mark.parametrize("how", ["task", "scope", "token"])
async def test_cleanup_queues_behind_the_call_in_flight(how, gate):
    closed, token, watcher = threading.Event(), rlmesh.CancelToken(), Watcher()

    class Closing(Gated):
        def close(self):
            super().close()
            closed.set()

    factory, scope = factory_of(lambda: Closing(gate, seed=2)), anyio.CancelScope()
    model = idle(on_episode_end=lambda: watcher.log.append("model"))

    async def evaluate():
        with scope:
            await model.run_async(factory, seeds=[1, 2], cancel=token, hooks=watcher)

    task = asyncio.create_task(evaluate())
    await gate.reached()
    {"task": task, "scope": scope, "token": token}[how].cancel()
    await asyncio.gather(task, return_exceptions=True)  # while the env is still stuck

    assert watcher.log[-3:] == ["start 1 2", "model", "done 1"]
    assert not closed.is_set()
    gate.open()
    assert closed.wait(10)
    [env] = factory.made
    assert (env.closes, len(env.actions), len(env.threads)) == (1, 4, 1)


async def test_an_env_whose_making_was_cancelled_is_still_closed(gate):
    closed = threading.Event()
    env = type("Closing", (Clock,), {"close": lambda self: closed.set()})()
    task = asyncio.create_task(idle().run_async(factory_of(lambda: gate.hold() or env)))
    await gate.reached()
    task.cancel()
    await asyncio.wait([task])
    gate.open()
    assert closed.wait(10)
    assert env.resets == []


async def test_cancelling_reaches_an_async_predict():
    entered, left = asyncio.Event(), asyncio.Event()

    async def predict(observation):
        entered.set()
        try:
            await asyncio.Future()
        finally:
            left.set()

    task = asyncio.create_task(rlmesh.Model(predict).run_async(Clock()))
    await entered.wait()
    task.cancel()
    await left.wait()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_closing_from_another_task_ends_the_run(place, gate):
    session = idle().session(place(Gated(gate, seed=2)))
    task = asyncio.create_task(session.run_async(seeds=[1, 2]))
    await gate.reached()
    await session.close_async()
    with pytest.raises(RuntimeError, match="session is closed") as caught:
        await task
    assert caught.value.partial_result.num_episodes == 1


async def test_closing_from_a_hook_says_what_to_do_instead():
    class Closer(rlmesh.RunHooks):
        def on_run_start(self, context):
            context.close()

    with rlmesh.session(rlmesh.Model(still), Clock()) as session:
        with pytest.raises(RuntimeError, match="cancel_handle"):
            session.run(hooks=Closer())
        with pytest.raises(RuntimeError, match="cancel_handle"):
            await session.run_async(hooks=Closer())


def test_ctrl_c_during_a_served_step_keeps_the_episodes_and_leaves_no_thread(python, spawn, write):
    server = spawn(
        write("""
            import os, signal, time, rigs
            class Interrupting(rigs.Clock):
                def step(self, action):
                    if self.seed:
                        os.kill(self.seed, signal.SIGINT)
                        time.sleep(60)
                    return super().step(action)
            make_env = Interrupting
        """)
    )
    done = python(f"""
        import os, threading, rigs, rlmesh
        try:
            rigs.idle().run("{server.address}", seeds=[0, os.getpid()])
        except KeyboardInterrupt as error:
            print(error.partial_result.num_episodes)
        for thread in threading.enumerate()[1:]:
            thread.join(5)
        print(threading.active_count())
    """)
    assert done.stdout == "1\n1\n"


async def test_an_async_hook_finishes_its_cleanup_under_a_cancelled_scope():
    kept = []

    class Saver(rlmesh.RunHooks):
        def on_episode_end(self, result):
            scope.cancel()

        async def on_run_end(self, result):
            await asyncio.sleep(0)
            kept.append(result.num_episodes)

    with anyio.CancelScope() as scope:
        await idle().run_async(Clock(), episodes=9, hooks=Saver())
    assert (kept, scope.cancelled_caught) == ([1], True)
