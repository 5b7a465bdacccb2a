"""The same-host link, stepping ahead and views: faster, and never another result."""

import asyncio
import hashlib
import json
import os
import queue
import socket
import struct
from pathlib import Path
from unittest import mock

import grpc
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rigs import Clock, Studio, Watcher, fingerprint, idle, model_with, outcomes, spec_of

import rlmesh
import rlmesh.adapters as adapt
from rlmesh._remote.wire.schema import core_pb, env_pb
from rlmesh.adapters._projection import ObservationProjection

EXTENSIONS = ("SAME_HOST", "STEP_AHEAD", "VIEW")
linux = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="the link needs Linux")


IMAGES = st.builds(
    adapt.Image,
    st.sampled_from([adapt.IMAGE_PRIMARY, adapt.IMAGE_WRIST]),
    size=st.sampled_from([None, 17, 48, 80]),
    resample=st.sampled_from(["bilinear", "bilinear_aa", "lanczos3_aa", "area"]),
    fit=st.sampled_from(["stretch", "crop", "pad"]),
    allow_upscale=st.just(True),
    layout=st.sampled_from(["hwc", "chw"]),
    dtype=st.just("float32"),
    normalize=st.sampled_from([False, (-1, 1)]),
    channel_order=st.sampled_from(["rgb", "bgr"]),
    jpeg_quality=st.sampled_from([None, None, 90]),
    crop=st.sampled_from([None, 0.8]),
    stack=st.sampled_from([1, 3]),
)


def watchful(spec, seen):
    def predict_chunk(self, observation, context):
        seen.append((fingerprint(observation), fingerprint(context["info"])))
        level = sum(np.mean(value) for value in observation.values() if not isinstance(value, str))
        return (level % 1 + np.arange(4.0))[:, None]

    return model_with(spec=spec, predict_chunk=predict_chunk)


def only(*extensions):
    return mock.patch.dict(
        os.environ, {f"RLMESH_{n}": "" if n in extensions else "off" for n in EXTENSIONS}
    )


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    images=st.lists(IMAGES, max_size=2),
    previous=st.booleans(),
    on=st.sets(st.sampled_from(EXTENSIONS), min_size=1) | st.just(set(EXTENSIONS)),
    served=st.sampled_from(["env", "env", "model", "env model"]),
    use_async=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "seeds": st.lists(st.integers(0, 17), min_size=1, max_size=3, unique=True),
            "execution_horizon": st.integers(1, 4),
            "max_episode_steps": st.integers(2, 12),
            "stop_on_success": st.booleans(),
            "success": st.just("any"),
        }
    ),
)
def test_any_mix_of_extensions_gives_the_same_episodes_as_none(
    serve, images, previous, on, served, use_async, options
):
    inputs = {f"image{i}": image for i, image in enumerate(images)}
    inputs |= {"t": adapt.State("x/time"), "task": adapt.Text(adapt.INSTRUCTION)}
    spec = spec_of(**inputs, **({"last": adapt.Previous("x/move")} if previous else {}))

    def play(extensions, served):
        seen, env, servers = [], Studio(), []
        model, target = watchful(spec, seen), env
        with only(*extensions):
            if "env" in served:
                servers.append(target := serve(env))
            if "model" in served:
                servers.append(serve(model))
                model = rlmesh.RemoteModel(servers[-1].address)
            try:
                if use_async:
                    result, notes = asyncio.run(model.run_async(target, **options)), None
                else:
                    result, notes = model.run(target, **options), None
            except (KeyError, rlmesh.EnvironmentException) as error:
                result, notes = error.partial_result, error.__notes__
        for server in servers:
            server.shutdown()
        return outcomes(result), notes, seen, env.actions

    assert play(on, served) == play((), served) == play((), "")


def traffic(result, op="env.step"):
    rows = {row.metric: row for row in result.telemetry if row.op == op}
    return rows["request.bytes"].count, rows["request.bytes"].avg + rows["response.bytes"].avg


def test_a_chunk_takes_one_request_unless_a_hook_watches_each_step(serve):
    model, server = model_with(predict_chunk=lambda self, obs: np.zeros((8, 1))), serve(Clock(20))
    with only("STEP_AHEAD"):
        assert traffic(model.run(server, execution_horizon=8))[0] == 3
        assert traffic(model.run(server, execution_horizon=8, hooks=Watcher()))[0] == 20
    with only():
        assert traffic(model.run(server, execution_horizon=8))[0] == 20


