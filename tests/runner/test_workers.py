"""Envs in worker processes and on lists of servers; retries, and recorded errors."""

import asyncio
import copy
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import gymnasium as gym
import hypothesis.strategies as st
import numpy as np
import pytest
from crew import Seen, Stepper, Walk, Walks, alone, eventually, facts, is_running
from hypothesis import given
from marks import needs_modes
from rigs import Counter, Studio, outcomes

import rlmesh
import rlmesh.adapters as adapt
from rlmesh._options import RunOptions
from rlmesh._rlmesh import LostConnectionError
from rlmesh._runner.bound_task import TaskBinder
from rlmesh._runner.lane_pool import LanePool
from rlmesh._runner.resources import RunResources
from rlmesh._runner.runner import Runner, run_result
from rlmesh._runtime.driver import Driver
from rlmesh._targets.envs import env_target
from rlmesh._targets.models import model_target

SEEDS = range(12)


def slow_walk():
    return Walk(pause=0.02)


def test_workers_give_the_result_of_one_env_in_batches_and_leave_nothing(run, faults):
    model, seen, threads = Stepper(), Seen(), threading.active_count()

    result = run(model, slow_walk, seeds=range(30), workers=3, hooks=seen)

    assert facts(result) == alone(range(30))
    assert len(seen.pids - {os.getpid()}) > 1
    assert max(model.batches) > 1
    assert seen.threads == {"1"}
    closed = (faults / "closed").read_text().split()
    assert len(closed) == len(set(closed))
    assert seen.pids <= set(map(int, closed))
    assert not any(map(is_running, seen.pids))
    eventually(lambda: threading.active_count() <= threads + 1)  # the model may have its own


def test_a_scripts_own_factory_and_registered_id_reach_workers_with_no_main_guard(python):
    done = python("""
        import gymnasium as gym, rlmesh
        print("ran")
        gym.register("Mine-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=5)
        gym.register("Ours-v0", lambda: gym.make("CartPole-v1").unwrapped, max_episode_steps=6)
        class Factory(rlmesh.EnvFactory):
            success = lambda info, result: result.steps == 5
            def make(self):
                return gym.make("Mine-v0")
        for env in (Factory, "Ours-v0"):
            result = rlmesh.run(rlmesh.Model(lambda o: 0), env, seeds=[1, 2], workers=2)
            print(result.total_steps, result.success_rate)
    """)
    assert (done.stdout, done.stderr) == ("ran\n10 1.0\n12 None\n", "")


def test_a_view_on_the_server_leaves_the_start_digest_as_it_is(serve):
    image = adapt.Image(adapt.IMAGE_PRIMARY, size=16, fit="pad")
    spec = adapt.ModelSpec({"image": image}, adapt.Action(adapt.Actuator("x/move", dim=1)))
    model = rlmesh.Model(lambda observation: np.zeros(1, "f4"), spec=spec)

    envs = (studio := Studio()), serve(copy.deepcopy(studio)).address
    here, there = (rlmesh.run(model, env, seeds=[3], success="any") for env in envs)

    sent = {row.metric: row.avg for row in there.telemetry if row.op == "env.reset"}
    assert sent["response.bytes"] < 2000
    assert here.episodes[0].start_digest == there.episodes[0].start_digest is not None


@pytest.mark.parametrize(
    ("env", "error", "message"),
    [(Walk(), TypeError, "pass an EnvFactory"), ("127.0.0.1:1", ValueError, "list of their")],
)
def test_what_workers_cannot_build_is_refused_with_what_to_pass(env, error, message):
    with pytest.raises(error, match=message):
        rlmesh.run(Stepper(), env, workers=2)


def test_a_factory_that_fails_or_cannot_travel_says_so():
    lock = threading.Lock()
    with pytest.raises(rlmesh.EnvironmentException, match="ZeroDivisionError"):
        rlmesh.run(Stepper(), lambda: 1 / 0, workers=2, retries=3, on_error="record")
    with pytest.raises(TypeError, match="inside make"):
        rlmesh.run(Stepper(), lambda: lock, workers=2)


