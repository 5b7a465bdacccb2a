"""Sessions, by hand and through their async twins."""

import asyncio
import gc
import inspect
import threading

import anyio
import numpy as np
import pytest
from rigs import Camera, Clock, Gated, Watcher, factory_of, idle, outcomes, still

import rlmesh
import rlmesh.adapters as adapt


class Twins:
    """A session through its async twins, each call in an event loop of its own."""

    def __init__(self, session):
        self.session = session

    def __getattr__(self, name):
        if not hasattr(rlmesh.Session, f"{name}_async"):
            return getattr(self.session, name)
        twin = getattr(self.session, f"{name}_async")
        if isinstance(getattr(rlmesh.Session, name), property):
            return asyncio.run(twin())
        return lambda *arguments, **keywords: asyncio.run(twin(*arguments, **keywords))


@pytest.fixture(params=["sync", "async"])
def open_session(request, serve):
    sessions = []

    def opened(model, env, **options):
        sessions.append(rlmesh.session(model, env, **options))
        return sessions[-1] if request.param == "sync" else Twins(sessions[-1])

    yield opened
    for session in sessions:
        session.close()


def test_each_twin_has_its_sync_forms_arguments():
    twins = [name for name in dir(rlmesh.Session) if name.endswith("_async") and name[0] != "_"]
    assert len(twins) == 13
    for name in twins:
        twin, plain = getattr(rlmesh.Session, name), getattr(rlmesh.Session, name[:-6])
        assert inspect.iscoroutinefunction(twin)
        assert inspect.signature(twin) == inspect.signature(getattr(plain, "fget", plain))


def test_an_episode_by_hand(open_session, place):
    ended = []
    session = open_session(idle(on_episode_end=ended.append), place(Clock(2)))
    with pytest.raises(RuntimeError, match="reset"):
        session.step([0])

    observation, info = session.reset(seed=1)
    steps = []
    while not session.done:
        observation, *rest = session.step(session.predict(observation))
        steps.append(rest)

    assert info == {"t": 0}
    assert steps == [[0.5, False, False, {"t": 1}], [0.5, True, False, {"t": 2}]]
    assert [type(item) for item in steps[0]] == [float, bool, bool, dict]
    with pytest.raises(RuntimeError, match="reset"):
        session.step([0])
    session.reset()
    assert (session.done, len(ended)) == (False, 1)
    session.close()
    assert len(set(ended)) == 2


def test_a_reset_two_steps_into_a_chunk_starts_a_new_chunk(open_session):
    class Chunky(rlmesh.Model):
        def predict_chunk(self, observation):
            return np.arange(4.0)[:, None]

    session = open_session(Chunky, env := Clock(9), execution_horizon=4)
    for _ in range(2):
        observation, _ = session.reset()
        for _ in range(2):
            observation = session.step(session.predict(observation))[0]
    assert env.actions == [0, 1, 0, 1]


def test_a_trial_index_that_the_env_did_not_ask_for_warns(open_session):
    with pytest.warns(UserWarning, match="trial_index is left out"):
        open_session(idle(), env := Clock()).reset(trial_index=3)
    assert env.resets == [(None, None)]


def test_a_session_runs_more_than_once_and_stays_open(open_session, place):
    closes, watcher = [], Watcher()
    session = open_session(idle(on_close=lambda: closes.append(1)), place(Clock()))
    first, second = session.run(seeds=[1, 2], hooks=watcher), session.run(seeds=[1, 2])
    assert outcomes(first) == outcomes(second)
    assert (first.telemetry, closes) == ((), [])
    assert watcher.context is session.run_context()


def test_a_session_connects_on_first_use(open_session):
    factory = factory_of(lambda: Camera(render_mode="rgb_array"))
    session = open_session(idle(), factory)
    assert factory.made == []
    assert (session.contract.id, session.num_envs) == ("UnknownEnv-v1", 1)
    assert session.observation_roles() == rlmesh.ObservationRoles(
        (adapt.IMAGE_PRIMARY,), ("x/time",), (adapt.INSTRUCTION,)
    )
    assert session.frame_sources().render_label == "render"
    assert len(factory.made) == 1


def test_only_a_served_env_has_an_edition(open_session, serve):
    assert open_session(idle(), serve(Clock())).selected_workflow_edition == "2026.06"
    with pytest.raises(RuntimeError, match="local env"):
        _ = open_session(idle(), Clock()).selected_workflow_edition


def test_reading_by_role(open_session, place):
    session = open_session(idle(), place(Camera()))
    observation, _ = session.reset()
    small = adapt.Image(adapt.IMAGE_PRIMARY, height=2, width=3, layout="chw")
    reader = session.reader(small, adapt.INSTRUCTION)

    assert reader.roles == (adapt.IMAGE_PRIMARY, adapt.INSTRUCTION)
    assert reader(observation)[adapt.IMAGE_PRIMARY].shape == (3, 2, 3)
    assert session.read(observation, adapt.INSTRUCTION) == "wait"
    with pytest.raises(rlmesh.AdapterResolutionError):
        session.read(observation, adapt.EEF_POS)


