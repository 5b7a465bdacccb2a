"""One gRPC call as a blocking stream of bytes, for clients and servers alike.

This module and its two users sit on `cygrpc`, the layer under grpcio's Python API. That API
passes every message through two or three threads, which takes half again as long as the exchange
itself, and its threads outlive cancelled calls and hold up the interpreter's exit. Here the
thread that wants a message is the one that polls for it.

Invariants:
- gRPC allows one send and one receive in flight, so further sends wait in the outbox.
- `_due` names the operations in flight. The queue is polled only while there are some, as gRPC
  frees it after the last.
- One thread polls at a time. Any thread may send or cancel.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, SupportsBytes

from grpc._cython import cygrpc  # type: ignore[attr-defined]

__all__ = ["GrpcStream", "Status", "channel_options", "cygrpc"]
Status = cygrpc.StatusCode
OPEN, SEND, RECEIVE, LAST, END = "open", "send", "receive", "last", "end"


def channel_options(max_message_bytes: int, own: dict[str, int | str]) -> tuple[Any, ...]:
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
    def __init__(
        self,
        call: Any,
        start: Callable[[tuple[Any, ...], str], object],
        poll: Callable[[], Any],
        due: set[str],
    ) -> None:
        self.ending: Any = None
        """The operation that ended the call: the peer's status, or its closing."""
        self._call, self._start, self._poll, self._due = call, start, poll, due
        self._outbox: deque[tuple[Any, str]] = deque()
        self._inbox: deque[bytes | None] = deque()
        self._lock = threading.RLock()
        self._polling = threading.RLock()

    @property
    def sending(self) -> bool:
        return SEND in self._due

    def send(self, data: SupportsBytes) -> None:
        """Never blocks. If the call has ended, the next `receive` says so."""
        self._post(cygrpc.SendMessageOperation(bytes(data), 0), SEND)

    def _post(self, operation: Any, tag: str) -> None:
        with self._lock:
            if SEND in self._due:
                self._outbox.append((operation, tag))
            else:
                self._begin(operation, tag)

    def _begin(self, operation: Any, tag: str) -> None:
        if END in self._due and LAST not in self._due and self._start((operation,), tag):
            self._due.add(tag)

    def receive(self) -> bytes | None:
        """The next message, or None once the peer has no more."""
        with self._polling:
            if not self._inbox:
                with self._lock:
                    if RECEIVE not in self._due:
                        self._begin(cygrpc.ReceiveMessageOperation(0), RECEIVE)
                while RECEIVE in self._due:
                    self._advance()
            return self._inbox.popleft() if self._inbox else None

    def _advance(self) -> None:
        self._take(self._poll())

    def _take(self, event: Any) -> None:
        tag = event.tag
        with self._lock:
            self._due.discard(tag)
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
            while self._due:
                self._advance()
