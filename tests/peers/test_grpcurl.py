"""grpcurl, which learns all that it knows of a server through reflection."""

import base64
import json

import numpy as np
import pytest
import trustme
from rigs import Clock, idle

ENV, MODEL = "rlmesh.env.v1.EnvService", "rlmesh.model.v1.ModelService"
HEALTH = "grpc.health.v1.Health"
HELLO = {"base": {"protocol_generation": "rlmesh-wire-v1"}}
either_service = pytest.mark.parametrize("service", [ENV, MODEL])


@pytest.fixture
def start(serve):
    def start_service(service, **options):
        server = serve(Clock(2) if service == ENV else idle(), **options)
        return server.address.partition("://")[2]

    return start_service


@pytest.fixture
def call(grpcurl):
    """Sends the requests on one call, and gives the responses."""

    def send(address, method, *requests, flags=("-plaintext",)):
        text = grpcurl(*flags, "-d", "".join(map(json.dumps, requests)), address, method)
        return json.loads("[" + text.replace("\n}\n{", "},{") + "]")

    return send


def floats(*numbers):
    return {"leaves": [base64.b64encode(np.array(numbers, "<f4").tobytes()).decode()]}


@either_service
def test_reflection_lists_and_describes_the_service(grpcurl, start, service):
    address = start(service)
    assert grpcurl("-plaintext", address, "list").split() == [HEALTH, service]
    methods = grpcurl("-plaintext", address, "list", service).split()
    assert methods == [f"{service}.{name}" for name in ("Handshake", "Join", "Shutdown")]
    assert "rpc Join ( stream" in grpcurl("-plaintext", address, "describe", service)
    value = grpcurl("-plaintext", address, "describe", "rlmesh.spaces.v1.SpaceValue")
    assert "repeated bytes leaves = 1;" in value


@either_service
def test_a_handshake_is_compatible_only_with_the_same_generation(call, start, service):
    address = start(service)
    [ours] = call(address, f"{service}/Handshake", HELLO)
    assert ours["base"]["compatible"]
    assert ours["base"]["supportedWorkflowEditions"] == ["2026.06"]
    assert ("envContract" in ours) == (service == ENV)
    [other] = call(address, f"{service}/Handshake", {"base": {"protocol_generation": "v0"}})
    assert "compatible" not in other["base"]
    assert "envContract" not in other
    assert "rlmesh-wire-v1" in other["base"]["errorMessage"]


@either_service
def test_health_knows_the_server_and_its_service_and_no_other(grpcurl, call, start, service):
    address = start(service)
    for name in ("", service):
        assert call(address, f"{HEALTH}/Check", {"service": name}) == [{"status": "SERVING"}]
    other = "-plaintext", "-d", '{"service": "other"}', address, f"{HEALTH}/Check"
    assert "NotFound" in grpcurl(*other, succeeds=False)


@either_service
def test_a_token_is_needed_and_may_be_bare_or_a_bearers(grpcurl, call, start, service):
    address = start(service, token="sesame")
    assert "needs a token" in grpcurl("-plaintext", address, "list", succeeds=False)
    wrong = "-plaintext", "-H", "authorization: barley", address, "list"
    assert "the token is wrong" in grpcurl(*wrong, succeeds=False)
    for token in ("sesame", "Bearer sesame"):
        flags = "-plaintext", "-H", f"authorization: {token}"
        assert call(address, f"{service}/Handshake", HELLO, flags=flags)[0]["base"]["compatible"]
        assert call(address, f"{HEALTH}/Check", {}, flags=flags) == [{"status": "SERVING"}]


@either_service
def test_tls_works_with_the_servers_authority(call, start, service, tmp_path):
    authority, ca, pem = trustme.CA(), str(tmp_path / "ca.pem"), str(tmp_path / "server.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    address = start(service, tls_cert=pem, tls_key=pem)
    assert call(address, f"{HEALTH}/Check", {}, flags=("-cacert", ca)) == [{"status": "SERVING"}]


def test_an_episode_can_be_played_by_hand(call, start):
    step = {"step": {"action": floats(0)}}
    early, first, short, unknown, _, last, _, closed = call(
        start(ENV),
        f"{ENV}/Join",
        step,
        {"reset": {"seeds": [7], "episode_ids": ["a"]}, "request_id": "r"},
        {"step": {"action": floats(0, 0)}},
        {},
        step,
        step,
        {"reset": {"episode_ids": ["b"]}},
        {"close": {}},
    )
    codes = [
        reply["error"]["code"].removeprefix("ENV_ERROR_CODE_") for reply in (early, short, unknown)
    ]
    assert codes == ["NOT_READY", "INVALID_ACTION", "UNSUPPORTED"]
    assert (first["requestId"], first["reset"]["observation"]) == ("r", floats(0))
    assert last["step"]["observation"] == floats(2)
    [record] = last["step"]["completedEpisodes"]
    known = {"episodeId": "a", "seed": "7", "stepCount": "2", "cumulativeReward": 1}
    assert record.items() >= (known | {"terminated": True}).items()
    [unfinished] = closed["close"]["finalEpisodes"]
    assert (unfinished["episodeId"], unfinished["truncated"]) == ("b", True)


def test_a_model_can_be_asked_by_hand(call, start):
    spec = call(start(ENV), f"{ENV}/Handshake", HELLO)[0]["envContract"]["spec"]
    rows = {"observation": floats(1, 2), "episode_info": [{"episode_id": "a"}, {"episode_id": "b"}]}
    replies = call(
        start(MODEL),
        f"{MODEL}/Join",
        {"resolve_adapter": {"context": {"env_id": "e"}, "env_spec": spec}, "request_id": "1"},
        {"predict": {"context": {"env_id": "e"}} | rows, "request_id": "2"},
        {"predict": {"context": {"env_id": "other"}} | rows, "request_id": "3"},
    )
    by_id = {reply["requestId"]: reply for reply in replies}
    assert by_id["2"]["predict"] == {"context": {"envId": "e"}, "actions": [floats(0, 0)]}
    assert by_id["3"]["error"]["code"] == "MODEL_ERROR_CODE_NOT_CONFIGURED"
