"""What every client does: the handshake, numbered requests, and asking a server to stop."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import Any

from rlmesh._contract import EDITIONS
from rlmesh._remote.address import Address
from rlmesh._remote.conversation import Conversation, Reply
from rlmesh._remote.grpc_channel import Channel
from rlmesh._remote.options import DEFAULT_GRACE, DialOptions, too_large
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


class Answer:
    """Awaits a response that has the request's arm, or an error."""

    __slots__ = ("_meter", "_op", "_peer", "_reply", "_sent")

    def __init__(
        self, reply: Reply, op: str, sent: int, meter: Meter | None, peer: Address
    ) -> None:
        self._reply, self._op, self._sent, self._meter, self._peer = reply, op, sent, meter, peer

    def start(self) -> None:
        """Have it read in the background, as it will not be awaited yet."""
        self._reply.start()

    def __await__(self) -> Generator[Any, None, Any]:
        yield self._reply
        response = self._reply.result()
        if response is None or response.kind not in (self._op, "error"):
            kind = response and response.kind
            raise ProtocolException(f"{self._peer} answered {self._op} with {kind}")
        if self._meter is not None:
            self._meter.record(self._sent, self._reply.size, response)
        return response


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
        self._names_env = hasattr(messages, "AdapterContext")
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

    @property
    def alive(self) -> bool:
        return self.conversation is not None and self.conversation.failure is None

    @property
    def joined(self) -> bool:
        return self.connected and self.alive

    async def join(self, connect: Callable[..., Awaitable[None]]) -> None:
        """Open a Join stream, through `connect` unless the handshake has only just been made."""
        if self.conversation is not None or not self.connected:
            # A loss that no call has reported yet must not hide behind a long wait.
            await connect(wait=not self.alive)
        assert self._channel is not None
        stream = self._channel.open(f"/{self._service}/Join")
        self.conversation = Conversation(stream, self._responses.decode, self.address)

    def post(
        self,
        op: str,
        body: dict[str, Any],
        meter: Meter | None = None,
        seconds: float | None = None,
    ) -> Answer:
        """Send a request on the Join stream, at once."""
        self._check_process()
        if self.conversation is None:
            raise ConnectionError(f"the connection to {self.address} was lost; call reset()")
        request_id = f"{self.env_id}:{op}:{next(self._numbers):06d}"
        if self._names_env:
            body["context"] = {"env_id": self.env_id, "request_id": request_id}
        data = self._requests.encode({op: body, "request_id": request_id})
        if len(data) > self.options.max_message_bytes:
            raise too_large(f"the {op} request", len(data), self.options.max_message_bytes)
        seconds = seconds or self.options.request_timeout_seconds
        reply = self.conversation.ask(data, request_id, seconds)
        return Answer(reply, op, len(data), meter, self.address)

    async def leave(self, op: str, body: dict[str, Any]) -> None:
        """Say goodbye if the server still listens, and hang up."""
        try:
            with contextlib.suppress(ConnectionError, TimeoutError, RuntimeError):
                if self.alive:
                    await self.post(op, body, seconds=DEFAULT_GRACE)
        finally:
            self.hang_up()

    def __del__(self) -> None:
        if getattr(self, "_channel", None) is not None and not sys.is_finalizing():
            self.hang_up()

    def hang_up(self) -> None:
        conversation, channel = self.conversation, self._channel
        self.conversation = self._channel = None
        if self._pid == os.getpid():  # a forked child must leave its parent's connection alone
            if conversation is not None:
                conversation.close()
            if channel is not None:
                channel.close()
