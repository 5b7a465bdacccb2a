"""Serves a model to openpi's clients. A connection is one episode, and all share batches."""

from __future__ import annotations

import contextlib
import dataclasses
import hmac
import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from http import HTTPStatus
from typing import TYPE_CHECKING

from rlmesh._data.values import Action, Payload
from rlmesh._episode.ports import Episode
from rlmesh._identity.provenance import Reporter
from rlmesh._models.binding import ModelBinding
from rlmesh._models.local_port import LocalModelPort
from rlmesh._models.rows import stack_rows
from rlmesh._remote.address import Address, WebAddress
from rlmesh._remote.openpi.codec import (
    PROVENANCE_KEY,
    SEED_HEADER,
    TURNS_KEY,
    pack,
    unpack,
    websockets,
)
from rlmesh._remote.options import ServeOptions
from rlmesh._remote.server.lifecycle import Lifecycle
from rlmesh._remote.server.model_service import ModelService
from rlmesh._remote.server.session import RequestError, describe_failure
from rlmesh._remote.wire.messages import Request
from rlmesh._runtime.future import is_failure

if TYPE_CHECKING:
    from websockets import http11
    from websockets.sync.server import ServerConnection

_log = logging.getLogger("rlmesh")
_quiet = logging.getLogger("rlmesh.websockets")
_quiet.setLevel(logging.CRITICAL)  # it logs a traceback for each probe of the port
_MAX_CONNECTIONS = 4096


@dataclasses.dataclass(eq=False)
class _Request:
    """A prediction in flight, as the watchdog sees it."""

    received: int
    kind: str | None = "predict"


class _OpenpiSession:
    """One websocket, which is one episode. It is read and answered on its own thread.

    It also stands as its own `stream`, for the watchdog and for draining.
    """

    sending = False

    def __init__(
        self,
        connection: ServerConnection,
        service: ModelService,
        binding: ModelBinding,
        metadata: bytes,
        stopping: threading.Event,
    ) -> None:
        self.stream, self.in_flight = self, set[Request]()
        self._connection, self._service, self._binding = connection, service, binding
        self._metadata, self._stopping = metadata, stopping
        self._port: LocalModelPort | None = None
        self._answer: Future[list[Action]] = Future()

    def has_ended(self) -> bool:
        return self._connection.state is not websockets.State.OPEN

    def run(self) -> None:
        self._service.sessions.add(self)
        try:
            with contextlib.suppress(websockets.ConnectionClosed):
                self._connection.send(self._metadata)
                while self._respond(self._connection.recv()):
                    pass
        finally:
            if not self._stopping.is_set():  # else the service sees to it
                self._service.scheduler.spawn(self.end_episodes())

    def _respond(self, data: str | bytes) -> bool:
        """Answer one frame, with a traceback if that fails. Returns whether more may follow."""
        self.in_flight.add(request := _Request(time.perf_counter_ns()))
        try:
            self._connection.send(self._reply_to(data, request))
            return True
        except websockets.ConnectionClosed:
            raise
        except BaseException as error:  # a model may fail with SystemExit too
            message, trace = describe_failure(error)
            self._connection.send(trace or message)
            self._connection.close(websockets.CloseCode.INTERNAL_ERROR, "see the frame before")
            return False
        finally:
            self.in_flight.discard(request)

    def _reply_to(self, data: str | bytes, request: _Request) -> bytes:
        try:
            if isinstance(data, str):
                raise ValueError("an observation must be a binary frame")
            observation = unpack(data)
        except ValueError as error:
            raise RequestError("INVALID_REQUEST", error) from None
        self._answer = Future()
        self._service.scheduler.spawn(self._infer(observation, self._answer))
        actions = stack_rows(self._answer.result())
        timing = {"infer_ms": (time.perf_counter_ns() - request.received) / 1e6}
        return pack({"actions": actions, "server_timing": timing})

    async def _infer(self, observation: Payload, answer: Future[list[Action]]) -> None:
        """In the service's scheduler, begin the episode if it is new, and predict."""
        try:
            if self._port is None:
                assert self._connection.request is not None
                load, seed = self._service.load, self._connection.request.headers.get(SEED_HEADER)
                self._replica = load.index(min(load))
                port = self._binding.port(self._replica)
                load[self._replica] += 1
                try:
                    await port.begin_episode(Episode(None if seed is None else int(seed)))
                except BaseException:
                    load[self._replica] -= 1
                    raise
                self._port = port
            answer.set_result(await self._port.infer(observation))
        except BaseException as error:
            answer.set_exception(error)
            if not is_failure(error):
                raise

    async def end_episodes(self) -> None:
        self._service.sessions.discard(self)
        if (port := self._port) is not None and self._answer.done():
            self._port = None
            self._service.load[self._replica] -= 1
            try:
                await port.end_episode()
            except Exception:
                _log.exception("ending an episode failed")