def test_a_dead_or_hung_worker_is_replaced_and_its_episode_played_again(run, faults):
    expected = alone(SEEDS)
    (faults / "2").write_text("SIGSEGV SIGKILL")
    (faults / "5").write_text("hang")
    seen = Seen()

    result = run(
        Stepper(), Walks, seeds=SEEDS, workers=2, retries=2, request_timeout_seconds=3, hooks=seen
    )

    assert facts(result) == expected
    assert {e.index: e.attempts for e in result.episodes if e.attempts > 1} == {2: 3, 5: 2}
    assert sorted(seen.ended) == list(SEEDS)
    assert not any(map(is_running, seen.pids))


def test_without_retries_a_segfault_ends_the_run_and_is_named(faults):
    (faults / "7").write_text("SIGSEGV")

    with pytest.raises(ConnectionError) as raised:
        rlmesh.run(Stepper(), Walks, seeds=SEEDS, workers=2)

    assert "killed by SIGSEGV" in raised.value.__notes__[0]
    assert "episode 7 (seed 7)" in raised.value.__notes__[1]
    kept = raised.value.partial_result
    assert set(facts(kept)) < set(alone(SEEDS))
    assert kept.num_missing == 12 - kept.num_episodes


def test_recorded_errors_are_left_out_of_the_rate_and_shown_beside_it(faults):
    expected = alone(SEEDS)
    (faults / "1").write_text("SIGSEGV SIGSEGV")
    (faults / "4").write_text("raise")

    result = rlmesh.run(Stepper(), Walks, seeds=SEEDS, workers=2, retries=1, on_error="record")

    errors = {e.index: (e.attempts, e.success, e.error) for e in result.episodes if e.error}
    assert {index: error[:2] for index, error in errors.items()} == {1: (2, None), 4: (1, None)}
    assert "SIGSEGV" in errors[1][2]
    assert "the gripper is missing" in errors[4][2]
    good = [row for row in expected if row[0] not in errors]
    assert [row for row in facts(result) if row[-1] is None] == good
    won = sum(row[5] for row in good)
    assert (result.success_rate, result.success_rate_if_errors_failed) == (won / 10, won / 12)
    assert result.mean_reward == pytest.approx(sum(row[4] for row in good) / 10)
    assert f"({won}/10," in str(result)
    assert f"({won}/12," in str(result)


def test_a_slow_model_does_not_time_out_envs_that_have_answered(serve):
    def policy(observation):
        time.sleep(0.6 * (next(calls) == 3))
        return np.zeros(1, "f4")

    calls, servers = itertools.count(), [serve(Walk(pause=0.01)).address for _ in range(2)]

    result = rlmesh.run(rlmesh.Model(policy), servers, seeds=SEEDS, request_timeout_seconds=0.4)

    assert result.num_episodes == 12


def test_a_policys_own_connection_error_is_not_retried():
    calls = []

    def policy(observation):
        calls.append(1)
        raise ConnectionError("the API is down")

    with pytest.raises(ConnectionError, match="API"):
        rlmesh.run(rlmesh.Model(policy), Walk(), retries=3)
    assert calls == [1]


def test_a_hooks_error_ends_the_run_even_if_errors_are_recorded():
    class Broken(rlmesh.RunHooks):
        def on_step(self, event):
            raise KeyError("hook")

    with pytest.raises(KeyError):
        rlmesh.run(Stepper(), Walk(), episodes=3, on_error="record", hooks=Broken())


def test_one_bad_row_of_a_batch_is_the_only_error(run, host, serve):
    class Picky(Stepper):
        def predict_batch(self, observations, context):
            if any(row["episode_seed"] == 3 for row in context):
                raise ValueError("out of distribution")
            return super().predict_batch(observations)

    lanes = serve([Walk() for _ in range(4)])

    result = run(host(Picky()), lanes, seeds=SEEDS, on_error="record")

    assert [e.index for e in result.episodes if e.error] == [3]
    assert facts(result)[4:] == alone(SEEDS)[4:]