def test_an_untagged_env_has_no_roles(open_session):
    session = open_session(idle(), Clock())
    assert session.observation_roles() == rlmesh.ObservationRoles()
    assert session.frame_sources().labels == ()
    with pytest.raises(rlmesh.AdapterResolutionError):
        session.reader(adapt.EEF_POS)


def test_closing_runs_every_step_and_raises_the_first_error(open_session):
    def fail(message):
        def raiser():
            raise OSError(message)

        return raiser

    model = idle(on_episode_end=fail("first"), on_close=fail("second"))
    session = open_session(model, env := Clock(), close_env=True)
    session.reset()
    with pytest.raises(OSError, match="first"):
        session.close()
    session.close()

    assert env.closes == 1
    for use in (session.reset, session.run, session.run_context, lambda: session.contract):
        with pytest.raises(RuntimeError, match="session is closed"):
            use()


def test_a_dropped_or_failed_session_closes_and_swallows_errors():
    factory, model = factory_of(Clock), idle(on_close=lambda: 1 / 0)
    model.session(factory).reset()
    gc.collect()
    with pytest.raises(KeyError), model.session(factory) as session:
        {}[session.reset()[1]["t"]]
    assert [env.closes for env in factory.made] == [1, 1]


async def test_the_event_loop_keeps_running_while_an_env_blocks(place, gate):
    async with idle().session(place(Gated(gate, steps=1))) as session:
        await session.reset_async(seed=0)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(session.step_async, [0])
            await gate.reached()
            with pytest.raises(RuntimeError, match="one thing at a time"):
                await session.reset_async()
            gate.open()
        assert session.done


async def test_many_sessions_overlap_in_one_loop(place):
    count = 8
    envs, models = threading.Barrier(count, timeout=20), threading.Barrier(count, timeout=20)

    class Meeting(Clock):
        def step(self, action):
            envs.wait()
            return super().step(action)

    def predict(observation):
        models.wait()
        return still(observation)

    runs = [rlmesh.Model(predict).run_async(place(Meeting())) for _ in range(count)]
    assert [result.total_steps for result in await asyncio.gather(*runs)] == [3] * count


async def test_the_sync_api_works_inside_a_running_loop(place):
    async def predict(observation):
        return still(observation)

    assert rlmesh.Model(predict).run(place(Clock())).total_steps == 3


def test_each_env_and_model_keeps_one_thread_of_its_own():
    model_threads, env = set(), Clock()
    model = rlmesh.Model(
        lambda obs: model_threads.add(threading.get_ident()) or still(obs),
        on_episode_end=lambda: model_threads.add(threading.get_ident()),
    )
    for _ in range(2):
        asyncio.run(model.run_async(env, close_env=True))
    assert len(env.threads) == len(model_threads) == 1
    assert len({*env.threads, *model_threads, threading.get_ident()}) == 3


async def test_what_was_built_on_a_thread_stays_there_even_for_sync_calls():
    threads = []

    class Policy(rlmesh.Model):
        spec = rlmesh.NO_ADAPTER

        def load(self):
            threads.append(threading.get_ident())

        def predict(self, observation):
            self.load()
            return [0]

    factory = factory_of(lambda: threads.append(threading.get_ident()) or Camera())
    with rlmesh.session(Policy, factory) as session:
        await session.run_async()
        session.run()
    assert factory.made[0].threads == {threads[0]} != {threading.get_ident()}
    assert len(set(threads[1:]) - {threading.get_ident()}) == len(set(threads[1:])) == 1


async def test_a_rendering_env_object_stays_on_the_callers_thread_and_the_loop_gets_turns():
    env, turns = Camera(5), set()

    async def count_turns():
        while True:
            turns.add(len(env.actions))
            await asyncio.sleep(0)

    counter = asyncio.create_task(count_turns())
    await rlmesh.run_async(rlmesh.RANDOM_SAMPLE, env)
    counter.cancel()
    assert env.threads == {threading.get_ident()}
    assert turns >= {1, 2, 3, 4}


async def test_hooks_run_in_the_awaiting_task():
    tasks = set()

    class Where(rlmesh.RunHooks):
        def on_step(self, event):
            tasks.add(asyncio.current_task())

        async def on_episode_end(self, result):
            tasks.add(asyncio.current_task())

    await idle().run_async(Clock(), hooks=Where())
    assert tasks == {asyncio.current_task()}


def test_loops_in_a_row_and_in_two_threads_print_nothing(python):
    done = python("""
        import asyncio, concurrent.futures, rigs, rlmesh
        server = rlmesh.EnvServer(rigs.factory_of(rigs.Clock))
        server.start()
        def steps(_):
            return [asyncio.run(rigs.idle().run_async(server)).total_steps for _ in range(2)]
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            print(list(pool.map(steps, range(2))))
    """)
    assert (done.stdout, done.stderr) == ("[[3, 3], [3, 3]]\n", "")
