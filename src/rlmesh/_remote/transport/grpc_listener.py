"""The server's side of gRPC: a bound socket, and a thread for each call that arrives."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import hmac
import logging
import socket
import stat
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from rlmesh._remote.address import Address
from rlmesh._remote.options import ServeOptions
from rlmesh._remote.transport.grpc_stream import (
    END,
    LAST,
    OPEN,
    GrpcStream,
    Status,
    channel_options,
    cygrpc,
    refuse_if_forked,
    start_for_serving,
)
from rlmesh._remote.transport.streams import StatusError
from rlmesh._secrets import redact

_log = logging.getLogger("rlmesh")
_OPTIONS: dict[str, int | str] = {
    "grpc.so_reuseport": 0,  # else two servers share a port, and each gets some of the clients
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 15_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 1_000,
    "grpc.http2.max_ping_strikes": 0,
}
_MAX_CALLS = 4_096
_LONGEST_STATUS = 2_000  # beyond 8 KB, clients drop it at random


class ServerStream(GrpcStream):
    """The server's end of one gRPC call."""

    def __init__(self, call: Any, queue: Any) -> None:
        def start(operations: tuple[object, ...], tag: str) -> bool:
            return bool(call.start_server_batch(operations, tag) == cygrpc.CallError.ok)

        super().__init__(call, start, queue.poll, {OPEN, END})
        # Some clients send nothing until they have our headers.
        start((cygrpc.SendInitialMetadataOperation(None, 0),), OPEN)
        start((cygrpc.ReceiveCloseOnServerOperation(0),), END)

    def has_ended(self) -> bool:
        if self._polling.acquire(blocking=False):
            try:
                while self._in_flight and getattr(event := self._poll(0), "tag", None):
                    self._handle_event(event)
            finally:
                self._polling.release()
        return END not in self._in_flight

    def cancel(self) -> None:
        self._call.cancel(Status.unavailable, b"the server is stopping")

    def refuse(self, status: int, details: str) -> None:
        """End the call with a status at once, without waiting for the client."""
        self._call.cancel(status, details.encode())
        self.drain()

    def finish(self, status: int, details: str) -> None:
        """End the call with a status, after every message that has been queued."""
        text = details[:_LONGEST_STATUS].encode(errors="replace")
        self._post(cygrpc.SendStatusFromServerOperation(None, status, text, 0), LAST)
        self.drain()


Handler = Callable[[ServerStream], None]
"""Answers one call of a method, on a thread of its own."""


def parse_request(data: bytes | None, message_type: Any) -> Any:
    """Parse a message of the protobuf library, or end the call if it is malformed."""
    try:
        return message_type.FromString(data or b"")
    except DecodeError as error:
        raise StatusError("invalid_argument", f"malformed request: {error}") from None


def check_free(address: Address) -> None:
    """Raise if a server could not listen on the address."""
    try:
        _try_to_bind(address)
    except OSError as error:
        raise RuntimeError(f"server error: cannot listen on {address}: {error}") from None


def _try_to_bind(address: Address) -> None:
    """Find out why a bind would fail.

    gRPC does not say, and it takes over a Unix socket that is in use.
    """
    if address.path is not None:
        path = Path(address.path)
        path.parent.stat()
        if path.exists():
            with socket.socket(socket.AF_UNIX) as probe:
                if not stat.S_ISSOCK(path.stat().st_mode) or not probe.connect_ex(address.path):
                    raise OSError(errno.EADDRINUSE, "Address already in use")
        return
    options = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    for family, _, _, _, where in options:
        try:
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(where)
        except OSError as error:
            if error.errno == errno.EADDRINUSE or len(options) == 1:
                raise


