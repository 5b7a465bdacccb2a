"""A gRPC server, whatever it hosts: binding, the handshake, and the calls of all services."""

from __future__ import annotations

import dataclasses
import json
import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from rlmesh._data.contract import EDITIONS, choose_edition
from rlmesh._identity.provenance import Reporter
from rlmesh._identity.tree import Content
from rlmesh._remote.address import Address
from rlmesh._remote.options import ServeOptions
from rlmesh._remote.server.lifecycle import Lifecycle
from rlmesh._remote.server.standard_services import standard_handlers
from rlmesh._remote.server.watchdog import ClientSession
from rlmesh._remote.transport import same_host
from rlmesh._remote.transport.grpc_listener import (
    GrpcListener,
    Handler,
    ServerStream,
    check_free,
    parse_request,
)
from rlmesh._remote.transport.grpc_stream import Status
from rlmesh._remote.transport.streams import Incoming
from rlmesh._remote.wire.schema import (
    CONTENT,
    GENERATION,
    PROVENANCE,
    SAME_HOST,
    capabilities_of,
    peer_info,
)


class Service(Protocol):
    name: str
    component: str
    messages: Any
    capabilities: Iterable[str]

    def introduce(self, request: Any, response: Any) -> None:
        """Add to a compatible handshake."""

    def admit(self, stream: Incoming, stopping: threading.Event) -> ClientSession: ...

    def close(self, seconds: float) -> None: ...


def check_address(address: Address, options: ServeOptions) -> None:
    """Called before an env or a model is built, which can take minutes."""
    if not (address.is_local or options.token or options.allow_anonymous):
        raise ValueError(
            f"{address} can be reached from other machines, so set a token, or pass "
            "allow_anonymous=True to let anyone in (--token-file or --allow-anonymous)"
        )
    if address.tls and not options.tls_cert:
        raise ValueError(f"{address} asks for TLS, which needs tls_cert and tls_key")
    check_free(address)


class Endpoint(Lifecycle):
    def __init__(
        self,
        service: Service,
        address: Address,
        options: ServeOptions,
        provenance: Reporter,
        content: Callable[[], Content],
    ) -> None:
        self._service, self._provenance, self._content = service, provenance, content
        self._edition = choose_edition(None, options.workflow_edition)
        handlers = {"Handshake": self._handshake, "Join": self._join, "Shutdown": self._shutdown}
        methods: dict[str, Handler] = {
            f"/{service.name}/{name}": run for name, run in handlers.items()
        }
        methods |= standard_handlers(service.name, self._ailment)
        self._capabilities = list(service.capabilities)
        if same_host.is_enabled():
            self._capabilities.append(SAME_HOST)
            limit = options.max_message_bytes
            methods[same_host.METHOD] = lambda tether: same_host.offer(tether, limit, self._join)
        super().__init__(service.close, options, GrpcListener(address, options, methods))

    def _handshake(self, stream: ServerStream) -> None:
        self._touch()
        service = self._service
        request = parse_request(stream.receive(), service.messages.HandshakeRequest)
        response = service.messages.HandshakeResponse()
        base, generation = response.base, request.base.protocol_generation
        base.compatible = generation == GENERATION
        base.peer_info.CopyFrom(peer_info(service.component))
        base.supported_workflow_editions.extend(EDITIONS)
        base.preferred_workflow_edition = self._edition
        if base.compatible:
            base.capabilities.update(dict.fromkeys(self._capabilities, "true"))
            service.introduce(request, response)
            if PROVENANCE in capabilities_of(request.base):
                told = dataclasses.asdict(self._provenance())
                base.peer_info.extra[PROVENANCE] = json.dumps(told)
            if CONTENT in capabilities_of(request.base):
                base.peer_info.extra[CONTENT] = json.dumps(dataclasses.asdict(self._content()))
        else:
            base.error_message = f"this server speaks {GENERATION}, not {generation[:80]!r}"
        stream.send(response.SerializeToString())

    def _join(self, stream: Incoming) -> None:
        self._entertain(self._service.admit(stream, self.stopping))

    def _shutdown(self, stream: ServerStream) -> None:
        messages = self._service.messages
        parse_request(stream.receive(), messages.ShutdownRequest)
        response = messages.ShutdownResponse()
        response.base.accepted = accepted = self._options.allow_remote_shutdown
        response.base.message = "stopping" if accepted else "remote shutdown is not allowed here"
        stream.send(response.SerializeToString())
        if accepted:
            stream.finish(Status.ok, "")  # so that stopping cannot cut the answer off
            self.stop()