@needs_modes
def test_an_error_in_a_vector_env_takes_the_episodes_in_progress_and_no_others(run, faults):
    expected = alone(SEEDS)
    (faults / "4").write_text("raise")

    result = run(Stepper(), gym.vector.SyncVectorEnv([Walk] * 3), seeds=SEEDS, on_error="record")

    assert result.episodes[4].error
    assert (result.num_episodes, result.num_errors) == (12, 3)
    assert {row for row in facts(result) if row[-1] is None} < set(expected)


def test_a_list_of_servers_shares_the_queue_and_outlives_one_of_them(
    run, spawn, faults, monkeypatch
):
    monkeypatch.setitem(
        rlmesh._remote.options.ConnectOptions.__init__.__kwdefaults__,
        "connect_timeout_seconds",
        0.5,
    )
    expected = alone(range(40))
    pause = '{"pause": 0.02}'
    servers = [spawn("crew:Walks", "--num-envs", n, "--kwargs-json", pause) for n in (1, 2)]
    (faults / "5").write_text("SIGKILL")

    with pytest.warns(UserWarning, match="a lane less"):
        result = run(Stepper(), [s.address for s in servers], seeds=range(40), retries=1)

    assert facts(result) == expected
    assert result.episodes[5].attempts == 2


@pytest.mark.parametrize(("gain", "same"), [(0.1, True), (0.2, False)])
def test_a_model_server_may_come_back_but_not_as_another_model(gain, same, spawn, serve):
    first = spawn("crew:Stepper")

    class Swap(rlmesh.RunHooks):
        def on_episode_end(self, result):
            if first.poll() is None:
                first.kill()
                first.wait()
                port = first.address.rpartition(":")[2]
                spawn("crew:Stepper", "--kwargs-json", f'{{"gain": {gain}}}', port=port)

    def play():
        model, lanes = rlmesh.RemoteModel(first.address), serve([Walk() for _ in range(3)])
        return rlmesh.run(model, lanes, seeds=SEEDS, retries=1, hooks=Swap())

    if same:
        assert facts(play()) == alone(SEEDS)
    else:
        with pytest.raises(rlmesh.ProtocolException, match=r"parameters\.gain was 0\.1"):
            play()


def test_a_model_with_state_of_its_own_takes_one_worker_for_each_replica():
    expected = outcomes(rlmesh.run(rlmesh.Model(Counter), Walk(), seeds=SEEDS))

    with pytest.warns(UserWarning, match="replicas=N"):
        result = rlmesh.run(rlmesh.Model(Counter), Walks, seeds=SEEDS, workers=3, replicas=2)

    assert outcomes(result) == expected


def test_auto_adds_workers_for_an_env_that_waits():
    seen = Seen()

    result = rlmesh.run(Stepper(), slow_walk, seeds=range(40), workers="auto", hooks=seen)

    assert facts(result) == alone(range(40))
    assert len(seen.pids) > 1


async def test_a_cancelled_run_leaves_no_worker_even_one_that_hangs(faults):
    (faults / "0").write_text("hang")
    seen = Seen()
    task = asyncio.create_task(
        rlmesh.run_async(Stepper(), Walks, seeds=SEEDS, workers=2, hooks=seen)
    )
    await asyncio.to_thread(eventually, lambda: len(seen.ended) == 11)

    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task

    assert len(seen.pids) == 2
    assert not any(map(is_running, seen.pids))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_workers_and_their_children_end_with_their_run(number, write):
    program = write("""
        import ctypes, os, subprocess, rlmesh
        from crew import Stepper, Walk
        class Stuck(Walk):
            def step(self, action):
                os.write(1, f"{os.getpid()} {subprocess.Popen(['sleep', '100']).pid}\\n".encode())
                ctypes.PyDLL(None).sleep(100)  # holding the GIL
        rlmesh.run(Stepper(), lambda: Stuck(), episodes=2, workers=2)
    """)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, program], **pipes) as parent:
        pids = [int(pid) for _ in range(2) for pid in parent.stdout.readline().split()]
        parent.send_signal(number)

    assert len(pids) == 4
    eventually(lambda: not any(map(is_running, pids)))


