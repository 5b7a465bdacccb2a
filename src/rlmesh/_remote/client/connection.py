"""What every client does: the handshake, numbered requests, and asking a server to stop."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, TypeVar

from google.protobuf.message import DecodeError

from rlmesh._core.tally import Meter
from rlmesh._data.contract import EDITIONS
from rlmesh._episode.ports import uuid7
from rlmesh._identity.provenance import Facts, Provenance, fingerprint_of, refuse_changed_server
from rlmesh._identity.tree import Content
from rlmesh._remote.address import Address
from rlmesh._remote.client.multiplexer import Reply, RequestMultiplexer
from rlmesh._remote.options import DEFAULT_GRACE, ConnectOptions, Relocate, too_large
from rlmesh._remote.transport import same_host
from rlmesh._remote.transport.grpc_channel import Channel, ClientStream
from rlmesh._remote.transport.grpc_stream import refuse_if_forked
from rlmesh._remote.transport.same_host import ClientLink
from rlmesh._remote.transport.streams import ClientEnd
from rlmesh._remote.wire.messages import Fields, JoinResponse
from rlmesh._remote.wire.schema import (
    CONTENT,
    GENERATION,
    MODEL_SERVICE,
    PROVENANCE,
    SAME_HOST,
    VARIANTS,
    ServiceSchema,
    capabilities_of,
    core_pb,
    peer_info,
)
from rlmesh._remote.wire.variants import check_described
from rlmesh._rlmesh import LostConnectionError, ProtocolException, RetryableError
from rlmesh._runtime.future import Future, SingleFlight
from rlmesh._runtime.timers import DeadlineTimer

R = TypeVar("R", bound=JoinResponse)


class _NextMessage(Future[bytes]):
    """One message from a gRPC call, read without starting a reader that would take the rest."""

    __slots__ = ("_stream",)

    def __init__(self, stream: ClientStream) -> None:
        super().__init__()
        self._stream = stream

    def fetch(self) -> None:
        data = self._stream.receive()
        self.finish(data, self._stream.failure() if data is None else None)

    def start(self) -> None:
        threading.Thread(target=self.fetch, name="rlmesh-reader", daemon=True).start()

    def abandon(self) -> None:
        self._stream.cancel()


class Connection(Generic[R]):
    """A client's connection to an env server or a model server, whose responses are of type `R`.

    `handshake` opens a gRPC channel, and `join` opens on it the stream that carries the requests.
    Either is done again after a loss.
    """

    def __init__(self, address: Address, options: ConnectOptions, schema: ServiceSchema) -> None:
        self._channel: Channel | None = None  # first, as `__del__` reads it
        if address.path is None and not address.port:
            raise ValueError(
                "give the server's address, or its host and port, or its socket's path"
            )
        self.address, self.options, self.env_id = address, options, uuid7()
        self.edition = ""
        """The workflow edition that the handshake has agreed on."""
        self.capabilities: frozenset[str] = frozenset()
        self.multiplexer: RequestMultiplexer[R] | None = None
        self.relocate: Relocate | None = None
        self.joining = SingleFlight()
        self._joined_before = False
        self._identity: Facts | None = None  # once it has been asked for, it must stay the same
        self._schema, self._requests = schema, schema.requests
        self._names_env = schema is MODEL_SERVICE
        self._numbers = itertools.count(1)
        self._pid = os.getpid()
        refuse_if_forked()

    @property
    def connected(self) -> bool:
        """Whether the gRPC channel is up."""
        refuse_if_forked(self._pid)
        return self._channel is not None and self._channel.connected

    async def handshake(self, offers: Iterable[str], *, wait: bool = True) -> Any:
        """Connect afresh. Returns the server's response."""
        self.disconnect()
        self._channel = Channel(self.address, self.options)
        try:
            offers = [*offers, *[PROVENANCE] * (self._identity is not None)]
            response = await self.send_handshake(offers, wait=wait)
            self.edition = self._agree_on_edition(response.base)
            if self.address.variant is not None:  # only now, so that reaching it has its own limit
                response = await self._ask_about_hosted(offers)
            if self._identity is not None:
                refuse_changed_server(
                    self.address, self._identity, self._provenance_in(response.base).identity
                )
        except BaseException:
            self.disconnect()
            raise
        self.capabilities = capabilities_of(response.base)
        return response

    async def send_handshake(
        self, offers: Iterable[str], *, wait: bool = False, slow: bool = False, **fields: object
    ) -> Any:
        """Make a Handshake call on the open channel. It also serves to ask about the server."""
        base = core_pb.HandshakeRequest(
            protocol_generation=GENERATION,
            peer_info=peer_info("rlmesh-python"),
            capabilities=dict.fromkeys(offers, "true"),
            supported_workflow_editions=EDITIONS,
            preferred_workflow_edition=self.options.workflow_edition,
        )
        return await self._unary_call("Handshake", {"base": base, **fields}, wait=wait, slow=slow)

    async def _ask_about_hosted(self, offers: Iterable[str], *, slow: bool = False) -> Any:
        """Make a handshake about what the address names. A variant may have to be built first."""
        if (variant := self.address.variant) is None:
            return await self.send_handshake(offers, slow=slow)
        response = await self.send_handshake([*offers, VARIANTS], slow=True, variant=variant)
        check_described(self.address, response)
        return response

    async def provenance(self) -> Provenance:
        """Ask the server what it hosts. That takes it some time, so it only says if asked."""
        if self._channel is None:
            raise LostConnectionError(f"the connection to {self.address} was lost")
        found = self._provenance_in((await self._ask_about_hosted([PROVENANCE])).base)
        self._identity = found.identity
        return found

    async def content(self) -> Content | None:
        """Ask for the digests of what the server hosts, as it is now. None if it does not tell."""
        import msgspec  # only a saved run asks

        if self._channel is None or self.lost:
            raise LostConnectionError(f"the connection to {self.address} was lost")
        extra = (await self._ask_about_hosted([CONTENT], slow=True)).base.peer_info.extra
        try:
            return msgspec.json.decode(extra[CONTENT], type=Content) if CONTENT in extra else None
        except (msgspec.MsgspecError, RecursionError) as error:
            raise ProtocolException(f"{self.address} sent a bad {CONTENT}: {error}") from None

    def _provenance_in(self, handshake: Any) -> Provenance:
        peer = handshake.peer_info
        if PROVENANCE not in peer.extra:
            basics = {field.name: getattr(peer, field.name) for field in peer.DESCRIPTOR.fields}
            return Provenance({}, fingerprint_of(basics))
        try:
            facts = json.loads(peer.extra[PROVENANCE])
            return Provenance(dict(facts["identity"]), dict(facts["fingerprint"]))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ProtocolException(f"{self.address} sent a bad {PROVENANCE}: {error!r}") from None

    def _agree_on_edition(self, server: Any) -> str:
        """The latest workflow edition that both sides have, and that neither's choice rules out."""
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

    async def _unary_call(
        self, method: str, fields: Fields, *, wait: bool, slow: bool = False
    ) -> Any:
        """Send one request, and await its response.

        With `wait`, a server that is not listening yet is waited for. A `slow` call has the request
        timeout in place of the connect timeout.
        """
        assert self._channel is not None
        options = self.options
        seconds = options.request_timeout_seconds if slow else options.connect_timeout_seconds
        stream = self._channel.open(f"/{self._schema.name}/{method}", seconds=seconds, wait=wait)
        parse = getattr(self._schema.messages, f"{method}Response").FromString
        call: RequestMultiplexer[Any] = RequestMultiplexer(stream, parse, self.address)
        try:
            request = getattr(self._schema.messages, f"{method}Request")(**fields)
            reply = call.expect()
            stream.send(request.SerializeToString())
            stream.close_sending()
            return await reply
        finally:
            call.close()

    async def shutdown(self, reason: str) -> bool:
        """Ask the server to stop. Returns whether it agrees."""
        if not self.connected:
            self.disconnect()
            self._channel = Channel(self.address, self.options)
        response = await self._unary_call("Shutdown", {"base": {"reason": reason}}, wait=False)
        return bool(response.base.accepted)

    @property
    def alive(self) -> bool:
        """Whether there is a Join stream that has not failed."""
        return self.multiplexer is not None and self.multiplexer.failure is None

    @property
    def lost(self) -> bool:
        """Whether the server has died or hung, as against our having ended the stream."""
        return self.multiplexer is not None and isinstance(self.multiplexer.failure, RetryableError)

    @property
    def joined(self) -> bool:
        """Whether requests can be sent: the channel and the stream are up, and fully set up."""
        return self.connected and self.alive and not self.joining.busy

    async def join(self, connect: Callable[..., Awaitable[None]]) -> None:
        """Open a Join stream, through `connect` unless the handshake has only just been made."""
        if self.relocate is not None and self._joined_before:
            self.disconnect()
            self.address = await self.relocate(self.address)
        if self.multiplexer is not None or not self.connected:
            # A loss that no call has reported yet must not hide behind a long wait.
            await connect(wait=not (self.alive or self.relocate))
        self._joined_before = True
        assert self._channel is not None
        stream: ClientEnd | None = None
        if SAME_HOST in self.capabilities and same_host.is_enabled():
            stream = await self._open_link(self._channel)
        stream = stream or self._channel.open(f"/{self._schema.name}/Join")
        self.multiplexer = RequestMultiplexer(stream, self._schema.responses.decode, self.address)

    async def _open_link(self, channel: Channel) -> ClientLink | None:
        """Set up a same-host link. Returns None if the server turns out to be on another host."""
        control, link = channel.open(same_host.METHOD), None
        timer = DeadlineTimer(control.cancel)
        timer.set(time.monotonic() + (self.options.connect_timeout_seconds or math.inf))
        try:
            control.send(b"")
            ticket = core_pb.OfferResponse.FromString(await _NextMessage(control))
            if connection := same_host.connect(ticket):
                control.send(b"")
                await _NextMessage(control)
                if same_host.is_authentic(connection, ticket):
                    link = ClientLink(connection, control, self.options.max_message_bytes)
        except (ConnectionError, ProtocolException, DecodeError):
            pass  # gRPC may do better, or else will say what is wrong
        finally:
            timer.close()
            if link is None:
                control.cancel()
                control.drain()
        return link

    def send(self, op: str, body: Fields, seconds: float | None = None) -> Reply[R]:
        """Send a request on the Join stream, at once. Await the reply, then call `response_of`."""
        refuse_if_forked(self._pid)
        if self.multiplexer is None:
            raise LostConnectionError(f"the connection to {self.address} was lost; call reset()")
        request_id = f"{self.env_id}:{op}:{next(self._numbers):06d}"
        if self._names_env:
            body["context"] = {"env_id": self.env_id, "request_id": request_id}
        data = self._requests.encode({op: body, "request_id": request_id})
        if len(data) > self.options.max_message_bytes:
            raise too_large(f"the {op} request", len(data), self.options.max_message_bytes)
        reply = self.multiplexer.send(
            data, request_id, seconds or self.options.request_timeout_seconds
        )
        reply.sent = len(data)
        return reply

    def response_of(self, op: str, reply: Reply[R], meter: Meter | None = None) -> R:
        """The response of a reply that is done. It has the arm `op`, or an error."""
        response = reply.result()
        if (kind := response and response.kind) != op and kind != "error":
            raise ProtocolException(f"{self.address} answered {op} with {kind}")
        if meter is not None:
            meter.record(reply.sent, reply.size, response)
        return response

    async def request(self, op: str, body: Fields) -> R:
        """Send a request, and wait for its response."""
        await (reply := self.send(op, body))
        return self.response_of(op, reply)

    async def close_with(self, op: str, body: Fields) -> None:
        """Send a last request if the server still listens, and disconnect."""
        try:
            with contextlib.suppress(ConnectionError, TimeoutError, RuntimeError):
                if self.alive:
                    await self.send(op, body, seconds=DEFAULT_GRACE)
        finally:
            self.disconnect()

    def mark_lost(self, why: str) -> None:
        """Count the server as lost: it still answers, but only to say that it is stopping."""
        if self.multiplexer is not None:
            self.multiplexer.fail(
                LostConnectionError(f"lost the connection to {self.address}: {why}")
            )

    def __del__(self) -> None:
        if self._channel is not None and not sys.is_finalizing():
            self.disconnect()

    def disconnect(self) -> None:
        multiplexer, channel = self.multiplexer, self._channel
        self.multiplexer = self._channel = None
        if self._pid == os.getpid():  # a forked child must leave its parent's connection alone
            if multiplexer is not None:
                multiplexer.close()
            if channel is not None:
                channel.close()
