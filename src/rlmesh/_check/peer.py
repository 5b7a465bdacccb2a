"""A server of either kind, and a Join stream on it that assumes nothing about the replies."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import grpc

from rlmesh._check.findings import Fault, require
from rlmesh._data.contract import EDITIONS
from rlmesh._remote.address import Address
from rlmesh._remote.options import DEFAULT_GRACE, ConnectOptions
from rlmesh._remote.wire.schema import GENERATION, core_pb, env_pb, model_pb, peer_info

_SERVICES = {
    "env": ("/rlmesh.env.v1.EnvService", env_pb),
    "model": ("/rlmesh.model.v1.ModelService", model_pb),
}


def _channel(address: Address, options: ConnectOptions) -> grpc.Channel:
    settings: dict[str, int | str] = {
        "grpc.max_send_message_length": options.max_message_bytes,
        "grpc.max_receive_message_length": options.max_message_bytes,
        "grpc.max_reconnect_backoff_ms": 250,
    }
    if address.is_local:
        settings["grpc.enable_http_proxy"] = 0
    if address.path is not None:
        settings["grpc.default_authority"] = "localhost"
    if not (address.tls or (options.tls_ca and address.path is None)):
        return grpc.insecure_channel(address.target, list(settings.items()))
    roots = Path(options.tls_ca).read_bytes() if options.tls_ca else None
    credentials = grpc.ssl_channel_credentials(roots)
    return grpc.secure_channel(address.target, credentials, list(settings.items()))


class Peer:
    def __init__(self, address: Address, options: ConnectOptions) -> None:
        self.address, self.options, self.kind = address, options, "env"
        self.answered = 0
        self.unechoed: list[str] = []
        """The arms whose replies did not repeat the request's id."""
        self._channel = _channel(address, options)
        self._metadata = (("authorization", options.token),) if options.token else ()
        self._stream: Stream | None = None

    @property
    def messages(self) -> Any:
        return _SERVICES[self.kind][1]

    def handshake(self, offers: Iterable[str] = (), generation: str = GENERATION) -> Any:
        """The server's response. Only trying both services tells which kind it is."""
        base = core_pb.HandshakeRequest(
            protocol_generation=generation,
            peer_info=peer_info("rlmesh-check"),
            capabilities=dict.fromkeys(offers, "true"),
            supported_workflow_editions=EDITIONS,
        )
        seconds = self.options.connect_timeout_seconds
        for kind, (service, messages) in _SERVICES.items():
            call: Any = self._channel.unary_unary(f"{service}/Handshake")
            request = messages.HandshakeRequest(base=base).SerializeToString()
            try:
                data = call(request, seconds, self._metadata, wait_for_ready=True)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    continue
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise Fault(f"{self.address} wants its token in RLMESH_TOKEN") from None
                why = f"{error.code().name}: {error.details()}"
                raise ConnectionError(f"no handshake from {self.address} ({why})") from None
            self.kind = kind
            return messages.HandshakeResponse.FromString(data)
        raise Fault(f"{self.address} speaks gRPC, but has neither EnvService nor ModelService")

    def join(self) -> Stream:
        """The open stream, or a new one, so that a probe which kills one spares the next probe."""
        if self._stream is None or self._stream.ended:
            self.leave()
            method: Any = self._channel.stream_stream(f"{_SERVICES[self.kind][0]}/Join")
            self._stream = Stream(self, method, self._metadata)
        return self._stream

    def leave(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def close(self) -> None:
        self.leave()
        self._channel.close()


class Stream:
    """One request at a time, so that a reply is matched by its turn even if its id is wrong."""

    def __init__(self, peer: Peer, method: Any, metadata: Any) -> None:
        self.ended, self.headers = False, threading.Event()
        self._peer, self._seconds = peer, peer.options.request_timeout_seconds
        self._requests = queue.SimpleQueue[bytes | None]()
        self._replies = queue.Queue[bytes | None](maxsize=8)  # a server may send without end
        self._call = method(iter(self._requests.get, None), metadata=metadata)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        self._call.initial_metadata()
        self.headers.set()
        with contextlib.suppress(grpc.RpcError):
            for data in self._call:
                self._replies.put(data)
        self._replies.put(None)

    def _next(self, what: str, seconds: float | None) -> bytes | None:
        try:
            data = self._replies.get(timeout=seconds)
        except queue.Empty:
            self.ended = True
            raise TimeoutError(f"no {what} within {seconds:g} s") from None
        self.ended |= data is None
        return data

    def send(self, arm: str, request: Any) -> Any:
        """The JoinResponse to a JoinRequest, whatever it holds."""
        peer = self._peer
        require(not self.ended, f"the stream had ended before {arm}")
        request.request_id = f"check:{arm}:{peer.answered}"
        if (context := getattr(getattr(request, arm, None), "context", None)) is not None:
            context.request_id = request.request_id
        self._requests.put(request.SerializeToString())
        if (data := self._next(f"answer to {arm}", self._seconds)) is None:
            status = f"{self._call.code().name} {self._call.details() or ''}".strip()
            raise Fault(f"the stream ended ({status}) with no answer to {arm}")
        response = peer.messages.JoinResponse.FromString(data)
        peer.answered += 1
        if response.request_id != request.request_id:
            peer.unechoed.append(arm)
        # A model's stream goes on after any error.
        if peer.kind == "env" and response.HasField("error"):
            self.ended = not response.error.is_recoverable
        return response

    def post(self, arm: str, **fields: Any) -> Any:
        return self.send(arm, self._peer.messages.JoinRequest(**{arm: fields}))

    def ask(self, arm: str, **fields: Any) -> Any:
        """The body of the reply, which must be of the same arm."""
        response = self.post(arm, **fields)
        require(not response.HasField("error"), f"{arm} failed: {response.error.message}")
        kind = response.WhichOneof("kind")
        require(kind == arm, f"{arm} was answered with {kind or 'nothing'}")
        return getattr(response, arm)

    def require_end(self) -> None:
        try:
            more = self._next("end", min(self._seconds or DEFAULT_GRACE, DEFAULT_GRACE))
        except TimeoutError:
            raise Fault("the stream stayed open") from None
        require(more is None, "another reply followed")
        status = self._call.code()
        require(status == grpc.StatusCode.OK, f"the stream ended with {status.name}, not OK")

    def close(self) -> None:
        """Waits for the server's end, since it may allow only one stream at a time."""
        self._requests.put(None)
        with contextlib.suppress(grpc.RpcError, grpc.FutureTimeoutError, grpc.FutureCancelledError):
            self._call.exception(1 if self.ended else DEFAULT_GRACE)
        self._call.cancel()
        self.ended = True
