"""One gRPC call as a blocking stream of bytes, for clients and servers alike.

This module, grpc_channel and grpc_listener sit on `cygrpc`, the layer under grpcio's Python API.
That API passes every message through two or three threads, which takes half again as long as the
exchange itself, and its threads outlive cancelled calls and hold up the interpreter's exit. Here
the thread that wants a message is the one that polls for it.

Invariants:
- gRPC allows one send and one receive in flight, so further sends wait in the outbox.
- `_in_flight` has the tags of operations. The queue is polled only while there are some, as gRPC
  frees it after the last.
- One thread polls at a time. Any thread may send or cancel.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, SupportsBytes

from grpc._cython import cygrpc  # type: ignore[attr-defined]

__all__ = [
    "GrpcStream",
    "Status",
    "channel_options",
    "cygrpc",
    "refuse_if_forked",
    "start_for_serving",
]
Status = cygrpc.StatusCode
OPEN, SEND, RECEIVE, LAST, END = "open", "send", "receive", "last", "end"
_FORK_VARIABLE = "GRPC_ENABLE_FORK_SUPPORT"
_serving_pids: list[int] = []
_pid = [os.getpid()]  # kept, as each request asks and a system call is 1% of a fast step
os.register_at_fork(after_in_child=lambda: _pid.__setitem__(0, os.getpid()))


def channel_options(
    max_message_bytes: int, own: dict[str, int | str]
) -> tuple[tuple[bytes, int | bytes], ...]:
    """The gRPC settings that clients and servers share, with one side's `own`, for cygrpc."""
    options = {
        "grpc.max_receive_message_length": max_message_bytes,
        "grpc.max_send_message_length": -1,  # we check that ourselves, to say what was too large
        # A frozen peer is noticed by its silence to pings, which gRPC answers without the GIL.
        "grpc.http2.max_pings_without_data": 0,
        "grpc.http2.ping_timeout_ms": own["grpc.keepalive_timeout_ms"],
        **own,
    }
    return tuple(
        (name.encode(), value.encode() if isinstance(value, str) else value)
        for name, value in options.items()
    )


class GrpcStream:
    """What both ends of a call do. `start` begins operations, and `poll` waits for one to end."""

    pollable = None

    def __init__(
        self,
        call: Any,
        start: Callable[[tuple[object, ...], str], object],
        poll: Callable[..., Any],
        in_flight: set[str],
    ) -> None:
        self.ending: Any = None
        """The operation that ended the call: the peer's status, or its closing."""
        self._call, self._start, self._poll, self._in_flight = call, start, poll, in_flight
        self._outbox: deque[tuple[object, str]] = deque()
        self._inbox: deque[bytes | None] = deque()
        self._lock = threading.RLock()
        self._polling = threading.RLock()

    @property
    def sending(self) -> bool:
        return SEND in self._in_flight

    def send(self, data: SupportsBytes) -> None:
        """Queue a message without blocking. If the call has ended, `receive` will say so."""
        self._post(cygrpc.SendMessageOperation(bytes(data), 0), SEND)

    def _post(self, operation: object, tag: str) -> None:
        """Begin an operation that sends, or queue it behind the send in flight."""
        with self._lock:
            if SEND in self._in_flight:
                self._outbox.append((operation, tag))
            else:
                self._begin(operation, tag)

    def _begin(self, operation: object, tag: str) -> None:
        if (
            END in self._in_flight
            and LAST not in self._in_flight
            and self._start((operation,), tag)
        ):
            self._in_flight.add(tag)

    def receive(self) -> bytes | None:
        """The next message, or None once the peer has no more."""
        with self._polling:
            if not self._inbox:
                with self._lock:
                    if RECEIVE not in self._in_flight:
                        self._begin(cygrpc.ReceiveMessageOperation(0), RECEIVE)
                while RECEIVE in self._in_flight:
                    self._advance()
            return self._inbox.popleft() if self._inbox else None

    def _advance(self) -> None:
        """Wait for one operation to end."""
        self._handle_event(self._poll())

    def _handle_event(self, event: Any) -> None:
        tag = event.tag
        with self._lock:
            self._in_flight.discard(tag)
            if tag is RECEIVE:
                self._inbox.append(event.batch_operations[0].message())
            elif tag is END:
                self.ending = event.batch_operations[-1]
            elif tag is SEND and self._outbox:
                self._begin(*self._outbox.popleft())

    def cancel(self) -> None:
        self._call.cancel(Status.cancelled, "cancelled")

    def drain(self) -> None:
        """Wait for the call to end, and let gRPC free it."""
        with self._polling:
            while self._in_flight:
                self._advance()


def start_for_serving() -> Any:
    """Start gRPC without its fork handlers, by making a completion queue, which is returned.

    The handlers restart gRPC's threads in the child, and with a server running, half of such
    children crash at once. Envs fork for reasons of their own, so the handlers are turned off, by a
    variable that gRPC reads as it starts. It then cannot be used in those children, and
    `refuse_if_forked` tells them so. A process that connected before it served has started gRPC
    already, and keeps the handlers.
    """
    if _FORK_VARIABLE in os.environ:
        return cygrpc.CompletionQueue()
    os.environ[_FORK_VARIABLE] = "0"
    try:
        _serving_pids[:] = [os.getpid()]
        return cygrpc.CompletionQueue()
    finally:
        del os.environ[_FORK_VARIABLE]


def refuse_if_forked(creator: int | None = None) -> None:
    """Raise if this process is a fork of one that serves, or of a connection's `creator`."""
    if (creator or (_serving_pids and _serving_pids[0]) or _pid[0]) != _pid[0]:
        raise RuntimeError(
            "gRPC cannot be used here after a fork; start worker processes with the "
            '"spawn" method, and connect inside each'
        )