class _WebSocketListener:
    """Binds an address, checks each connection's token, and gives it to `serve_client`."""

    def __init__(
        self,
        address: Address,
        options: ServeOptions,
        serve_client: Callable[[ServerConnection], None],
    ) -> None:
        from websockets.sync.server import serve

        self._token, self._serve_client = options.token, serve_client
        self._connections: set[ServerConnection] = set()
        tls, self._started = None, False
        if options.tls_cert is not None:
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            tls.load_cert_chain(options.tls_cert, options.tls_key)
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            self._socket = socket.create_server((address.host, address.port), family=family)
        except OSError as error:
            raise RuntimeError(f"server error: cannot listen on {address}: {error}") from None
        port = self._socket.getsockname()[1]
        self.address = WebAddress(Address(address.host, port, tls=tls is not None))
        self._server = serve(
            self._handle,
            sock=self._socket,
            ssl=tls,
            origins=[None],  # a web page may not use a model that is open to its machine
            process_request=self._check_request,
            compression=None,
            max_size=options.max_message_bytes,
            ping_interval=None,
            close_timeout=0.5,
            logger=_quiet,
        )

    def _check_request(
        self, connection: ServerConnection, request: http11.Request
    ) -> http11.Response | None:
        """The HTTP response to a health check or to a client that is refused, or else None."""
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        shown = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self._token and not hmac.compare_digest(shown, f"Api-Key {self._token}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "this server needs its token\n")
        if len(self._connections) >= _MAX_CONNECTIONS:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "too many connections\n")
        return None

    def _handle(self, connection: ServerConnection) -> None:
        connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._connections.add(connection)
        try:
            self._serve_client(connection)
        finally:
            self._connections.discard(connection)

    def start(self) -> None:
        self._started = True
        self._run_server()

    def _run_server(self) -> None:
        threading.Thread(target=self._server.serve_forever, name="rlmesh-ws", daemon=True).start()

    def stop_accepting(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def cancel_calls(self) -> None:
        for connection in self._connections.copy():
            with contextlib.suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)

    def close(self, seconds: float) -> None:
        if not self._started:  # its shutdown waits for its loop to end, as that now does at once
            self._run_server()
        # Its shutdown may wait for handlers, one of which may be stuck in the model.
        closing = threading.Thread(target=self._server.shutdown, daemon=True)
        closing.start()
        closing.join(seconds)


class OpenpiEndpoint(Lifecycle):
    """Serves a model service over openpi's protocol, in place of gRPC."""

    def __init__(
        self,
        service: ModelService,
        binding: ModelBinding,
        address: Address,
        options: ServeOptions,
        provenance: Reporter,
    ) -> None:
        if address.path is not None:
            raise ValueError("openpi's clients need a host and a port, not a Unix socket")
        metadata = pack(
            {
                PROVENANCE_KEY: dataclasses.asdict(provenance()),
                TURNS_KEY: binding.takes_turns or binding.watched,
            }
        )

        def serve_client(connection: ServerConnection) -> None:
            self._run_session(_OpenpiSession(connection, service, binding, metadata, self.stopping))

        super().__init__(service.close, options, _WebSocketListener(address, options, serve_client))
