"""A gRPC server, whatever it hosts: the handshake, shutting down, health checks and reflection."""

from __future__ import annotations

import dataclasses
import json
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

from google.protobuf import descriptor_pool

from rlmesh._data.contract import EDITIONS, choose_edition
from rlmesh._remote.address import Address
from rlmesh._remote.options import ServeOptions
from rlmesh._remote.server.lifecycle import ClientSession, Lifecycle, UnaryCall
from rlmesh._remote.server.session import Hosted
from rlmesh._remote.transport import same_host
from rlmesh._remote.transport.grpc_listener import (
    GrpcListener,
    Handler,
    ServerStream,
    check_free,
    parse_request,
)
from rlmesh._remote.transport.grpc_stream import Status
from rlmesh._remote.transport.streams import ServerEnd, StatusError
from rlmesh._remote.wire.schema import (
    CONTENT,
    FILES,
    GENERATION,
    PROVENANCE,
    SAME_HOST,
    ServiceSchema,
    capabilities_of,
    peer_info,
)

_HEALTH = "grpc.health.v1.Health"


class Service(Protocol):
    """What differs between an env's endpoint and a model's."""

    schema: ServiceSchema

    def extend_handshake(self, request: Any, response: Any, stream: ServerEnd) -> Hosted | None:
        """Add the service's own fields to the response to a compatible handshake.

        Returns what the request is about, or None if the response now holds an error.
        """

    def open_session(self, stream: ServerEnd, stopping: threading.Event) -> ClientSession: ...

    def close(self, seconds: float) -> None:
        """Close the envs or the model, waiting no longer than that."""


def check_address(address: Address, options: ServeOptions) -> None:
    """Refuse an address that is unsafe or taken, before minutes go on building an env or model."""
    address.refuse_variant("a server")
    if not (address.is_local or options.token or options.allow_anonymous):
        raise ValueError(
            f"{address} can be reached from other machines, so set a token, or pass "
            "allow_anonymous=True to let anyone in (--token-file or --allow-anonymous)"
        )
    if address.tls and not options.tls_cert:
        raise ValueError(f"{address} asks for TLS, which needs tls_cert and tls_key")
    check_free(address)


class GrpcEndpoint(Lifecycle):
    """Serves one service over gRPC, and over the same-host link where that is enabled."""

    def __init__(self, service: Service, address: Address, options: ServeOptions) -> None:
        self._service = service
        self._edition = choose_edition(None, options.workflow_edition)
        handlers = {"Handshake": self._handshake, "Join": self._join, "Shutdown": self._shutdown}
        methods: dict[str, Handler] = {
            f"/{service.schema.name}/{name}": run for name, run in handlers.items()
        }
        methods |= _standard_handlers(service.schema.name, self._is_unhealthy)
        self._capabilities: list[str] = []
        if same_host.is_enabled():
            self._capabilities.append(SAME_HOST)
            limit = options.max_message_bytes
            methods[same_host.METHOD] = lambda control: same_host.offer(control, limit, self._join)
        super().__init__(service.close, options, GrpcListener(address, options, methods))

    def _handshake(self, stream: ServerStream) -> None:
        # As a session, since it may have to build an env, and the server is not idle meanwhile.
        self._run_session(UnaryCall("handshake", stream, partial(self._answer_handshake, stream)))

    def _answer_handshake(self, stream: ServerStream) -> None:
        service = self._service
        request = parse_request(stream.receive(), service.schema.messages.HandshakeRequest)
        response = service.schema.messages.HandshakeResponse()
        base, generation = response.base, request.base.protocol_generation
        base.compatible = generation == GENERATION
        base.peer_info.CopyFrom(peer_info(service.schema.component))
        base.supported_workflow_editions.extend(EDITIONS)
        base.preferred_workflow_edition = self._edition
        if not base.compatible:
            base.error_message = f"this server speaks {GENERATION}, not {generation[:80]!r}"
        elif hosted := service.extend_handshake(request, response, stream):
            capabilities = [*hosted.capabilities, *self._capabilities]
            base.capabilities.update(dict.fromkeys(capabilities, "true"))
            if PROVENANCE in capabilities_of(request.base):
                facts = dataclasses.asdict(hosted.provenance())
                base.peer_info.extra[PROVENANCE] = json.dumps(facts)
            if CONTENT in capabilities_of(request.base):
                base.peer_info.extra[CONTENT] = json.dumps(dataclasses.asdict(hosted.content()))
        stream.send(response.SerializeToString())

    def _join(self, stream: ServerEnd) -> None:
        self._run_session(self._service.open_session(stream, self.stopping))

    def _shutdown(self, stream: ServerStream) -> None:
        messages = self._service.schema.messages
        parse_request(stream.receive(), messages.ShutdownRequest)
        response = messages.ShutdownResponse()
        response.base.accepted = accepted = self._options.allow_remote_shutdown
        response.base.message = "stopping" if accepted else "remote shutdown is not allowed here"
        stream.send(response.SerializeToString())
        if accepted:
            stream.finish(Status.ok, "")  # so that stopping cannot cut the answer off
            self.stop()


def _standard_handlers(service: str, is_unhealthy: Callable[[], bool]) -> dict[str, Handler]:
    """gRPC's health and reflection services, which load balancers and tools like grpcurl use."""
    reflect = partial(_reflect, service)
    return {
        f"/{_HEALTH}/Check": partial(_check_health, service, is_unhealthy),
        f"/{_HEALTH}/Watch": partial(_watch_health, service, is_unhealthy),
        # The two versions differ in name only.
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo": reflect,
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": reflect,
    }


def _health_status(known: bool, unhealthy: bool) -> bytes:
    from grpc_health.v1 import health_pb2

    status = "SERVICE_UNKNOWN" if not known else "NOT_SERVING" if unhealthy else "SERVING"
    return health_pb2.HealthCheckResponse(status=status).SerializeToString()


def _asks_about(service: str, stream: ServerStream) -> bool:
    """Read a health request. Returns whether it is about this service, or the whole server."""
    from grpc_health.v1 import health_pb2

    return parse_request(stream.receive(), health_pb2.HealthCheckRequest).service in ("", service)


def _check_health(service: str, is_unhealthy: Callable[[], bool], stream: ServerStream) -> None:
    if not _asks_about(service, stream):
        raise StatusError("not_found", f"this server has only {service}")
    stream.send(_health_status(True, is_unhealthy()))


def _watch_health(service: str, is_unhealthy: Callable[[], bool], stream: ServerStream) -> None:
    known, sent = _asks_about(service, stream), None
    while not stream.has_ended():
        if (status := _health_status(known, is_unhealthy())) != sent:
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
