"""openpi's protocol, as client and as server. tests/peers tries both with openpi's own client."""

import socket
import threading
import traceback
import urllib.request
import warnings

import gymnasium as gym
import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import msgpack
import numpy as np
import pytest
import trustme
import websockets
from crew import Stepper, Walk, alone, facts
from faults import HANG, KILL
from hypothesis import given
from rigs import Camera, Clock, Counter, same, spec_of
from websockets.sync.client import connect
from websockets.sync.server import serve as serve_websocket

import rlmesh
import rlmesh.adapters as adapt
from rlmesh._remote.openpi.codec import pack, unpack


@pytest.fixture
def openpi():
    servers = []

    def start(model, address=None, replicas=1, **options):
        options = rlmesh.ServeOptions(**options)
        servers.append(
            rlmesh.ModelServer(
                model, address, options=options, replicas=replicas, protocol="openpi"
            )
        )
        servers[-1].start()
        return servers[-1].address

    yield start
    for server in servers:
        server.shutdown()


@pytest.fixture
def foreign():
    """A server that answers every observation with what it is given."""
    servers = []

    def start(reply):
        def handle(connection):
            connection.send(pack({"robot": "aloha", "connection": str(connection.id)}))
            for _ in connection:
                connection.send(reply)

        servers.append(server := serve_websocket(handle, "127.0.0.1", 0))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return rlmesh.RemoteModel(f"ws://127.0.0.1:{server.socket.getsockname()[1]}")

    yield start
    for server in servers:
        server.shutdown()


class Chunky(rlmesh.Model):
    spec = spec_of(
        image=adapt.Image(adapt.IMAGE_PRIMARY, stack=2),
        time=adapt.State("x/time"),
        prompt=adapt.Text(adapt.INSTRUCTION),
    )

    def predict_chunk(self, observation, context):
        start = (
            observation["image"].mean() + len(observation["prompt"]) + context["predict_seed"] % 7
        )
        return (start + observation["time"] * np.arange(5)[:, None]).astype("f4")


@pytest.mark.parametrize("horizon", [1, 3])
def test_adapters_chunks_and_seeds_work_as_for_a_local_model(horizon, run, openpi):
    envs, keywords = [Camera(8), Camera(8)], {"execution_horizon": horizon, "instruction": "go on"}
    models = Chunky(), rlmesh.RemoteModel(openpi(Chunky), spec=Chunky.spec)

    for model, env in zip(models, envs, strict=True):
        run(model, env, seeds=[4, 2**64 - 1], **keywords)

    assert envs[0].actions == envs[1].actions
    assert len(envs[0].actions) == 16


def test_lanes_share_the_servers_batches_and_a_saved_run_knows_the_model(
    run, openpi, serve, tmp_path
):
    model, lanes = Stepper(), serve([Walk(pause=0.002) for _ in range(4)])

    result = run(rlmesh.RemoteModel(openpi(model)), lanes, seeds=range(40), out=tmp_path)

    assert facts(result) == alone(range(40))
    assert max(model.batches) > 1
    with pytest.raises(ValueError, match=r"parameters\.gain"):
        run(
            rlmesh.RemoteModel(openpi(Stepper.from_config(gain=1))),
            lanes,
            seeds=range(40),
            out=tmp_path,
        )


def test_a_connection_is_an_episode_for_a_model_with_state(openpi):
    with pytest.warns(UserWarning, match="no reset"):
        address = openpi(rlmesh.Model(Counter))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "episodes take turns")
        rlmesh.run(rlmesh.RemoteModel(address), env := Clock(), episodes=3)

    assert env.actions == [1, 2, 3] * 3


async def test_a_session_may_mix_sync_and_async_calls(openpi):
    async with rlmesh.RemoteModel(openpi(Stepper)).session(Walk()) as session:
        observation, _ = session.reset(seed=0)

        assert session.predict(observation) == await session.predict_async(observation)


def test_a_models_error_is_a_text_frame_and_code_1011(run, openpi):
    address = openpi(rlmesh.Model(lambda observation: observation["wrist"]))

    with connect(address) as connection:
        connection.recv()
        connection.send(pack({}))
        assert "KeyError: 'wrist'" in connection.recv()
        with pytest.raises(websockets.ConnectionClosed, match="1011"):
            connection.recv()
    with pytest.raises(RuntimeError, match=r"(?s)model error: .*IndexError"):
        run(rlmesh.RemoteModel(address), Clock(), retries=2)


FOOTNOTE = "--------------------\nFor simplicity, JAX has removed its internal frames."


