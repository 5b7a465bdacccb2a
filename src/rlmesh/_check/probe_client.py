"""The client with which servers are checked. It assumes nothing about their replies.

Protobuf messages are typed `Any` here and in the probes, as their classes are built at run time. An
arm is the kind of a Join request or response, such as `reset` or `step`.
"""

from __future__ import annotations

import contextlib
import io
import queue
import threading
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from rlmesh._check.findings import CheckFailed, require
from rlmesh._core.meta import read_map, read_value
from rlmesh._data.contract import EDITIONS, EnvContract
from rlmesh._data.values import Action
from rlmesh._episode.ports import ResetOptions, Start, Transition
from rlmesh._remote.address import Address
from rlmesh._remote.options import DEFAULT_GRACE, ConnectOptions
from rlmesh._remote.wire.schema import (
    EXACT_VALUES,
    GENERATION,
    SUBSET_STEP,
    VARIANTS,
    capabilities_of,
    core_pb,
    env_pb,
    model_pb,
    peer_info,
    spaces_pb,
)
from rlmesh._remote.wire.space_codec import read_contract
from rlmesh._remote.wire.value_codec import Codecs, meta_writer
from rlmesh._remote.wire.variants import check_configured, check_described, read_variants
from rlmesh.params import Variant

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


class ProbeClient:
    """A connection to an env server or a model server, with at most one Join stream open."""

    def __init__(self, address: Address, options: ConnectOptions) -> None:
        self.address, self.options, self.kind = address, options, "env"
        self.answered = 0
        """How many requests on Join streams have had a reply."""
        self.missing_ids: list[str] = []
        """The arms whose replies did not repeat the request's id."""
        self._channel = _channel(address, options)
        self._metadata = (("authorization", options.token),) if options.token else ()
        self._stream: ProbeStream | None = None

    @property
    def messages(self) -> Any:
        """The message classes of this server's service."""
        return _SERVICES[self.kind][1]

    def handshake(self, offers: Sequence[str] = (), generation: str = GENERATION) -> Any:
        """Return the server's response about what the address names, and set `kind`."""
        response = self._shake_hands(offers, generation, self.options.connect_timeout_seconds)
        if (variant := self.address.variant) is None or not response.base.compatible:
            return response
        if self.kind == "model":
            self.address.refuse_variant("a model")
        seconds = self.options.request_timeout_seconds  # the server may have to build it
        response = self._shake_hands([*offers, VARIANTS], generation, seconds, variant=variant)
        check_described(self.address, response)
        return response

    def variants(self) -> list[Variant]:
        """Return the variants that an env server offers."""
        seconds = self.options.request_timeout_seconds
        listing = self._shake_hands([VARIANTS], GENERATION, seconds, list_variants=True)
        return read_variants(self.address, listing)

    def _shake_hands(
        self, offers: Iterable[str], generation: str, seconds: float | None, **fields: object
    ) -> Any:
        """Make one Handshake call, and set `kind`, which only trying both services tells."""
        base = core_pb.HandshakeRequest(
            protocol_generation=generation,
            peer_info=peer_info("rlmesh-check"),
            capabilities=dict.fromkeys(offers, "true"),
            supported_workflow_editions=EDITIONS,
        )
        for kind, (service, messages) in _SERVICES.items():
            call: Any = self._channel.unary_unary(f"{service}/Handshake")
            request = messages.HandshakeRequest(base=base, **fields).SerializeToString()
            try:
                data = call(request, seconds, self._metadata, wait_for_ready=True)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    continue
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise CheckFailed(f"{self.address} wants its token in RLMESH_TOKEN") from None
                why = f"{error.code().name}: {error.details()}"
                raise ConnectionError(f"no handshake from {self.address} ({why})") from None
            self.kind = kind
            return messages.HandshakeResponse.FromString(data)
        raise CheckFailed(
            f"{self.address} speaks gRPC, but has neither EnvService nor ModelService"
        )

    def join(self) -> ProbeStream:
        """Return the open stream, or a new one, so that a probe which kills one spares the next."""
        if self._stream is None or self._stream.ended:
            self.close_stream()
            method: Any = self._channel.stream_stream(f"{_SERVICES[self.kind][0]}/Join")
            self._stream = ProbeStream(self, method, self._metadata)
        return self._stream

    def close_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def close(self) -> None:
        self.close_stream()
        self._channel.close()


