"""The private event loop by itself, part by part. docs/runtime.md explains each."""

import asyncio
import contextvars
import gc
import math
import queue
import socket
import sys
import threading
import time
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmesh import Cancelled, CancelToken
from rlmesh._runtime import driver as driver_module
from rlmesh._runtime.caller import awaiting_loop, polled_by
from rlmesh._runtime.cleanup import CleanupStack
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.future import AwaitInTask, Future, Interruption, SingleFlight
from rlmesh._runtime.inline import continue_inline
from rlmesh._runtime.owner_thread import OwnerThread, owner_thread_of
from rlmesh._runtime.poller import Poller
from rlmesh._runtime.scheduler import Scheduler, gather, next_turn
from rlmesh._runtime.timers import DeadlineTimer

PATIENCE = 20  # only a test that fails waits this long
here = threading.current_thread


@pytest.fixture
def driver():
    return Driver()


@pytest.fixture(params=["sync", "async"])
def drive(request, driver):
    """Runs a coroutine on `driver`, in each of its modes."""
    if request.param == "sync":
        return driver.run
    return lambda coroutine: asyncio.run(driver.run_async(coroutine))


@pytest.fixture
def thread():
    yield (thread := OwnerThread("test"))
    thread.stop()


class Probe(Future):
    """A future that runs `on_start(self)` once somebody waits for it, and notes being abandoned."""

    def __init__(self, on_start=lambda future: None):
        super().__init__()
        self.on_start, self.abandoned = on_start, False

    def start(self):
        self.on_start(self)

    def abandon(self):
        self.abandoned = True


async def wait_for(future):
    return await future


def outcome(call):
    assert call.join(PATIENCE)
    return call.result()


def noting(log, name, error=None):
    """A cleanup step."""

    async def step():
        log.append(name)
        if error is not None:
            raise error

    return step


# Future and SingleFlight


def test_a_future_wakes_its_waiter_once_its_value_is_there():
    future, seen = Future(), []
    future.wake = lambda: seen.append((future.done, future.result()))
    future.finish(7)
    assert seen == [(True, 7)]


def test_a_futures_error_is_raised_in_the_coroutine_that_awaits_it(drive):
    with pytest.raises(KeyError):
        drive(wait_for(Probe(lambda future: future.finish(error=KeyError()))))


def test_those_who_ask_during_a_flight_share_its_work_and_a_later_one_flies_again(drive):
    flight, runs = SingleFlight(), []

    async def work():
        await next_turn()
        runs.append("done")

    async def ask():
        await flight.run(work)
        return len(runs)

    assert drive(gather(ask() for _ in range(3))) == [1, 1, 1]
    assert drive(ask()) == 2


@pytest.mark.parametrize(
    ("raised", "shared"), [(KeyError, KeyError), (Interruption, InterruptedError)]
)
def test_a_flights_failure_is_shared_but_its_interruption_becomes_an_error(drive, raised, shared):
    flight = SingleFlight()

    async def work():
        await next_turn()
        raise raised

    async def ask():
        try:
            await flight.run(work)
        except BaseException as error:
            return type(error)

    assert drive(gather([ask(), ask()])) == [raised, shared]
    assert not flight.busy


# Driver


def test_a_driver_is_woken_by_another_thread(drive, thread):
    assert drive(wait_for(Probe(lambda future: thread.submit(future.finish, 7)))) == 7


def test_only_a_sync_caller_fetches_a_result_on_its_own_thread(drive, driver):
    class Fetchable(Probe):
        def fetch(self):
            self.finish("fetched")

    result = drive(wait_for(Fetchable(lambda future: future.finish("started"))))
    assert result == ("fetched" if driver.blocking else "started")


def test_a_sync_call_runs_on_the_spot_and_an_async_one_on_the_owner_thread(drive, driver, thread):
    ran_on = drive(driver.call(thread, here))
    assert ran_on is (here() if driver.blocking else outcome(thread.submit(here)))


