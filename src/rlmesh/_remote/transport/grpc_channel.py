"""The client's side of gRPC: a connection, its calls, and what their failures mean."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import grpc

from rlmesh._remote.address import Address
from rlmesh._remote.options import ConnectOptions
from rlmesh._remote.transport.grpc_stream import (
    END,
    OPEN,
    GrpcStream,
    Status,
    channel_options,
    cygrpc,
)
from rlmesh._rlmesh import LostConnectionError, ProtocolException, RequestTimeoutError

_OPTIONS: dict[str, int | str] = {
    "grpc.keepalive_time_ms": 5_000,
    "grpc.keepalive_timeout_ms": 8_000,
    # Else a new channel waits out the backoff of an old one to the same address.
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 250,
    "grpc.enable_retries": 0,
}
_WAIT_FOR_READY = (
    cygrpc.InitialMetadataFlags.wait_for_ready
    | cygrpc.InitialMetadataFlags.wait_for_ready_explicitly_set
)


class Channel:
    """A client's gRPC connection to one server, on which it opens calls."""

    def __init__(self, address: Address, options: ConnectOptions) -> None:
        self.address = address
        settings = dict(_OPTIONS)
        if address.is_local or options.skip_proxy:
            settings["grpc.enable_http_proxy"] = 0
        if address.path is not None:
            settings["grpc.default_authority"] = "localhost"  # a path is not a valid authority
        credentials = None
        if address.tls or (options.tls_ca and address.path is None):
            roots = Path(options.tls_ca).read_bytes() if options.tls_ca else None
            credentials = vars(grpc.ssl_channel_credentials(roots))["_credentials"]
        self._metadata = (("authorization", options.token),) if options.token else ()
        self._channel = cygrpc.Channel(
            address.target.encode(),
            channel_options(options.max_message_bytes, settings),
            credentials,
        )

    def _is_in_state(self, *states: str) -> bool:
        state = self._channel.check_connectivity_state(False)
        return any(state == getattr(cygrpc.ConnectivityState, name) for name in states)

    @property
    def connected(self) -> bool:
        return self._is_in_state("ready")

    def open(
        self, method: str, *, seconds: float | None = None, wait: bool = False
    ) -> ClientStream:
        """Start a call. With `wait`, a server that is not listening yet is waited for."""
        headers = cygrpc.SendInitialMetadataOperation(
            self._metadata, _WAIT_FOR_READY if wait else 0
        )
        batches = [
            ((headers, cygrpc.ReceiveInitialMetadataOperation(0)), OPEN),
            ((cygrpc.ReceiveStatusOnClientOperation(0),), END),
        ]
        deadline = None if seconds is None else time.time() + min(seconds, 1e9)
        call = self._channel.segregated_call(
            0, method.encode(), None, deadline, self._metadata, None, batches
        )
        return ClientStream(self, call, method, seconds)

    def close(self) -> None:
        self._channel.close(Status.cancelled, "closed")


class ClientStream(GrpcStream):
    """The client's end of one gRPC call."""

    def __init__(self, channel: Channel, call: Any, method: str, seconds: float | None) -> None:
        super().__init__(call, call.operate, call.next_event, {OPEN, END})
        self._channel, self._method, self._seconds = channel, method, seconds
        self.address = channel.address

    def _advance(self) -> None:
        try:
            self._handle_event(self._poll())
        except BaseException:
            # After a Ctrl-C here we cannot know whether gRPC has freed the queue, so poll no more.
            self.cancel()
            self._in_flight.clear()
            raise

    def close_sending(self) -> None:
        """Tell the server that no more requests will come."""
        self._post(cygrpc.SendCloseFromClientOperation(0), "half-close")

    def too_large(self, details: str) -> Exception:
        """The error for a message that was over either side's limit."""
        return ValueError(
            f"a message to or from {self.address} was too large; raise max_message_bytes on the "
            f"server and on the client ({details})"
        )

    def failure(self) -> Exception:
        """The error that explains why `receive` gave None, going by the call's status."""
        self.drain()
        where = self._channel.address
        if self.ending is None:
            return LostConnectionError(f"the call to {where} was interrupted")
        code, details = self.ending.code(), self.ending.details()
        if code == Status.deadline_exceeded:
            if self._channel._is_in_state("ready", "connecting"):
                return RequestTimeoutError(f"{where} did not answer within {self._seconds:g} s")
            return LostConnectionError(
                f"could not connect to {where} within {self._seconds:g} s; is the server running "
                f"there? ({details})"
            )
        if code == Status.unimplemented:
            return ProtocolException(f"{where} is another kind of server: it has no {self._method}")
        if code == Status.resource_exhausted and "larger than max" in details:
            return self.too_large(details)
        if code in (Status.failed_precondition, Status.unauthenticated):
            return LostConnectionError(f"{where} refused the connection: {details}")
        return LostConnectionError(
            f"lost the connection to {where}: {details or 'the server ended it'}"
        )