def test_a_bad_action_late_in_a_chunk_fails_at_its_own_step(serve):
    model = model_with(predict_chunk=lambda self, obs: [[0], [0], [np.nan], [0]])
    with pytest.raises(ValueError, match="NaN") as caught:
        model.run(serve(env := Clock(9)), execution_horizon=4)
    assert (env.actions, caught.value.__notes__) == (
        [0, 0],
        ["in episode 0 (seed None), at step 2"],
    )


def test_only_what_the_model_reads_is_sent_unless_a_hook_could_see_more(serve):
    spec = spec_of(image=adapt.Image(adapt.IMAGE_PRIMARY, height=24, width=32))
    model, env, watcher = rlmesh.Model(lambda obs: [0], spec=spec), Studio(), Watcher()
    env.trace = np.zeros(0)
    server, remote = serve(env), rlmesh.RemoteModel(serve(model).address)
    with only("VIEW"):
        assert 2304 < traffic(model.run(server))[1] < 2700
        assert 2304 < traffic(remote.run(server))[1] < 2700
        assert 2304 < traffic(remote.run(server, hooks=watcher), "model.predict")[1] < 2800
    assert watcher.steps[0].observation["cameras"]["unused"].shape == (96, 128, 3)


def test_a_views_pixels_are_those_that_its_version_stands_for():
    """If the kernel's rounding changes, peers of different versions would disagree: bump VIEW."""
    modes = ("bilinear", "bilinear_aa", "bicubic_aa", "lanczos3_aa", "area")
    images = [
        {"type": "image", "role": adapt.IMAGE_PRIMARY, "height": side, "width": side}
        | {"fit": "pad", "resample": mode}
        for mode in modes
        for side in (31, 100)
    ]
    frame = (np.arange(96 * 128 * 3) ** 2 % 251).astype(np.uint8).reshape(96, 128, 3)
    frames = ObservationProjection(Studio, json.dumps({"leaves": [], "images": images}))(
        {"cameras": {"front": frame}}
    )
    assert (
        hashlib.sha256(b"".join(map(bytes, frames.values()))).hexdigest()[:16] == "f34ccdad871ae51e"
    )


@pytest.mark.parametrize(
    "view",
    [
        "[",
        {"leaves": [["missing"]], "images": []},
        {"leaves": [], "images": [{"type": "custom", "transform": "os:getcwd"}]},
        {
            "leaves": [],
            "images": [{"type": "image", "role": "image/primary", "allow_upscale": True}],
        },
    ],
)
def test_a_view_that_is_malformed_or_names_code_is_refused(view):
    with pytest.raises(ValueError, match="view"):
        ObservationProjection(Studio, view if isinstance(view, str) else json.dumps(view))


def shared_mappings(pid="self"):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:rlmesh")


@linux
@pytest.mark.parametrize("extensions", [("SAME_HOST",), ()])
def test_frames_go_through_shared_memory_unless_that_is_off_and_never_change(spawn, extensions):
    server, local = spawn("rigs:Studio", RLMESH_SAME_HOST="on"), Studio()
    with only(*extensions), rlmesh.RemoteEnv(server.address) as env:
        kept = [env.reset(seed=8)[0], *(env.step([0])[0] for _ in range(9))]
        assert shared_mappings(server.pid) in ((1, 2) if extensions else (0,))
    local.reset(seed=8)
    for local.t, observation in enumerate(kept):
        assert np.array_equal(observation["cameras"]["front"], local.observe()["cameras"]["front"])


@linux
def test_a_killed_server_leaves_nothing_behind(spawn):
    before, server = (
        set(os.listdir("/dev/shm")),
        spawn("rigs:Studio", RLMESH_SAME_HOST="on"),
    )
    with only("SAME_HOST"), rlmesh.RemoteEnv(server.address) as env:
        env.reset()
        held = [os.readlink(fd) for fd in Path(f"/proc/{server.pid}/fd").iterdir()]
        inodes = {name[8:-1] for name in held if name.startswith("socket:")}

        def named_sockets():
            rows = map(str.split, Path("/proc/net/unix").read_text().splitlines())
            return {row[7] for row in rows if row[6] in inodes and row[7:]}

        assert [name[:8] for name in named_sockets()] == ["@rlmesh-"]
        server.kill()
        server.wait()
        with pytest.raises(ConnectionError, match=server.address):
            env.step([0])
    assert not named_sockets()
    assert set(os.listdir("/dev/shm")) == before