def test_a_pinned_thread_gets_the_calls_of_sync_callers_too(drive, driver, thread):
    thread.pinned = True
    assert drive(driver.call(thread, here)) is outcome(thread.submit(here))


async def test_the_loop_keeps_running_while_a_call_blocks(driver, thread, gate):
    call = asyncio.create_task(driver.run_async(driver.call(thread, gate.hold)))
    await gate.reached()
    gate.open()  # only reachable if the loop is free
    await call


async def test_a_users_coroutine_runs_on_an_async_callers_loop_and_never_on_a_sync_ones(
    driver, thread
):
    async def its_loop():
        return asyncio.get_running_loop()

    assert await driver.run_async(driver.call(thread, its_loop)) is await its_loop()
    assert driver.run(driver.call(thread, its_loop)) is not await its_loop()


async def test_an_awaitable_can_be_handed_to_the_callers_own_task_from_inside_a_scheduler(driver):
    async def its_task():
        return asyncio.current_task()

    jobs = [wait_for(AwaitInTask(its_task())) for _ in range(2)]
    assert await driver.run_async(gather(jobs)) == [asyncio.current_task()] * 2


def test_a_driver_refuses_a_second_coroutine_while_it_runs_one(drive, driver):
    async def nested():
        driver.run(wait_for(next_turn()))

    with pytest.raises(RuntimeError, match="another call is still in progress"):
        drive(nested())
    assert not driver.busy


def test_waiting_for_a_driver_from_inside_its_own_coroutine_is_refused(drive, driver):
    async def wait_for_itself():
        await driver.when_idle(blocking=driver.blocking)

    with pytest.raises(RuntimeError, match="further up this thread"):
        drive(wait_for_itself())


# Cancellation and cleanup


def test_stopping_abandons_the_wait_and_raises_inside_the_coroutine(drive, driver, thread):
    never = Probe(lambda future: thread.submit(driver.stop))

    async def catch():
        try:
            await never
        except Cancelled:
            return "caught"

    assert drive(catch()) == "caught"
    assert never.abandoned
    assert driver.has_cleanup_deadline


def test_a_token_stops_the_drivers_that_hold_it_and_any_that_come_later():
    token = CancelToken()
    before = Driver(token)
    token.cancel()
    for driver in (before, Driver(token)):
        with pytest.raises(Cancelled):
            driver.run(wait_for(Future()))


async def test_cancelling_the_task_abandons_the_wait_and_leaves_the_driver_usable(driver):
    never = Probe(lambda future: task.cancel())
    task = asyncio.create_task(driver.run_async(wait_for(never)))
    await asyncio.wait([task])

    assert task.cancelled()
    assert never.abandoned
    assert await driver.run_async(wait_for(Probe(lambda future: future.finish(7)))) == 7


def test_cleanup_runs_every_step_and_returns_the_first_error(drive, driver):
    log, first = [], KeyError()
    steps = [noting(log, "a", first), noting(log, "b", ValueError()), noting(log, "c")]
    assert drive(driver.clean_up(steps)) is first
    assert log == ["a", "b", "c"]


def test_an_interruption_during_cleanup_wins_over_an_earlier_error(drive, driver):
    log, interruption = [], Interruption()
    steps = [noting(log, "a", interruption), noting(log, "b")]
    assert drive(driver.clean_up(steps, KeyError())) is interruption
    assert log == ["a", "b"]


def test_a_stopped_driver_still_waits_for_cleanup(drive, driver, thread):
    log, thread.pinned = [], True
    driver.stop()
    assert drive(driver.clean_up([partial(driver.call, thread, log.append, "closed")])) is None
    assert log == ["closed"]


def test_cleanup_past_its_deadline_stays_queued_behind_a_stuck_call(
    drive, driver, thread, gate, monkeypatch
):
    monkeypatch.setattr(driver_module, "_CLEANUP_SECONDS", 0)
    log = []
    driver.submit(thread, gate.hold)
    assert gate.entered.wait(PATIENCE)

    close = partial(driver.call, thread, log.append, "closed")
    drive(driver.clean_up([close], KeyboardInterrupt()))
    assert log == []  # control has come back while the call is still stuck

    gate.open()
    assert outcome(thread.submit(log.copy)) == ["closed"]