def test_workers_get_a_factory_and_an_id_as_the_script_has_changed_them(python, write):
    write(
        "from crew import Walk\nGOAL = -99\nclass Factory:\n    def make(s): return Walk(GOAL)",
        "mine.py",
    )

    done = python("""
        import gymnasium as gym, mine, rlmesh
        from crew import Stepper
        mine.GOAL, gym.spec("CartPole-v1").max_episode_steps = 99, 3
        print(rlmesh.run(Stepper, mine.Factory, episodes=2, workers=2).success_rate)
        print(rlmesh.run(rlmesh.RANDOM_SAMPLE, "CartPole-v1", episodes=2, workers=2).total_steps)
    """)

    assert done.stdout.split() == ["0.0", "6"]


@pytest.mark.parametrize("number", ["SIGKILL", "SIGTERM"])
def test_a_retry_goes_to_a_spare_server(number, spawn, faults):
    expected, servers = alone([5]), [spawn("crew:Walks").address for _ in range(2)]
    (faults / "5").write_text(number)

    assert facts(rlmesh.run(Stepper, servers, seeds=[5], retries=1)) == expected


@given(
    st.integers(1, 5),
    st.integers(0, 2),
    st.lists(st.sampled_from(["", "lost", "lost lost", "own"]), max_size=12),
)
def test_whatever_fails_each_episode_is_counted_once(lanes, retries, troubles):
    class Flaky(Walk):
        def step(self, action):
            if self.left == 1 and pending[self.seed]:
                raise (LostConnectionError if pending[self.seed].pop() == "lost" else KeyError)()
            return super().step(action)

    pending, seeds, seen = [one.split() for one in troubles], range(len(troubles)), Seen()
    run = RunResources.create(driver := Driver(), None, survives_errors=True)
    options = RunOptions(seeds=seeds, retries=retries, on_error="record", hooks=seen)
    model = model_target(Stepper, 1, driver)
    run.cleanup.push(model.close)

    async def connect(task):
        resources = run.for_task(task.cleanup)
        envs = [env_target(Flaky(), options, driver, None) for _ in range(lanes)]
        ports = [(await env.open(resources))[0] for env in envs]
        binder = TaskBinder(model, options, run, task.cleanup)
        bound = await binder.bind(envs[0], ports[0].contract, lanes, resources)
        for index, port in enumerate(ports):
            bound.add_lane(port, index)
        return bound

    result = driver.run(Runner({None: options}, run).run(lambda _: LanePool(connect), run_result))

    losses = [one.count("lost") for one in troubles]
    assert sorted(seen.ended) == list(seeds)
    assert [e.attempts for e in result.episodes] == [min(lost, retries) + 1 for lost in losses]
    failed = [one == "own" or lost > retries for one, lost in zip(troubles, losses, strict=True)]
    assert [e.error is not None for e in result.episodes] == failed
    assert {row for row in facts(result) if row[-1] is None} <= set(alone(seeds))


def test_a_repeatable_env_is_reset_while_a_model_that_keeps_state_plays_another(tmp_path):
    class Announced(Walk):
        def reset(self, *, seed=None, options=None):
            (tmp_path / f"reset {seed}").touch()
            return super().reset(seed=seed)

        def step(self, action):
            eventually(lambda: len(list(tmp_path.glob("reset *"))) > 1, seconds=60)
            return super().step(action)

    class Repeatable(rlmesh.EnvFactory):
        repeatable = True

        def make(self):
            return Announced()

    class OneAtATime(rlmesh.Model):
        playing = None

        def predict(self, observation, context):
            assert self.playing in (None, context["episode_id"])
            self.playing = context["episode_id"]
            return 0.1 * abs(observation[1:])

        def on_episode_end(self):
            self.playing = None

    with pytest.warns(UserWarning, match="replicas"):
        result = rlmesh.run(OneAtATime, Repeatable, seeds=range(12), workers=4)

    assert facts(result) == alone(range(12))
