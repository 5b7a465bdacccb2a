"""A stream of messages, over gRPC or the same-host link, as its two kinds of user see it."""

from __future__ import annotations

from typing import Any, Protocol

from rlmesh._core.wire import Writer


class Stream(Protocol):
    def send(self, data: Writer, /) -> None:
        """Never blocks. If the stream has ended, the next `receive` says so."""

    def receive(self) -> Any:
        """The next message's bytes, or None once the peer has no more."""

    def cancel(self) -> None:
        """End it at once. Any thread may call this."""


class Outgoing(Stream, Protocol):
    """The client's end."""

    def failure(self) -> Exception:
        """Why `receive` gave None."""

    def drain(self) -> None:
        """Free what a stream that has ended still holds."""


class Incoming(Stream, Protocol):
    """The server's end."""

    @property
    def sending(self) -> bool: ...

    def has_ended(self) -> bool:
        """Whether the client is gone, even if the stream's own reader is busy elsewhere."""
