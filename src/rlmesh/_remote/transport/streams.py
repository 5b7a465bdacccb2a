"""A stream of messages as clients and servers see it, whether over gRPC or the same-host link."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Protocol

from rlmesh._core.link import Waiter
from rlmesh._core.wire import Writer
from rlmesh._remote.wire.messages import Data

if TYPE_CHECKING:
    from socket import socket as Socket

StatusName = Literal[
    "failed_precondition",
    "invalid_argument",
    "not_found",
    "resource_exhausted",
    "unauthenticated",
    "unavailable",
    "unimplemented",
]


class StatusError(Exception):
    """Raised in a server to end a whole call with a gRPC status."""

    def __init__(self, status: StatusName, message: str) -> None:
        super().__init__(message)
        self.status = status


class Pollable(Protocol):
    """A stream that an event loop or a poller can watch, so that it needs no reader thread."""

    socket: Socket
    """It is readable when a message has come."""
    waiter: Waiter

    def receive(self, wait: bool, /) -> Data | Literal[False] | None:
        """As `Stream.receive`. Without `wait`, it gives False if no message has come yet."""

    def duplicate(self) -> Socket:
        """A second descriptor of the socket, for a loop to watch and then close."""


class Stream(Protocol):
    """What both ends of a stream can do."""

    @property
    def pollable(self) -> Pollable | None:
        """This stream if it can be watched, as a same-host link can and a gRPC call cannot."""

    def send(self, data: Writer, /) -> None:
        """Queue a message without blocking. If the stream has ended, `receive` will say so."""

    def receive(self) -> Data | None:
        """Wait for the next message. Returns None once the peer has no more."""

    def cancel(self) -> None:
        """End it at once. Any thread may call this."""


class ClientEnd(Stream, Protocol):
    """The client's end of a stream."""

    def failure(self) -> Exception:
        """The error that explains why `receive` gave None."""

    def drain(self) -> None:
        """Free what a stream that has ended still holds."""


class StreamState(Protocol):
    """What a server asks of a client's stream, in any protocol, as it drains or finds a hang."""

    @property
    def sending(self) -> bool:
        """Whether a reply is still on its way out."""

    def has_ended(self) -> bool:
        """Whether the client is gone, even if the stream's own reader is busy elsewhere."""


class ServerEnd(Stream, StreamState, Protocol):
    """The server's end of a stream."""
