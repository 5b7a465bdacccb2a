"""The same-host link: a Join stream over a private socket, for peers on one Linux host.

The client makes a gRPC call, the control call, and is sent a ticket: the name of an abstract Unix
socket and two secrets. If it can connect and the two sides show each other theirs, the link
replaces the Join call. The control call stays open and silent. It has already passed the token
check, its pings find a frozen peer, its status says why the session ended, and its end ends the
link. Nothing has a path, so nothing is left behind.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import select
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from rlmesh._core.link import Link, has_shared_memory
from rlmesh._core.wire import Writer
from rlmesh._remote.options import disabled_extensions
from rlmesh._remote.transport.grpc_channel import ClientStream
from rlmesh._remote.transport.grpc_listener import ServerStream
from rlmesh._remote.transport.grpc_stream import GrpcStream
from rlmesh._remote.transport.streams import Pollable, StatusError
from rlmesh._remote.wire.schema import SAME_HOST, core_pb
from rlmesh._rlmesh import ProtocolException
from rlmesh._runtime.poller import new_waiter

METHOD = "/rlmesh.core.v1.LinkService/Offer"
_PREFIX = "rlmesh-"
_OFFER_SECONDS = 30
_MAX_UNSENT = 4096
_HAS_SHARED_MEMORY = has_shared_memory()
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    """Close the links in a forked child, which would hide its parent's death from the peer."""
    for inherited in _sockets:
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited)


def is_enabled() -> bool:
    """Whether this machine can have the link, and RLMESH_SAME_HOST has not turned it off."""
    return _HAS_SHARED_MEMORY and SAME_HOST not in disabled_extensions()


class LinkStream:
    """One end of a same-host link. A server uses it as it is."""

    def __init__(self, connection: socket.socket, control: GrpcStream, limit: int) -> None:
        connection.settimeout(None)
        _sockets.add(connection)
        self.socket, self.waiter = connection, new_waiter()
        self._link = Link(connection, limit, self.waiter)
        self.receive = self._link.receive
        self._outbox: deque[Writer] = deque()
        self._lock = threading.Lock()
        self._control_reader = threading.Thread(
            target=_end_with_control,
            args=(control, connection),
            name="rlmesh-link-control",
            daemon=True,
        )
        self._control_reader.start()

    @property
    def pollable(self) -> Pollable:
        return self

    def duplicate(self) -> socket.socket:
        _sockets.add(copy := self.socket.dup())
        return copy

    @property
    def sending(self) -> bool:
        return bool(self._outbox)

    def send(self, data: Writer) -> None:
        if not self._outbox and self._link.send(data, False):
            return
        with self._lock:  # the peer is behind with its reading
            self._outbox.append(data.copied())
            if len(self._outbox) == 1:
                threading.Thread(target=self._flush, name="rlmesh-sender", daemon=True).start()
        if len(self._outbox) > _MAX_UNSENT:
            self.cancel()

    def _flush(self) -> None:
        """Send the outbox, on a thread that can afford to block."""
        while True:
            self._link.send(self._outbox[0], True)
            with self._lock:
                self._outbox.popleft()
                if not self._outbox:
                    return

    def cancel(self) -> None:
        _shut_down(self.socket)

    def has_ended(self) -> bool:
        (poller := select.poll()).register(self.socket, 0)  # a hang-up is always reported
        return bool(poller.poll(0))


def _shut_down(connection: socket.socket) -> None:
    """End a connection without closing it, as another thread may be using the descriptor."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _end_with_control(control: GrpcStream, connection: socket.socket) -> None:
    """Wait for the control call to end, and then end the link."""
    while control.receive() is not None:
        pass
    _shut_down(connection)
    if isinstance(control, ClientStream):
        control.drain()


class _Socket(socket.socket):
    """A socket that closes with its last user, and gives no ResourceWarning for that."""

    def __del__(self) -> None:
        self.close()


def _new_socket(fileno: int | None = None) -> socket.socket:
    connection = _Socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=fileno)
    connection.settimeout(1)
    return connection


class ClientLink(LinkStream):
    """The client's end of a same-host link."""

    def __init__(self, connection: socket.socket, control: ClientStream, limit: int) -> None:
        super().__init__(connection, control, limit)
        self._control = control

    def cancel(self) -> None:
        super().cancel()
        self._control.cancel()

    def drain(self) -> None:
        if self._control_reader is not threading.current_thread():
            self._control_reader.join(1)

    def failure(self) -> Exception:
        if (fault := self._link.fault) is None:
            self.drain()
            self._control.cancel()
            return self._control.failure()
        if "larger than max" in fault:
            return self._control.too_large(fault)
        return ProtocolException(f"{self._control.address} broke the same-host link: {fault}")


def connect(ticket: Any) -> socket.socket | None:
    """Connect to the ticket's socket and send our secret. None if it is not on this host."""
    # The prefix keeps a distant server from aiming us at some other program's socket.
    if not ticket.name.startswith(_PREFIX):
        return None
    try:
        (connection := _new_socket()).connect("\0" + ticket.name)
        connection.send(ticket.client_secret)
    except (OSError, ValueError):
        return None
    return connection


def is_authentic(connection: socket.socket, ticket: Any) -> bool:
    """Whether the server has sent its own secret. Ask once it has said that it let us in."""
    with contextlib.suppress(OSError):
        return hmac.compare_digest(connection.recv(64), ticket.server_secret)
    return False


def offer(control: ServerStream, limit: int, serve: Callable[[LinkStream], None]) -> None:
    """The server's side of the control call: send a ticket, and `serve` whoever comes with it."""
    ticket = core_pb.OfferResponse(
        name=_PREFIX + secrets.token_hex(16),
        client_secret=secrets.token_bytes(32),
        server_secret=secrets.token_bytes(32),
    )
    with _new_socket() as listener:
        listener.bind("\0" + ticket.name)
        listener.listen()
        control.receive()
        control.send(ticket.SerializeToString())
        # The client says when it has connected, or ends the call if it is on another host.
        if (
            control.receive() is None
            or (connection := _accept_client(listener, ticket.client_secret)) is None
        ):
            return
    connection.send(ticket.server_secret)
    control.send(b"")
    stream = LinkStream(connection, control, limit)
    try:
        serve(stream)
    finally:
        stream.cancel()
    if fault := stream._link.fault:
        too_large = "larger than max" in fault
        raise StatusError("resource_exhausted" if too_large else "invalid_argument", fault)


def _accept_client(listener: socket.socket, secret: bytes) -> socket.socket | None:
    """Find the connection that has the secret, since anyone on this host can see the name."""
    listener.setblocking(False)
    deadline = time.monotonic() + _OFFER_SECONDS
    with contextlib.suppress(BlockingIOError):
        while time.monotonic() < deadline:
            client = _new_socket(listener.accept()[0].detach())
            client.setblocking(False)
            with contextlib.suppress(OSError):
                if hmac.compare_digest(client.recv(64), secret):
                    return client
    return None