class GrpcListener:
    """Binds an address, checks each call's token, and gives the call to its method's handler."""

    def __init__(
        self, address: Address, options: ServeOptions, handlers: Mapping[str, Handler]
    ) -> None:
        self._handlers, self._token = handlers, options.token
        refuse_if_forked()
        self._queue = start_for_serving()
        credentials = []
        if options.tls_cert and options.tls_key:
            key_and_chain = Path(options.tls_key).read_bytes(), Path(options.tls_cert).read_bytes()
            credentials.append(vars(grpc.ssl_server_credentials([key_and_chain]))["_credentials"])
        check_free(address)
        self._streams: set[ServerStream] = set()
        self._server = cygrpc.Server(channel_options(options.max_message_bytes, _OPTIONS), False)
        self._server.register_completion_queue(self._queue)
        port = self._server.add_http2_port(address.target.encode(), *credentials)
        if not port:
            self._server.destroy()
            hint = "; are tls_cert and tls_key a matching PEM pair?" if credentials else ""
            raise RuntimeError(f"server error: cannot listen on {address}{hint}")
        self.address = dataclasses.replace(address, port=port, tls=bool(credentials))
        self._acceptor = threading.Thread(target=self._accept, name="rlmesh-accept", daemon=True)
        self._lock = threading.Lock()
        self._accepting = False

    def start(self) -> None:
        self._server.start()
        self._accepting = True
        self._acceptor.start()

    def _accept(self) -> None:
        awaited = {"shutdown"}
        while awaited:
            with self._lock:
                if self._accepting and "call" not in awaited:
                    queue = cygrpc.CompletionQueue()
                    self._server.request_call(queue, self._queue, "call")
                    awaited.add("call")
            event = self._queue.poll()
            awaited.remove(event.tag)
            if event.tag == "call" and event.success:
                self._start_thread_for(ServerStream(event.call, queue), event)
            del event  # it holds its call, and shutdown waits for every call to be freed

    def _start_thread_for(self, stream: ServerStream, event: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the system has no more threads to give
            if len(self._streams) < _MAX_CALLS:
                arguments = stream, event
                threading.Thread(None, self._answer, "rlmesh-call", arguments, daemon=True).start()
                return
        stream.refuse(Status.resource_exhausted, "the server has too many calls open")

    def _answer(self, stream: ServerStream, event: Any) -> None:
        status, details = Status.ok, ""
        self._streams.add(stream)
        try:
            self._authorize(dict(event.invocation_metadata).get("authorization", ""))
            method = event.call_details.method.decode(errors="replace")
            if method not in self._handlers:
                raise StatusError("unimplemented", f"this server has no {method}")
            self._handlers[method](stream)
        except StatusError as error:
            status, details = getattr(Status, error.status), str(error)
        except BaseException as error:
            _log.debug("a call failed", exc_info=True)
            status, details = Status.internal, f"{type(error).__name__}: {error}"
        stream.finish(status, redact(details))
        self._streams.discard(stream)

    def _authorize(self, presented: str) -> None:
        if self._token is None:
            return
        wanted, given = self._token.encode(), presented.encode(errors="replace")
        if not (
            hmac.compare_digest(given, wanted) | hmac.compare_digest(given, b"Bearer " + wanted)
        ):
            fault = "the token is wrong" if presented else "this server needs a token"
            raise StatusError("unauthenticated", f"{fault}; pass token= or set RLMESH_TOKEN")

    def stop_accepting(self) -> None:
        """Free the port. Calls in progress go on."""
        if self._acceptor.ident is None:
            self.start()  # gRPC lets go of the port only by shutting down
        with self._lock:
            self._accepting = False
            self._server.shutdown(self._queue, "shutdown")

    def cancel_calls(self) -> None:
        # One by one, as gRPC's own way makes every client log a broken connection.
        for stream in self._streams.copy():
            stream.cancel()

    def close(self, seconds: float) -> None:
        """Free the server, unless a stuck call still holds it."""
        self._acceptor.join(seconds / 2)
        if self._acceptor.is_alive():
            self._server.cancel_all_calls()
            self._acceptor.join(seconds / 2)
        if not self._acceptor.is_alive():
            self._server.destroy()
