"""What every client does: the handshake, numbered requests, and asking a server to stop."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from typing import Any

from rlmesh._contract import EDITIONS
from rlmesh._remote.address import Address
from rlmesh._remote.conversation import Conversation
from rlmesh._remote.grpc_channel import Channel
from rlmesh._remote.options import DialOptions, too_large
from rlmesh._remote.schema import GENERATION, capabilities_of, core_pb, peer_info, table
from rlmesh._rlmesh import ProtocolException
from rlmesh._run.ports import uuid7
from rlmesh.results.telemetry import Telemetry

_SERVER_TIMES = (
    ("endpoint.total", "endpoint_total_ns"),
    ("endpoint.decode", "decode_ns"),
    ("endpoint.user", "user_ns"),
    ("endpoint.encode", "encode_ns"),
)


class Meter:
    """The telemetry of one kind of request."""

    def __init__(self, telemetry: Telemetry, op: str) -> None:
        self._times = [(telemetry.series(op, metric), field) for metric, field in _SERVER_TIMES]
        self._sent = telemetry.series(op, "request.bytes")
        self._received = telemetry.series(op, "response.bytes")

    def record(self, sent: int, received: int, response: Any) -> None:
        self._sent.add(sent)
        self._received.add(received)
        for series, field in self._times:
            if nanoseconds := getattr(response, field):
                series.add(nanoseconds)


class Dialer:
    def __init__(self, address: Address, options: DialOptions, service: str, messages: Any) -> None:
        if address.path is None and not address.port:
            raise ValueError(
                "give the server's address, or its host and port, or its socket's path"
            )
        self.address, self.options, self.env_id = address, options, uuid7()
        self.edition = ""
        self.capabilities: frozenset[str] = frozenset()
        self.conversation: Conversation | None = None
        self._service, self._messages = service, messages
        package = service.rpartition(".")[0]
        self._requests, self._responses = (
            table(f"{package}.Join{x}") for x in ("Request", "Response")
        )
        self._channel: Channel | None = None
        self._numbers = itertools.count(1)
        self._pid = os.getpid()

    @property
    def connected(self) -> bool:
        self._check_process()
        return self._channel is not None and self._channel.connected

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise RuntimeError(
                f"the connection to {self.address} cannot be used after a fork; start worker "
                'processes with the "spawn" method, and connect inside each'
            )

    async def handshake(self, offers: Iterable[str], *, wait: bool = True) -> Any:
        """Connect afresh. Returns the server's response."""
        self.hang_up()
        self._channel = Channel(self.address, self.options)
        base = core_pb.HandshakeRequest(
            protocol_generation=GENERATION,
            peer_info=peer_info("rlmesh-python"),
            capabilities=dict.fromkeys(offers, "true"),
            supported_workflow_editions=EDITIONS,
            preferred_workflow_edition=self.options.workflow_edition,
        )
        try:
            response = await self._call("Handshake", base, wait=wait)
            self.edition = self._agree(response.base)
        except BaseException:
            self.hang_up()
            raise
        self.capabilities = capabilities_of(response.base)
        return response

    def _agree(self, server: Any) -> str:
        if not server.compatible:
            raise ProtocolException(f"{self.address} is not compatible: {server.error_message}")
        latest = min(
            filter(None, [self.options.workflow_edition, server.preferred_workflow_edition])
        )
        theirs = list(server.supported_workflow_editions)
        if shared := [edition for edition in EDITIONS if edition in theirs and edition <= latest]:
            return max(shared)
        raise ProtocolException(
            f"no workflow edition in common with {self.address}: it has {theirs}, we {EDITIONS}"
        )

    async def _call(self, method: str, base: Any, *, wait: bool) -> Any:
        assert self._channel is not None
        stream = self._channel.open(
            f"/{self._service}/{method}", seconds=self.options.connect_timeout_seconds, wait=wait
        )
        parse = getattr(self._messages, f"{method}Response").FromString
        call = Conversation(stream, parse, self.address)
        try:
            request = getattr(self._messages, f"{method}Request")(base=base)
            reply = call.ask(request.SerializeToString())
            stream.close_sending()
            return await reply
        finally:
            call.close()

    async def shutdown(self, reason: str) -> bool:
        if not self.connected:
            self.hang_up()
            self._channel = Channel(self.address, self.options)
        response = await self._call("Shutdown", core_pb.ShutdownRequest(reason=reason), wait=False)
        return bool(response.base.accepted)

    def join(self) -> None:
        assert self._channel is not None
        stream = self._channel.open(f"/{self._service}/Join")
        self.conversation = Conversation(stream, self._responses.decode, self.address)

    async def ask(
        self,
        op: str,
        body: dict[str, Any],
        meter: Meter | None = None,
        seconds: float | None = None,
    ) -> Any:
        """Send a request on the Join stream. Returns a response with that arm or an error."""
        self._check_process()
        assert self.conversation is not None
        request_id = f"{self.env_id}:{op}:{next(self._numbers):06d}"
        data = self._requests.encode({op: body, "request_id": request_id})
        if len(data) > self.options.max_message_bytes:
            raise too_large(f"the {op} request", len(data), self.options.max_message_bytes)
        seconds = seconds or self.options.request_timeout_seconds

        def overdue() -> str:
            return (
                f"{self.address} did not answer {op} within {seconds:g} s; if it needs longer, "
                "raise request_timeout_seconds"
            )

        response = await (reply := self.conversation.ask(data, request_id, seconds, overdue))
        if meter is not None:
            meter.record(len(data), reply.size, response)
        if response.kind not in (op, "error"):
            raise ProtocolException(f"{self.address} answered {op} with {response.kind}")
        return response

    def hang_up(self) -> None:
        conversation, channel = self.conversation, self._channel
        self.conversation = self._channel = None
        if self._pid == os.getpid():  # a forked child must leave its parent's connection alone
            if conversation is not None:
                conversation.close()
            if channel is not None:
                channel.close()