def test_a_stack_gives_later_pushes_first_and_the_steps_of_one_push_in_order():
    stack, inner = CleanupStack(), CleanupStack()
    stack.push("d")
    stack.push(inner)
    stack.push("a", "b")
    inner.push("c")
    assert list(stack.pop_all()) == ["a", "b", "c", "d"]


def test_a_stack_that_was_emptied_in_part_keeps_the_rest_and_gives_no_step_twice():
    stack, inner = CleanupStack(), CleanupStack()
    stack.push(inner, "c")
    inner.push("a", "b")

    assert next(stack.pop_all()) == "a"
    assert list(inner.pop_all()) == ["b"]
    assert list(stack.pop_all()) == ["c"]
    assert list(stack.pop_all()) == []


# Scheduler and gather


def test_coroutines_take_turns_and_their_results_keep_their_order(drive):
    log = []

    async def job(name, turns):
        for _ in range(turns):
            log.append(name)
            await next_turn()
        return name

    assert drive(gather([job("a", 3), job("b", 1), job("c", 2)])) == ["a", "b", "c"]
    assert "".join(log) == "abcaca"


def test_gathers_nest(drive):
    def leaves(*values):
        return gather(wait_for(Probe(partial(Future.finish, value=value))) for value in values)

    assert drive(gather([leaves(1, 2), leaves(), leaves(3)])) == [[1, 2], [], [3]]


def test_a_failure_abandons_the_other_waits_and_skips_jobs_that_have_not_begun(drive):
    log, never = [], Probe()
    with pytest.raises(KeyError):
        drive(gather([wait_for(never), noting(log, "fails", KeyError())(), noting(log, "late")()]))
    assert never.abandoned
    assert log == ["fails"]


def test_a_job_spawned_from_another_thread_runs_on_the_drivers_thread(drive, thread):
    scheduler = Scheduler()

    async def report(future):
        future.finish(here())

    spawned = Probe(lambda future: thread.submit(scheduler.spawn, report(future)))
    scheduler.spawn(wait_for(spawned))
    drive(scheduler.run())
    assert spawned.result() is here()


# While the scheduler is idle, some jobs' waits end, each well (False) or badly (True).
ROUNDS = st.lists(
    st.lists(st.tuples(st.integers(0, 4), st.sampled_from([False] * 5 + [True])), max_size=4),
    max_size=8,
)


@given(
    waits=st.lists(st.integers(0, 3), min_size=1, max_size=5),
    rounds=ROUNDS,
    cancel_at=st.none() | st.integers(0, 8),
)
def test_in_any_order_each_coroutine_ends_once_and_the_first_failure_is_raised(
    waits, rounds, cancel_at
):
    scheduler, waiting, endings, failures = Scheduler(), {}, [], []

    async def job(index):
        try:
            for _ in range(waits[index]):
                waiting[index] = future = Probe()
                await future
                del waiting[index]
        except BaseException as error:
            endings.append((index, error))
            raise
        endings.append((index, None))

    def end_waits(events):
        for index, fails in events:
            if (future := waiting.get(index)) and not future.done:
                failures.extend([KeyError(index)] * fails)
                future.finish(error=failures[-1] if fails else None)
                future.wake()  # a waiter may be woken more than once

    for index in range(len(waits)):
        scheduler.spawn(job(index))
    all_the_rest = [[(index, False) for index in range(len(waits))]] * max(waits)
    running, raised = scheduler.run(), None
    try:  # this plays the part of the driver
        idle = running.send(None)
        for number, events in enumerate(rounds + all_the_rest):
            end_waits(events)
            if number == cancel_at:  # which wins over failures that no job has yet seen
                failures[:] = [Cancelled()]
                running.throw(failures[0])
            if idle.done:
                idle = running.send(None)
        raise AssertionError("the scheduler still waits, though every wait has ended")
    except StopIteration:
        pass
    except (KeyError, Cancelled) as error:
        raised = error

    assert raised is next(iter(failures), None)
    assert sorted(index for index, _ in endings) == list(range(len(waits)))
    for index, error in endings:
        if isinstance(error, Interruption):
            assert raised is not None
            assert waiting[index].abandoned
        else:
            assert error is None or error is raised


