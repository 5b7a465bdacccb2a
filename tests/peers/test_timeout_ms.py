"""A request's own deadline, which the server keeps, as a bare gRPC client sees it."""

import queue

import grpc
import numpy as np
import pytest
from rigs import Gated

from rlmesh._remote.wire.schema import env_pb

STEP = {"action": {"leaves": [np.float32(2).tobytes()]}}


@pytest.fixture
def join():
    """Opens a stream, and gives a function from a request's fields to the next response."""
    requests, channels = queue.SimpleQueue(), []

    def open_stream(address):
        channels.append(grpc.insecure_channel(address.removeprefix("tcp://")))
        responses = channels[-1].stream_stream(
            "/rlmesh.env.v1.EnvService/Join",
            env_pb.JoinRequest.SerializeToString,
            env_pb.JoinResponse.FromString,
        )(iter(requests.get, None))
        return lambda **fields: requests.put(env_pb.JoinRequest(**fields)) or next(responses)

    yield open_stream
    requests.put(None)
    for channel in channels:
        channel.close()


def test_a_stuck_step_is_answered_and_its_late_result_is_dropped(serve, gate, join):
    ask = join(serve(Gated(gate)).address)
    assert ask(reset={"seeds": [0]}).HasField("reset")
    late = ask(step=STEP | {"timeout_ms": 50}, request_id="late")
    assert (late.request_id, late.error.code) == ("late", env_pb.ENV_ERROR_CODE_TIMEOUT)
    assert late.error.is_recoverable
    gate.open()
    refused = ask(step=STEP, request_id="next")
    assert (refused.request_id, refused.error.code) == ("next", env_pb.ENV_ERROR_CODE_NOT_READY)
    assert ask(reset={"seeds": [1]}).HasField("reset")
    assert ask(step=STEP).step.rewards == [0.5]
