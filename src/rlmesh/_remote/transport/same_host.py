"""The same-host link: a Join stream over a private socket, for peers that prove to be neighbours.

The client makes a gRPC call, the tether, and is sent a ticket: the name of an abstract Unix socket
and two secrets. If it can connect and the two sides show each other theirs, the link replaces the
Join call. The tether stays open and silent. It has already passed the token check, its pings find a
frozen peer, its status says why the session ended, and its end ends the link. Nothing has a path,
so nothing is left behind.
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
from rlmesh._remote.options import switched_off
from rlmesh._remote.transport.grpc_channel import ClientStream
from rlmesh._remote.transport.grpc_listener import Refusal, ServerStream
from rlmesh._remote.transport.grpc_stream import GrpcStream, Status
from rlmesh._remote.wire.schema import SAME_HOST, core_pb
from rlmesh._rlmesh import ProtocolException
from rlmesh._runtime.poller import new_waiter

METHOD = "/rlmesh.core.v1.LinkService/Offer"
_PREFIX = "rlmesh-"
_OFFER_SECONDS = 30
_MOST_UNSENT = 4096
_HAS_SHARED_MEMORY = has_shared_memory()
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    """Else a child that an env forks would hide its parent's death from the peer."""
    for inherited in _sockets:
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited)


def is_enabled() -> bool:
    return _HAS_SHARED_MEMORY and SAME_HOST not in switched_off()


class LinkStream:
    def __init__(self, connection: socket.socket, tether: GrpcStream, limit: int) -> None:
        connection.settimeout(None)
        _sockets.add(connection)
        self.socket, self.waiter = connection, new_waiter()
        self._link = Link(connection, limit, self.waiter)
        self.receive = self._link.receive
        self._outbox: deque[Writer] = deque()
        self._lock = threading.Lock()
        self._holder = threading.Thread(
            target=_hold, args=(tether, connection), name="rlmesh-tether", daemon=True
        )
        self._holder.start()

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
        if len(self._outbox) > _MOST_UNSENT:
            self.cancel()

    def _flush(self) -> None:
        while True:
            self._link.send(self._outbox[0], True)
            with self._lock:
                self._outbox.popleft()
                if not self._outbox:
                    return

    def cancel(self) -> None:
        _shut(self.socket)

    def has_ended(self) -> bool:
        (poller := select.poll()).register(self.socket, 0)  # a hang-up is always reported
        return bool(poller.poll(0))


def _shut(connection: socket.socket) -> None:
    """Not `close`: another thread may be using the descriptor. It closes with its last user."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _hold(tether: GrpcStream, connection: socket.socket) -> None:
    while tether.receive() is not None:
        pass
    _shut(connection)
    if isinstance(tether, ClientStream):
        tether.drain()


class _Socket(socket.socket):
    def __del__(self) -> None:
        self.close()


def _new_socket(fileno: int | None = None) -> socket.socket:
    connection = _Socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=fileno)
    connection.settimeout(1)
    return connection


class ClientLink(LinkStream):
    def __init__(self, connection: socket.socket, tether: ClientStream, limit: int) -> None:
        super().__init__(connection, tether, limit)
        self._tether = tether

    def cancel(self) -> None:
        super().cancel()
        self._tether.cancel()

    def duplicate(self) -> socket.socket:
        _sockets.add(twin := self.socket.dup())
        return twin

    def drain(self) -> None:
        if self._holder is not threading.current_thread():
            self._holder.join(1)

    def failure(self) -> Exception:
        if (fault := self._link.fault) is None:
            self.drain()
            self._tether.cancel()
            return self._tether.failure()
        if "larger than max" in fault:
            return self._tether.too_large(fault)
        return ProtocolException(f"{self._tether.address} broke the same-host link: {fault}")


def knock(ticket: Any) -> socket.socket | None:
    """Show our secret at the ticket's socket. None if there is no such socket on this host."""
    # The prefix keeps a distant server from aiming us at some other program's socket.
    if not ticket.name.startswith(_PREFIX):
        return None
    try:
        (connection := _new_socket()).connect("\0" + ticket.name)
        connection.send(ticket.client_secret)
    except (OSError, ValueError):
        return None
    return connection


def is_proved(connection: socket.socket, ticket: Any) -> bool:
    """Once the server has said that it let us in, its own secret is waiting."""
    with contextlib.suppress(OSError):
        return hmac.compare_digest(connection.recv(64), ticket.server_secret)
    return False


def offer(tether: ServerStream, limit: int, serve: Callable[[LinkStream], None]) -> None:
    """The server's side of the tether."""
    ticket = core_pb.OfferResponse(
        name=_PREFIX + secrets.token_hex(16),
        client_secret=secrets.token_bytes(32),
        server_secret=secrets.token_bytes(32),
    )
    with _new_socket() as door:
        door.bind("\0" + ticket.name)
        door.listen()
        tether.receive()
        tether.send(ticket.SerializeToString())
        # The client says when it has knocked, or ends the call if it is on another host.
        if tether.receive() is None or (connection := _admit(door, ticket.client_secret)) is None:
            return
    connection.send(ticket.server_secret)
    tether.send(b"")
    stream = LinkStream(connection, tether, limit)
    try:
        serve(stream)
    finally:
        stream.cancel()
    if fault := stream._link.fault:
        too_large = "larger than max" in fault
        raise Refusal(Status.resource_exhausted if too_large else Status.invalid_argument, fault)


def _admit(door: socket.socket, secret: bytes) -> socket.socket | None:
    """Anyone on this host can see the name and knock, so look for the one who has the secret."""
    door.setblocking(False)
    deadline = time.monotonic() + _OFFER_SECONDS
    with contextlib.suppress(BlockingIOError):
        while time.monotonic() < deadline:
            caller = _new_socket(door.accept()[0].detach())
            caller.setblocking(False)
            with contextlib.suppress(OSError):
                if hmac.compare_digest(caller.recv(64), secret):
                    return caller
    return None
