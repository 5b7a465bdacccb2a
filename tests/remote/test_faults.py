"""Real processes and real signals. `make test` runs these over each link."""

import asyncio
import contextlib
import logging
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import faults
import grpc
import gymnasium as gym
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from rigs import Camera, Clock, idle, spec_of, still

import rlmesh
from rlmesh._remote.wire.schema import core_pb
from rlmesh._remote.wire.space_codec import read_contract

TARGETS = {"env": "faults:Treacherous", "model": "faults:Unreliable"}
DRIVERS = (
    rlmesh.run,
    lambda *arguments, **options: asyncio.run(rlmesh.run_async(*arguments, **options)),
)


@pytest.fixture(params=TARGETS)
def side(request):
    return request.param


def pair(side, address):
    return (idle(), address) if side == "env" else (rlmesh.RemoteModel(address), Clock())


def health_of(server):
    with grpc.insecure_channel(server.address.partition("://")[2]) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        return reply.ServingStatus.Name(reply.status)


def assert_lost_in_second_episode(error, address):
    assert isinstance(error, ConnectionError), repr(error)
    assert address in str(error)
    assert [(e.seed, e.steps) for e in error.partial_result.episodes] == [(5, 3)]
    assert "in episode 1" in error.__notes__[0]


def test_a_killed_server_is_a_connection_error_that_keeps_the_finished_episodes(run, spawn, side):
    server = spawn(TARGETS[side])
    with pytest.raises(ConnectionError) as caught:
        run(*pair(side, server.address), seeds=[5, faults.KILL, 6])
    assert_lost_in_second_episode(caught.value, server.address)


def test_a_session_goes_on_once_its_server_is_back(spawn, side):
    server = spawn(TARGETS[side])
    with rlmesh.session(*pair(side, server.address)) as session:
        with pytest.raises(ConnectionError):
            session.run(seeds=[faults.KILL])
        server.wait()
        spawn(TARGETS[side], port=server.address.rpartition(":")[2])
        assert session.run(seeds=[1]).total_steps == 3


def run_once_free(address):
    """Each server pings on its own clock, so one may drop a frozen client well before another."""
    while True:
        try:
            return idle().run(address)
        except ConnectionError as error:
            if "active Join session" not in str(error):
                raise


def test_a_frozen_peer_is_told_from_a_slow_one(spawn, write, python):
    """These all wait for pings to go unanswered, so they share the wait."""
    servers = {
        (side, seed, run): spawn(TARGETS[side])
        for side in TARGETS
        for seed in (faults.FREEZE, faults.HOG_GIL)
        for run in DRIVERS
    }
    held = {"env": spawn("faults:env"), "model": spawn(TARGETS["model"])}
    frozen_client = write(f"""
        import os, signal, rlmesh
        session = rlmesh.RemoteModel("{held["model"].address}").session("{held["env"].address}")
        session.predict(session.reset()[0])
        os.kill(os.getpid(), signal.SIGSTOP)
    """)
    hogging_client = f"""
        import faults, rigs, rlmesh
        with rigs.idle().session("{spawn("faults:env").address}") as session:
            session.reset()
            faults.misbehave(faults.HOG_GIL)
            print(session.run(episodes=1).total_steps)
    """
    with (
        ThreadPoolExecutor(len(servers) + 1) as pool,
        subprocess.Popen([sys.executable, frozen_client]) as client,
    ):
        try:
            runs = {
                (side, seed, run): pool.submit(run, *pair(side, server.address), seeds=[5, seed])
                for (side, seed, run), server in servers.items()
            }
            hog = pool.submit(python, hogging_client)
            for key, outcome in runs.items():
                if key[1] == faults.FREEZE:
                    assert_lost_in_second_episode(outcome.exception(), servers[key].address)
                else:
                    assert outcome.result().total_steps == 6
            assert hog.result().stdout == "3\n"
            assert held["model"].stdout.readline() == "ended\n"
            assert run_once_free(held["env"].address).total_steps == 3
        finally:
            client.kill()


def test_a_hung_call_times_out_is_logged_and_shows_in_health(run, spawn, side, caplog):
    server = spawn(TARGETS[side])
    op = "step" if side == "env" else "predict"
    assert health_of(server) == "SERVING"
    with pytest.raises(TimeoutError, match=f"{server.address} did not answer {op}") as caught:
        run(*pair(side, server.address), seeds=[5, faults.HANG], request_timeout_seconds=1)

    assert caught.value.partial_result.num_episodes == 1
    assert caplog.record_tuples[0][:2] == ("rlmesh", logging.WARNING)
    assert f"waiting for {op} from {server.address}" in caplog.text
    while health_of(server) != "NOT_SERVING":  # until it hears that the client has left
        pass
    assert re.search(
        rf"(?s){op} has run .* its client has left.*in misbehave", server.log.read_text()
    )


