"""Tokens, TLS, health and reflection, and requests that are not well formed, on both services."""

import queue

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from rigs import Clock, idle

import rlmesh
from rlmesh._remote.wire.schema import env_pb, model_pb

SERVICES = {"env": "rlmesh.env.v1.EnvService", "model": "rlmesh.model.v1.ModelService"}


@pytest.fixture(params=SERVICES)
def side(request):
    return request.param


@pytest.fixture
def start(side, serve):
    return lambda **options: serve(Clock() if side == "env" else idle(), **options)


def play(side, address, **dialling):
    if side == "model":
        return rlmesh.RemoteModel(address, **dialling).run(Clock()).total_steps
    with rlmesh.RemoteEnv(address, **dialling) as env:
        return idle().run(env).total_steps


def channel_to(server):
    return grpc.insecure_channel(server.address.partition("://")[2])


def test_every_call_needs_the_token(side, start):
    server = start(token="sesame", allow_remote_shutdown=True)
    methods = [f"/{SERVICES[side]}/{name}" for name in ("Handshake", "Join", "Shutdown")]
    with channel_to(server) as channel:
        for method in (*methods, "/grpc.health.v1.Health/Check"):
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(method)(b"", metadata=[("authorization", "sesam")])
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    with pytest.raises(ConnectionError, match="needs a token"):
        play(side, server.address)
    assert play(side, server.address, token="sesame") == 3


def test_an_open_bind_needs_a_token(side):
    kind, hosted = (rlmesh.EnvServer, Clock()) if side == "env" else (rlmesh.ModelServer, idle())
    with pytest.raises(ValueError, match=r"token.*allow_anonymous"):
        kind(hosted, "0.0.0.0:0")


def test_tls(side, start, tmp_path, monkeypatch):
    authority, paths = (
        trustme.CA(),
        {name: tmp_path / name for name in ("ca", "other", "cert", "key")},
    )
    issued = authority.issue_cert("127.0.0.1")
    pems = (
        authority.cert_pem,
        trustme.CA().cert_pem,
        issued.cert_chain_pems[0],
        issued.private_key_pem,
    )
    for pem, path in zip(pems, paths.values(), strict=True):
        pem.write_to_path(path)
    address = start(tls_cert=paths["cert"], tls_key=paths["key"]).address
    bare = address.removeprefix("tls://")

    assert play(side, address, tls_ca=paths["ca"]) == 3
    for target, trusted in ((address, paths["other"]), (bare, None)):
        with pytest.raises(ConnectionError):
            play(side, target, tls_ca=trusted, connect_timeout_seconds=0.5)
    monkeypatch.setenv("RLMESH_TLS_CA", str(paths["ca"]))
    assert play(side, bare) == 3


def test_health_and_reflection(side, start):
    with channel_to(start()) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        for name in ("", SERVICES[side]):
            assert health.Check(health_pb2.HealthCheckRequest(service=name)).status == 1
        assert next(health.Watch(health_pb2.HealthCheckRequest())).status == 1
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(health_pb2.HealthCheckRequest(service="other"))

        database = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICES[side] in database.get_services()
        methods = database.FindFileContainingSymbol(SERVICES[side]).service[0].method
        assert [method.name for method in methods] == ["Handshake", "Join", "Shutdown"]


def test_a_bad_message_is_refused_with_its_cause_and_the_server_lives(side, start):
    server, messages = start(max_message_bytes=10_000), env_pb if side == "env" else model_pb
    early = messages.JoinRequest(request_id="r", **{"step" if side == "env" else "predict": {}})
    with channel_to(server) as channel:
        requests = queue.SimpleQueue()
        join = channel.stream_stream(
            f"/{SERVICES[side]}/Join", None, messages.JoinResponse.FromString
        )
        replies = join(iter(requests.get, None))
        for request, cause in (
            (b"\x12\x7fshort", "malformed"),
            (b"\x2a\x01r\xc2\x3e\x00", "does not know that kind"),
            (early.SerializeToString(), "reset before" if side == "env" else "not resolved"),
        ):
            requests.put(request)
            error = next(replies).error
            assert (cause in error.message, error.is_recoverable) == (True, True)
        requests.put(b"x" * 10_001)
        with pytest.raises(grpc.RpcError, match="larger than max"):
            next(replies)
        requests.put(None)
    assert play(side, server.address) == 3


def test_another_protocol_generation_is_told_so(side, start):
    messages = env_pb if side == "env" else model_pb
    request = messages.HandshakeRequest(base={"protocol_generation": "v9"}).SerializeToString()
    with channel_to(start()) as channel:
        reply = messages.HandshakeResponse.FromString(
            channel.unary_unary(f"/{SERVICES[side]}/Handshake")(request)
        )
    assert (reply.base.compatible, reply.base.supported_workflow_editions) == (False, ["2026.06"])
    assert "rlmesh-wire-v1" in reply.base.error_message