# OwnerThread


def test_an_owner_thread_runs_calls_in_order_on_one_thread_and_outlives_their_errors(thread):
    log = []
    for n in range(3):
        thread.submit(lambda n: log.append((n, here())), n)
    failing, its_thread = thread.submit(sys.exit), outcome(thread.submit(here))

    assert log == [(n, its_thread) for n in range(3)]
    with pytest.raises(SystemExit):
        outcome(failing)


def test_a_call_sees_the_context_variables_of_whoever_submitted_it(thread):
    variable = contextvars.ContextVar("variable")
    variable.set("mine")
    assert outcome(thread.submit(variable.get)) == "mine"


def test_a_queued_call_that_is_abandoned_is_skipped_unless_it_is_essential(thread, gate):
    log = []
    thread.submit(gate.hold)
    plain, essential = thread.submit(log.append, "plain"), thread.submit(log.append, "essential")
    essential.essential = True
    plain.abandon()
    essential.abandon()
    gate.open()

    outcome(essential)
    assert log == ["essential"]
    assert not thread.backlog


def test_only_a_call_that_is_queued_behind_an_unusually_slow_one_is_stuck(thread, gate):
    running, queued = thread.submit(gate.hold), thread.submit(bool)
    assert gate.entered.wait(PATIENCE)
    thread.began -= 10
    assert (running.is_stuck, queued.is_stuck) == (False, True)

    thread.slowest = 1000
    assert not queued.is_stuck


def test_an_adopted_thread_runs_the_calls_until_it_is_stopped(thread):
    run_calls = thread.adopt()
    call = thread.submit(here)
    thread.stop()
    run_calls()
    assert call.result() is here()


def test_an_object_keeps_one_owner_thread_which_ends_with_it():
    class Env:
        __hash__ = None

    env = Env()
    its_thread = outcome(owner_thread_of(env).submit(here))
    assert outcome(owner_thread_of(env).submit(here)) is its_thread
    assert vars(env) == {}

    del env
    gc.collect()
    its_thread.join(PATIENCE)
    assert not its_thread.is_alive()


# Continuing inline


async def test_the_thread_that_ends_a_wait_goes_on_with_the_coroutine(driver, thread):
    async def stretch():
        began_on = here()
        await first
        return began_on, here()

    first = Future()
    inline = continue_inline(stretch(), driver.is_cancelled)
    asyncio.get_running_loop().call_soon(thread.submit, first.finish)  # once the task waits
    assert await driver.run_async(inline) == (here(), outcome(thread.submit(here)))


async def test_an_error_in_an_inline_stretch_reaches_the_task(driver, thread):
    inline = continue_inline(wait_for(thread.submit({}.pop, "key")), driver.is_cancelled)
    with pytest.raises(KeyError):
        await driver.run_async(inline)


async def test_a_wait_that_needs_starting_is_started_on_the_loop(driver, thread):
    class NeedsStart(Probe):
        needs_start = True

    async def stretch():
        await first
        return await NeedsStart(lambda future: future.finish(here()))

    first = Future()
    asyncio.get_running_loop().call_soon(thread.submit, first.finish)
    assert await driver.run_async(continue_inline(stretch(), driver.is_cancelled)) is here()


async def test_a_cancelled_stretch_goes_no_further_though_its_loop_is_busy(driver, thread):
    log, waiting = [], asyncio.Event()

    async def stretch():
        try:
            await first
            log.append("went on")
        finally:
            log.append("closed")

    first = Probe(lambda future: waiting.set())
    task = asyncio.create_task(driver.run_async(continue_inline(stretch(), driver.is_cancelled)))
    await waiting.wait()
    task.cancel()
    outcome(thread.submit(first.finish))  # before the loop has had a turn to act on that
    await asyncio.wait([task])

    assert task.cancelled()
    assert log == ["closed"]