class LinkClient:
    """A client of the link, written out by hand."""

    def __init__(self, server, secret=None):
        self.channel = grpc.insecure_channel(server.address.partition("://")[2])
        self.said = queue.SimpleQueue()
        offer = self.channel.stream_stream("/rlmesh.core.v1.LinkService/Offer")
        self.control = offer(iter(self.said.get, None))
        self.said.put(b"")
        self.ticket = core_pb.OfferResponse.FromString(next(self.control))
        self.socket = self.connect(secret or self.ticket.client_secret)

    def connect(self, secret):
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.connect("\0" + self.ticket.name)
        connection.send(secret)
        return connection

    def enter(self):
        self.said.put(b"")
        return next(self.control, None) == b"" and self.socket.recv(64) == self.ticket.server_secret

    def close(self):
        self.said.put(None)
        self.socket.close()
        self.channel.close()


@pytest.fixture
def link_client(serve):
    with only("SAME_HOST"):
        server, made = serve(Clock(), max_message_bytes=100_000), []
        yield lambda *secret: made.append(LinkClient(server, *secret)) or made[-1]
        for one in made:
            one.close()
        assert idle().run(server).total_steps == 3


@linux
def test_only_the_holder_of_the_ticket_gets_in_and_only_once(link_client):
    assert not link_client(b"x" * 32).enter()

    client = link_client(b"a stranger who knocks first")
    stranger, client.socket = client.socket, client.connect(client.ticket.client_secret)
    assert client.enter()
    with stranger:
        assert stranger.recv(64) == b""
    client.socket.send(b"\0" + env_pb.JoinRequest(request_id="r", reset={}).SerializeToString())
    assert env_pb.JoinResponse.FromString(client.socket.recv(999)[1:]).WhichOneof("kind") == "reset"
    with pytest.raises(ConnectionRefusedError):
        client.connect(client.ticket.client_secret)


@linux
@pytest.mark.parametrize(
    ("notice", "size", "sealed", "cause"),
    [
        ((1, 0, 10), 4096, False, "not sealed"),
        ((1, 0, 5000), 4096, True, "not within slot"),
        ((1, 0, 2**63), 4096, True, "larger than max"),
        ((1, 0, 0), 8, True, "too small"),
        ((1, 7, 10), None, True, "not within slot"),
        ((1, 999, 10), 4096, True, "malformed"),
        ((2, 0, 10), 4096, True, "malformed"),
    ],
)
def test_the_peers_memory_is_not_trusted(link_client, notice, size, sealed, cause):
    import fcntl

    client = link_client()
    assert client.enter()
    with open(os.memfd_create("test", os.MFD_ALLOW_SEALING), "wb") as memory:
        memory.truncate(size or 0)
        if sealed:
            fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        socket.send_fds(
            client.socket, [struct.pack("<IIQ", *notice)], [memory.fileno()] * bool(size)
        )
    with pytest.raises(grpc.RpcError, match=cause):
        next(client.control)


@linux
def test_the_link_needs_the_token(serve):
    with only("SAME_HOST"), pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        LinkClient(serve(Clock(), token="sesame"))


def test_more_lanes_than_the_socket_has_room_for(run, serve):
    lanes = serve([Clock() for _ in range(400)])
    remote = rlmesh.RemoteModel(serve(rlmesh.Model(lambda obs: obs)).address)
    assert run(remote, lanes, episodes=400).total_steps == 1200


def test_sessions_that_take_turns_on_one_handle_each_get_their_own_view(serve):
    def first_frames(env):
        seen = []
        images = [
            adapt.Image(adapt.IMAGE_PRIMARY, 24, 32, upside_down=turn) for turn in (False, True)
        ]
        sessions = [watchful(spec_of(image=image), seen).session(env) for image in images]
        for session in sessions * 2:
            session.run(max_episode_steps=1)
        return seen

    with rlmesh.RemoteEnv(serve(Studio()).address) as handle:
        assert first_frames(handle) == first_frames(Studio())