class ProbeStream:
    """A Join stream with one request at a time, so a reply is matched even if its id is wrong."""

    def __init__(
        self, client: ProbeClient, method: Any, metadata: tuple[tuple[str, str], ...]
    ) -> None:
        self.ended, self.headers = False, threading.Event()
        self._client, self._seconds = client, client.options.request_timeout_seconds
        self._lacks_variant = client.address.variant is not None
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
        """Wait for the next reply. Returns None if the stream has ended."""
        try:
            data = self._replies.get(timeout=seconds)
        except queue.Empty:
            self.ended = True
            raise TimeoutError(f"no {what} within {seconds:g} s") from None
        self.ended |= data is None
        return data

    def send(self, arm: str, request: Any) -> Any:
        """Send a JoinRequest and return the JoinResponse, whatever it holds.

        The first is preceded by the choice of the address's variant, if it has one.
        """
        client, address = self._client, self._client.address
        if self._lacks_variant:
            self._lacks_variant = False
            agreed = self.ask("configure", extensions=[VARIANTS], variant=address.variant)
            check_configured(address, agreed.extensions)
        require(not self.ended, f"the stream had ended before {arm}")
        request.request_id = f"check:{arm}:{client.answered}"
        if (context := getattr(getattr(request, arm, None), "context", None)) is not None:
            context.request_id = request.request_id
        self._requests.put(request.SerializeToString())
        if (data := self._next(f"answer to {arm}", self._seconds)) is None:
            status = f"{self._call.code().name} {self._call.details() or ''}".strip()
            raise CheckFailed(f"the stream ended ({status}) with no answer to {arm}")
        response = client.messages.JoinResponse.FromString(data)
        client.answered += 1
        if response.request_id != request.request_id:
            client.missing_ids.append(arm)
        # A model's stream goes on after any error.
        if client.kind == "env" and response.HasField("error"):
            self.ended = not response.error.is_recoverable
        return response

    def post(self, arm: str, **fields: object) -> Any:
        """Build a request of that arm and send it. The response may be an error."""
        return self.send(arm, self._client.messages.JoinRequest(**{arm: fields}))

    def ask(self, arm: str, **fields: object) -> Any:
        """As `post`, but require a reply of the same arm, and return its body."""
        response = self.post(arm, **fields)
        require(not response.HasField("error"), f"{arm} failed: {response.error.message}")
        kind = response.WhichOneof("kind")
        require(kind == arm, f"{arm} was answered with {kind or 'nothing'}")
        return getattr(response, arm)

    def require_end(self) -> None:
        """Require that the server now ends the stream, with OK."""
        try:
            more = self._next("end", min(self._seconds or DEFAULT_GRACE, DEFAULT_GRACE))
        except TimeoutError:
            raise CheckFailed("the stream stayed open") from None
        require(more is None, "another reply followed")
        status = self._call.code()
        require(status == grpc.StatusCode.OK, f"the stream ended with {status.name}, not OK")

    def close(self) -> None:
        """End the stream and wait for the server, since it may allow only one at a time."""
        self._requests.put(None)
        with contextlib.suppress(grpc.RpcError, grpc.FutureTimeoutError, grpc.FutureCancelledError):
            self._call.exception(1 if self.ended else DEFAULT_GRACE)
        self._call.cancel()
        self.ended = True


def contract_from_handshake(handshake: Any, limit: int) -> EnvContract:
    """Read an env server's contract, or fail the check if a part of it is missing."""
    require(handshake.HasField("env_contract"), "the handshake has no env_contract")
    for side in ("observation_space", "action_space"):
        require(handshake.env_contract.spec.HasField(side), f"the contract has no {side}")
    alone = SUBSET_STEP in capabilities_of(handshake.base)
    return read_contract(handshake.env_contract, limit, lanes_alone=alone)


class ServedEnv:
    """A served env with the calls of a local `Env`, on a stream that forgives a server's slips."""

    def __init__(self, client: ProbeClient, handshake: Any, *, exact: bool) -> None:
        """With `exact`, it asks for values in the env's own dtypes, if the server can do that."""
        self.client, self.capabilities = client, capabilities_of(handshake.base)
        self.contract = contract_from_handshake(handshake, client.options.max_message_bytes)
        self.rows, self.ids = self.contract.num_envs, list[str]()
        self.stream: ProbeStream
        self._codecs = Codecs(self.contract, handshake.env_contract.spec)
        self._exact = exact and EXACT_VALUES in self.capabilities
        self._configured: ProbeStream | None = None

    def encode_action(self, action: Action, rows: int) -> Any:
        data = bytes(self._codecs.actions[rows].encode(action, self._exact))
        return spaces_pb.SpaceValue.FromString(data)

    def decode(self, reply: Any, rows: int) -> Start:
        """Return the observation and the info of a reply."""
        observation = self._codecs.observations[rows].decode(reply.observation.SerializeToString())
        return observation, read_map(reply.infos.SerializeToString())

    def reset(self, seed: int, options: ResetOptions) -> Start:
        self.stream = stream = self.client.join()
        if self._exact and self._configured is not stream:
            stream.ask("configure", extensions=[EXACT_VALUES])
            self._configured = stream
        self.ids = [str(uuid.uuid4()) for _ in range(self.rows)]
        request: dict[str, object] = {
            "seeds": range(seed, seed + self.rows),
            "episode_ids": self.ids,
        }
        if options is not None:
            data = bytes(meta_writer(exact=False).map(options))
            request["options"] = spaces_pb.MetaMap.FromString(data)
        return self.decode(stream.ask("reset", **request), self.rows)

    def step_reply(self, action: Action, lanes: tuple[int, ...] = ()) -> Any:
        """Step these lanes, or all, and return the reply with its observation still encoded."""
        ids = [self.ids[lane] for lane in lanes] or self.ids
        encode_action = self.encode_action(action, len(ids))
        reply = self.stream.ask("step", action=encode_action, episode_ids=ids, env_indices=lanes)
        for name in ("rewards", "terminated_mask", "truncated_mask"):
            size = len(getattr(reply, name))
            require(size == len(ids), f"{name} has {size} entries for {len(ids)} lane(s)")
        return reply

    def step(self, action: Action) -> Transition:
        reply = self.step_reply(action)
        observation, info = self.decode(reply, self.rows)
        masks = (reply.terminated_mask, reply.truncated_mask)
        columns = [np.array(reply.rewards), *(np.frombuffer(mask, np.uint8) != 0 for mask in masks)]
        reward, terminated, truncated = (c[0] if self.rows == 1 else c for c in columns)
        return observation, reward, terminated, truncated, info

    def render(self, lane: int = 0) -> Any:
        from PIL import Image

        reply = self.stream.ask("render", env_indices=[lane])
        if reply.HasField("exact"):
            return read_value(reply.exact.SerializeToString())
        if not reply.HasField("frame"):
            return None
        return np.array(Image.open(io.BytesIO(reply.frame), formats=["PNG"]))