@pytest.mark.parametrize("chained", [False, True])
def test_a_servers_error_is_its_exceptions_line_and_not_a_footnote(chained):
    def answer(connection):
        connection.send(pack({}))
        for _ in connection:
            try:
                raise TypeError(f"shapes differ\n  (7,)\n{FOOTNOTE}") from (
                    KeyError("inner") if chained else None
                )
            except TypeError:
                connection.send(traceback.format_exc())

    with serve_websocket(answer, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        model = rlmesh.RemoteModel(f"ws://127.0.0.1:{server.socket.getsockname()[1]}")
        with pytest.raises(RuntimeError, match=r"^model error: TypeError: shapes differ \(ws:"):
            rlmesh.run(model, Walk())


@pytest.mark.parametrize(("seed", "error"), [(KILL, ConnectionError), (HANG, TimeoutError)])
def test_a_dead_or_stuck_server_is_named_and_the_finished_episodes_kept(seed, error, run, spawn):
    server = spawn("faults:Unreliable", "--protocol", "openpi")

    with pytest.raises(error, match=server.address) as raised:
        run(rlmesh.RemoteModel(server.address), Clock(), seeds=[1, seed], request_timeout_seconds=1)

    assert raised.value.partial_result.num_episodes == 1


def test_the_command_line_serves_and_evaluates_and_sigterm_stops_it(spawn, cli):
    server = spawn("crew:Stepper", "--protocol", "openpi")

    said = cli("run", server.address, "crew:Walks", "--seeds", "0..9", "--workers", 2).stdout

    assert said == f"{rlmesh.run(Stepper, Walk(), seeds=range(10))}\n"
    with connect(server.address):
        server.terminate()
        assert server.wait(10) == 0


def test_nobody_listening_is_a_connection_error():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"ws://127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(ConnectionError, match="could not connect"):
            rlmesh.run(rlmesh.RemoteModel(address, connect_timeout_seconds=0.2), Clock())


def test_the_rules_on_binds_and_tokens_hold(openpi, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    with pytest.raises(ValueError, match="allow_anonymous"):
        openpi(Stepper, "0.0.0.0:0")
    address = openpi(Stepper, token="sesame")

    assert rlmesh.run(rlmesh.RemoteModel(address, token="sesame"), Walk()).num_episodes == 1
    for token in (None, "sesam"):
        with pytest.raises(ConnectionError, match="401"):
            rlmesh.run(rlmesh.RemoteModel(address, token=token), Walk())
    with pytest.raises(websockets.InvalidStatus, match="403"):
        connect(openpi(Stepper), origin="https://example.org", proxy=None)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(address.replace("ws", "http") + "/healthz") as response:
        assert response.status == 200
    with pytest.raises(RuntimeError, match="server error"):
        openpi(Stepper, address.removeprefix("ws://"))


def test_tls(openpi, tmp_path):
    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own")
    address = openpi(Stepper, tls_cert=tmp_path / "own", tls_key=tmp_path / "own")

    assert rlmesh.run(rlmesh.RemoteModel(address, tls_ca=tmp_path / "ca"), Walk()).num_episodes == 1
    with pytest.raises(ConnectionError, match="certificate"):
        rlmesh.run(rlmesh.RemoteModel(address), Walk())


def test_a_single_action_is_not_taken_for_a_chunk(foreign):
    rlmesh.run(foreign(pack({"actions": np.array([2.0])})), env := Clock(), execution_horizon=2)

    assert env.actions == [2, 2, 2]


@pytest.mark.parametrize("reply", [b"\xc1", pack([1]), pack({"action": 1})])
def test_a_malformed_reply_is_a_protocol_error(reply, foreign):
    with pytest.raises(rlmesh.ProtocolException):
        rlmesh.run(foreign(reply), Clock())


@pytest.mark.parametrize(
    "fields",
    [
        {b"dtype": "|O"},
        {b"dtype": "|V8"},
        {b"dtype": "<c8"},
        {b"dtype": "f4,f4"},
        {b"dtype": [["a", "O"]]},
        {b"shape": [2**40]},
        {b"shape": [-1]},
        {b"data": "text"},
        {b"dtype": "|S0", b"shape": [2**40], b"data": b""},
    ],
)
def test_a_bad_array_is_refused_and_the_server_lives(fields, openpi):
    array = {b"__ndarray__": True, b"data": bytes(8), b"dtype": "<f8", b"shape": [1]} | fields
    address = openpi(Stepper)

    with connect(address) as connection:
        connection.recv()
        connection.send(msgpack.packb({"state": array}))
        assert connection.recv().startswith("a malformed message")
    assert rlmesh.run(rlmesh.RemoteModel(address), Walk()).num_episodes == 1


NUMBERS = st.sampled_from(["?", "u1", "i2", "i8", "u8", "f2", "f4", "f8", "U3"])


@given(hnp.arrays(NUMBERS, hnp.array_shapes(min_dims=0, min_side=0)))
def test_arrays_come_back_as_they_went_and_writable(array):
    back = unpack(pack({"a": [array.T]}))["a"][0]

    assert same(back, array.T)
    assert back.flags.writeable


def test_a_model_that_takes_turns_does_not_deadlock_a_vector_env(openpi):
    with pytest.warns(UserWarning, match="no reset"):
        model = rlmesh.RemoteModel(openpi(rlmesh.Model(Counter)))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "episodes take turns")
        assert rlmesh.run(model, gym.vector.SyncVectorEnv([Clock] * 2), episodes=3).total_steps == 9


def test_tuples_are_refused_and_metadata_that_counts_is_no_other_model(foreign):
    model = foreign(pack({"actions": np.zeros((1, 1))}))

    with pytest.raises(ValueError, match="tuple"):
        rlmesh.run(model, "Blackjack-v1")
    assert rlmesh.run(model, Clock(), episodes=3, fingerprint=True).identity["model"][
        "metadata"
    ] == {"robot": "aloha"}