# DeadlineTimer


@pytest.fixture
def timer():
    """A timer, whose `fired` gets the thread of each callback."""
    fired = queue.SimpleQueue()
    timer = DeadlineTimer(lambda: fired.put(here()))
    timer.fired = fired
    yield timer
    timer.close()


def test_a_deadline_that_has_passed_fires_on_the_timers_thread_and_is_cleared(timer):
    timer.set(time.monotonic())
    assert timer.fired.get(timeout=PATIENCE) is not here()
    assert timer.deadline == math.inf


def test_a_deadline_can_be_brought_forward_each_time_it_is_set(timer):
    for _ in range(50):
        timer.set(time.monotonic() + 3600)
        timer.set(time.monotonic())
        timer.fired.get(timeout=PATIENCE)


def test_closing_a_timer_ends_its_thread_without_firing(timer):
    timer.set(time.monotonic())
    its_thread = timer.fired.get(timeout=PATIENCE)
    timer.set(time.monotonic() + 3600)
    timer.close()
    its_thread.join(PATIENCE)

    assert not its_thread.is_alive()
    assert timer.fired.empty()


def test_a_timer_that_is_only_ever_cleared_starts_no_thread(timer):
    before = set(threading.enumerate())
    timer.set(math.inf)
    assert set(threading.enumerate()) <= before


# Poller


@pytest.fixture
def poller():
    if sys.platform != "linux":
        pytest.skip("it needs epoll")
    yield (poller := Poller())
    poller.close()


@pytest.fixture
def sockets():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


def test_a_poller_calls_a_reader_only_while_it_is_added_and_has_data(poller, sockets):
    (ours, theirs), log = sockets, []
    poller.add_reader(ours, lambda: log.append(ours.recv(9)))
    poller.poll()
    theirs.send(b"first")
    poller.poll()
    poller.remove_reader(ours)
    theirs.send(b"second")
    poller.poll()
    assert log == [b"first"]


def test_an_idle_scheduler_reads_sockets_on_its_own_thread(driver, poller, sockets):
    (ours, theirs), scheduler = sockets, Scheduler(poller)
    reply = Probe(lambda future: theirs.send(b"reply"))
    poller.add_reader(ours, lambda: reply.finish((ours.recv(9), here())))
    scheduler.spawn(wait_for(reply))
    driver.run(scheduler.run())
    assert reply.result() == (b"reply", here())


def test_a_busy_scheduler_still_reads_its_sockets(driver, poller, sockets):
    (ours, theirs), scheduler, log = sockets, Scheduler(poller), []

    async def busy():
        while not log:
            await next_turn()

    poller.add_reader(ours, lambda: log.append(ours.recv(9)))
    theirs.send(b"request")
    scheduler.spawn(busy())
    driver.run(scheduler.run())
    assert log == [b"request"]


def test_another_thread_can_end_a_pollers_wait(poller, thread):
    future = Future()
    poller.call_soon_threadsafe(lambda: thread.submit(future.finish))  # once it is polling
    poller.poll_until(future)
    assert future.done


def test_a_closed_poller_has_run_its_callbacks_and_takes_no_more(poller):
    log = []
    poller.call_soon_threadsafe(lambda: log.append("ran"))
    poller.close()
    assert log == ["ran"]
    with pytest.raises(RuntimeError, match="closed"):
        poller.call_soon_threadsafe(log.clear)


async def test_a_wait_is_watched_by_the_loop_or_the_poller_that_will_run_meanwhile(poller):
    async def ask():
        return awaiting_loop()

    async def ask_when_polled():
        with polled_by(poller):
            return awaiting_loop(), Driver().run(ask())

    assert await Driver().run_async(ask()) is asyncio.get_running_loop()
    assert Driver().run(ask()) is None  # a sync call blocks the loop
    assert Driver().run(ask_when_polled()) == (poller, None)  # and a nested one, the poller