@pytest.mark.parametrize("seed", [faults.HANG, faults.HANG_IN_C])
def test_sigterm_ends_a_server_even_with_a_hung_call(write, side, seed):
    program = write(f"""
        import faults, rlmesh
        options = rlmesh.ServeOptions(drain_timeout_seconds=0.2, close_timeout_seconds=0.2)
        if "{side}" == "env":
            server = rlmesh.EnvServer(faults.env, options=options)
        else:
            server = rlmesh.ModelServer(faults.Unreliable, options=options)
        print(server.address, flush=True)
        server.serve()
    """)
    with (
        subprocess.Popen([sys.executable, program], stdout=subprocess.PIPE, text=True) as server,
        ThreadPoolExecutor() as pool,
    ):
        try:
            outcome = pool.submit(
                rlmesh.run, *pair(side, server.stdout.readline().strip()), seeds=[seed]
            )
            assert server.stdout.readline() == "hanging\n"
            server.send_signal(signal.SIGTERM)
            assert server.wait(20) == 0
        finally:
            server.kill()
        assert isinstance(outcome.exception(), ConnectionError)
        if (side, seed) == ("env", faults.HANG):
            assert server.stdout.read() == "closed\n"


def test_a_killed_clients_env_is_closed_once_and_its_place_is_free(spawn, python):
    server = spawn(TARGETS["env"], "--max-sessions", 1)
    python(f"""
        import os, rlmesh
        env = rlmesh.RemoteEnv("{server.address}")
        env.reset()
        os._exit(0)
    """)
    assert server.stdout.readline() == "closed\n"
    assert idle().run(server.address).total_steps == 3
    server.terminate()
    assert server.stdout.read() == "closed\n"


def test_a_handle_used_after_a_fork_names_spawn_and_leaves_its_parent_alone(serve, python):
    done = python(f"""
        import os, rlmesh
        env = rlmesh.RemoteEnv("{serve(Clock()).address}")
        env.reset()
        if not os.fork():
            for call in (lambda: env.step([0]), env.reset):
                try:
                    call()
                except RuntimeError as error:
                    print("spawn" in str(error), flush=True)
            env.close()
            os._exit(0)
        os.wait()
        print(env.step([0])[0])
    """)
    assert done.stdout == "True\nTrue\n[1.]\n"


def test_dropped_packets_are_a_timeout_at_the_latest(run, serve, monkeypatch):
    monkeypatch.setenv("RLMESH_SAME_HOST", "off")
    env = Clock()
    with contextlib.closing(faults.Proxy(serve(env).address)) as proxy:
        proxy.fault = lambda sent: "drop" if len(env.actions) > 4 else None
        with pytest.raises(TimeoutError) as caught:
            run(idle(), proxy.address, episodes=3, request_timeout_seconds=0.5)
    assert caught.value.partial_result.num_episodes == 1


def test_a_contract_with_a_huge_or_deep_space_is_refused_before_it_is_built():
    message = core_pb.EnvContract()
    message.spec.action_space.MergeFrom(type(message.spec.action_space)(dtype=9, discrete={"n": 2}))
    space = message.spec.observation_space
    space.MergeFrom(type(space)(shape=[2**20, 2**20], dtype=11, box={"unbounded": True}))
    with pytest.raises(
        ValueError, match=r"4,398,046,511,104 bytes.*1,073,741,824.*max_message_bytes"
    ):
        read_contract(message, 2**30, lanes_alone=True)

    env = Clock()
    for _ in range(33):
        env.observation_space = gym.spaces.Tuple([env.observation_space])
    with pytest.raises(ValueError, match="limit of 32"):
        rlmesh.EnvServer(env)


def test_a_served_model_imports_an_entry_point_only_if_its_own_side_trusts_it(serve):
    spec = spec_of(x=rlmesh.adapters.Custom(entrypoint="builtins:len"))
    wary, trusting = (
        serve(rlmesh.Model(still, spec=spec, trust_entrypoints=t)) for t in (False, True)
    )
    with pytest.raises(rlmesh.AdapterResolutionError, match="trust_entrypoints"):
        rlmesh.RemoteModel(wary.address).run(Camera(), trust_entrypoints=True)
    assert rlmesh.RemoteModel(trusting.address).run(Camera()).total_steps == 3
