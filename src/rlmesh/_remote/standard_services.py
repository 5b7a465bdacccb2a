"""gRPC's health and reflection services, which load balancers and tools like grpcurl use."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from google.protobuf import descriptor_pool

from rlmesh._remote.grpc_listener import Handler, Refusal, ServerStream, parse_request
from rlmesh._remote.grpc_stream import Status
from rlmesh._remote.schema import FILES

_HEALTH = "grpc.health.v1.Health"


def standard_handlers(service: str, stopping: threading.Event) -> dict[str, Handler]:
    reflect = partial(_reflect, service)
    return {
        f"/{_HEALTH}/Check": partial(_check, service, stopping),
        f"/{_HEALTH}/Watch": partial(_watch, service, stopping),
        # The two versions differ in name only.
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo": reflect,
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": reflect,
    }


def _health(service: str, stopping: threading.Event, stream: ServerStream) -> Any:
    from grpc_health.v1 import health_pb2

    asked = parse_request(stream.receive(), health_pb2.HealthCheckRequest).service
    status = "NOT_SERVING" if stopping.is_set() else "SERVING"
    return health_pb2.HealthCheckResponse(
        status=status if asked in ("", service) else "SERVICE_UNKNOWN"
    )


def _check(service: str, stopping: threading.Event, stream: ServerStream) -> None:
    response = _health(service, stopping, stream)
    if response.status == response.SERVICE_UNKNOWN:
        raise Refusal(Status.not_found, f"this server has only {service}")
    stream.send(response.SerializeToString())


def _watch(service: str, stopping: threading.Event, stream: ServerStream) -> None:
    response = _health(service, stopping, stream)
    stream.send(response.SerializeToString())
    while not stream.has_ended():
        if stopping.wait(1):
            response.status = response.NOT_SERVING
            stream.send(response.SerializeToString())
            return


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
