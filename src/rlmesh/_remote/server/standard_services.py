"""gRPC's health and reflection services, which load balancers and tools like grpcurl use."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from google.protobuf import descriptor_pool

from rlmesh._remote.transport.grpc_listener import Handler, Refusal, ServerStream, parse_request
from rlmesh._remote.transport.grpc_stream import Status
from rlmesh._remote.wire.schema import FILES

Ailment = Callable[[], bool]
_HEALTH = "grpc.health.v1.Health"


def standard_handlers(service: str, ailment: Ailment) -> dict[str, Handler]:
    reflect = partial(_reflect, service)
    return {
        f"/{_HEALTH}/Check": partial(_check, service, ailment),
        f"/{_HEALTH}/Watch": partial(_watch, service, ailment),
        # The two versions differ in name only.
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo": reflect,
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": reflect,
    }


def _status(known: bool, fault: bool) -> Any:
    from grpc_health.v1 import health_pb2

    status = "SERVICE_UNKNOWN" if not known else "NOT_SERVING" if fault else "SERVING"
    return health_pb2.HealthCheckResponse(status=status).SerializeToString()


def _asks_about(service: str, stream: ServerStream) -> bool:
    from grpc_health.v1 import health_pb2

    return parse_request(stream.receive(), health_pb2.HealthCheckRequest).service in ("", service)


def _check(service: str, ailment: Ailment, stream: ServerStream) -> None:
    if not _asks_about(service, stream):
        raise Refusal(Status.not_found, f"this server has only {service}")
    stream.send(_status(True, ailment()))


def _watch(service: str, ailment: Ailment, stream: ServerStream) -> None:
    known, sent = _asks_about(service, stream), None
    while not stream.has_ended():
        if (status := _status(known, ailment())) != sent:
            stream.send(sent := status)
        time.sleep(0.2)


def _reflect(service: str, stream: ServerStream) -> None:
    from grpc_health.v1 import health_pb2
    from grpc_reflection.v1alpha import reflection, reflection_pb2

    pool = descriptor_pool.DescriptorPool()
    for file in (
        *(file.SerializeToString() for file in FILES),
        health_pb2.DESCRIPTOR.serialized_pb,
    ):
        pool.AddSerializedFile(file)

    def requests() -> Iterator[Any]:
        while (data := stream.receive()) is not None:
            yield parse_request(data, reflection_pb2.ServerReflectionRequest)

    servicer: Any = reflection.ReflectionServicer([service, _HEALTH], pool)
    for response in servicer.ServerReflectionInfo(requests(), None):
        stream.send(response.SerializeToString())
