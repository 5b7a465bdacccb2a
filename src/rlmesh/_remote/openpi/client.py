"""Connections to a policy that is served over openpi's protocol.

The protocol has no reset, so each episode has a connection of its own. All live on one background
loop, since a session's calls may come from any loop or from none.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import ssl
import time
from collections.abc import Awaitable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from rlmesh._data.contract import EnvContract
from rlmesh._data.values import (
    Action,
    Observation,
    Payload,
    signature,
    snapshot,
    space_leaves,
    value_leaves,
)
from rlmesh._episode.ports import Episode
from rlmesh._episode.resources import Capacity
from rlmesh._identity.provenance import Provenance, differences, plain, refuse_changed_server
from rlmesh._models.adapting import AdaptingPort, BoundSpec
from rlmesh._models.core import Spec
from rlmesh._models.episode_lock import turn_taking_advice
from rlmesh._models.episode_state import EpisodeState
from rlmesh._models.rows import split_chunk
from rlmesh._remote.address import WebAddress
from rlmesh._remote.openpi.codec import (
    PROVENANCE_KEY,
    SEED_HEADER,
    TURNS_KEY,
    pack,
    unpack,
    websockets,
)
from rlmesh._remote.options import SLOW_SECONDS, ConnectOptions, too_large
from rlmesh._rlmesh import (
    LostConnectionError,
    PlayAgain,
    ProtocolException,
    RequestTimeoutError,
    add_note,
    with_trace,
)
from rlmesh._runtime.asyncio_bridge import on_background_loop
from rlmesh._runtime.driver import Driver
from rlmesh._secrets import redact
from rlmesh.adapters import ModelSpec

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

T = TypeVar("T")
_log = logging.getLogger("rlmesh")
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("The above exception was the direct cause", "During handling of the above exception")
_NAME = "the openpi policy"


def _exception_line(text: str) -> str:
    """The line of a traceback that names the last exception. Notes and more lines may follow it."""
    lines = text.splitlines() or [""]
    last = max((i for i, line in enumerate(lines) if line.startswith(_CHAINED)), default=0)
    start = next((i for i in range(last, len(lines)) if lines[i].endswith(_TRACEBACK)), -1)
    body = (line.removeprefix("  | ") for line in lines[start + 1 :])  # a group's has a margin
    return next((line for line in body if line[:1].strip()), lines[-1])


class OpenpiClient:
    """The connections of one session to an openpi server, by episode id."""

    def __init__(self, address: WebAddress, options: ConnectOptions) -> None:
        self.provenance: Provenance | None = None
        self.takes_turns = False
        """Whether the server says that episodes must take turns on its model."""
        self.identity_is_fixed = False
        """Whether a server that comes back with other metadata is refused."""
        self._url, self._options = str(address), options
        self._address = redact(self._url)  # for messages
        self.advice = turn_taking_advice(f"the model at {self._address}")
        self._first_metadata: list[Mapping[Any, Any]] = []
        self._connections: dict[str, ClientConnection] = {}
        self._settings: dict[str, Any] = {
            "compression": None,
            "max_size": options.max_message_bytes,
            "ping_interval": None,  # a server that is busy with an inference does not answer
            "open_timeout": None,
            "close_timeout": 0.2,
            "proxy": None if address.server.is_local or options.skip_proxy else True,
        }
        if address.server.tls:
            self._settings["ssl"] = ssl.create_default_context(cafile=options.tls_ca)

    async def _with_timeout(self, work: Coroutine[Any, Any, T], what: str) -> T:
        """Await `what` from the server, with our own errors for a timeout or a closed socket."""
        seconds = self._options.request_timeout_seconds
        message = "still waiting for %s from %s after %d s"
        slow = asyncio.get_running_loop().call_later(
            SLOW_SECONDS, _log.warning, message, what, self._address, SLOW_SECONDS
        )
        try:
            return await asyncio.wait_for(work, seconds)
        except asyncio.TimeoutError:
            raise RequestTimeoutError(
                f"{self._address} did not send {what} within {seconds:g} s; to wait longer, raise "
                "request_timeout_seconds"
            ) from None
        except websockets.ConnectionClosed as error:
            if error.sent and error.sent.code == websockets.CloseCode.MESSAGE_TOO_BIG:
                raise ValueError(
                    f"{self._address} sent too much; raise max_message_bytes"
                ) from None
            raise LostConnectionError(f"lost the connection to {self._address}: {error}") from None
        finally:
            slow.cancel()

    async def _connect(self, seed: int | None) -> ClientConnection:
        """Open a websocket, trying again until the connect timeout."""
        options, headers = self._options, {} if seed is None else {SEED_HEADER: str(seed)}
        if options.token:
            headers["Authorization"] = f"Api-Key {options.token}"
        deadline = time.monotonic() + (options.connect_timeout_seconds or float("inf"))
        while True:
            try:
                return await websockets.connect(
                    self._url, additional_headers=headers, **self._settings
                )
            except (websockets.InvalidStatus, ssl.SSLError) as error:
                raise LostConnectionError(
                    f"{self._address} refused the connection: {error}"
                ) from None
            except (OSError, websockets.InvalidHandshake) as error:
                if time.monotonic() > deadline:
                    raise LostConnectionError(
                        f"could not connect to {self._address} within "
                        f"{options.connect_timeout_seconds:g} s; is an openpi server running "
                        f"there? ({error})"
                    ) from None
                await asyncio.sleep(0.1)

    async def _receive(self, connection: ClientConnection) -> Mapping[Any, Any]:
        """The next message. A text frame is the server's traceback, and is raised."""
        if isinstance(data := await connection.recv(), str):
            cause = _exception_line(text := redact(data).strip())
            kind = PlayAgain if f".{PlayAgain.__name__}: " in cause else RuntimeError  # from ours
            raise kind(
                with_trace(f"model error: {cause} ({self._address})", text * (text != cause))
            )
        try:
            if not isinstance(message := unpack(data), Mapping):
                raise ValueError("it is not a map")
        except ValueError as error:
            raise ProtocolException(f"{self._address} sent a bad reply: {error}") from None
        return message

    async def _open(self, episode: str, seed: int | None) -> None:
        """Connect for an episode, and learn what the server is from the metadata that it sends."""
        self._connections[episode] = connection = await self._connect(seed)
        metadata = await self._receive(connection)
        facts, self.takes_turns = metadata.get(PROVENANCE_KEY), bool(metadata.get(TURNS_KEY))
        self._first_metadata = [*self._first_metadata, metadata][:2]
        # What differs between the first two, such as a time or a count, says nothing of the model.
        first, second = (plain(self._first_metadata[i], stamps=False) for i in (0, -1))
        fleeting = {name.split(".")[0] for name, *_ in differences(first, second)}
        metadata = {key: item for key, item in metadata.items() if key not in fleeting}
        found = Provenance({"name": "openpi", "metadata": plain(metadata, stamps=False)}, {})
        with contextlib.suppress(TypeError, KeyError, ValueError):
            found = Provenance(dict(facts["identity"]), dict(facts["fingerprint"]))  # type: ignore[index]
        if self.identity_is_fixed and self.provenance is not None:
            refuse_changed_server(self._address, self.provenance.identity, found.identity)
        self.provenance = found

    async def _infer(self, episode: str, seed: int | None, request: bytes) -> Any:
        try:
            if episode not in self._connections:
                await self._with_timeout(self._open(episode, seed), "its metadata")
            connection = self._connections[episode]

            async def exchange() -> Mapping[Any, Any]:
                await connection.send(request)
                return await self._receive(connection)

            result = await self._with_timeout(exchange(), "actions")
        except BaseException:
            self._abort(episode)  # so that a late reply never answers a later request
            raise
        if "actions" not in result:
            raise ProtocolException(f"{self._address} sent no `actions`, only {list(result)[:20]}")
        return result["actions"]

    def _abort(self, episode: str) -> None:
        if connection := self._connections.pop(episode, None):
            connection.transport.abort()

    async def _close(self, episode: str) -> None:
        if connection := self._connections.pop(episode, None):
            await connection.close()

    async def _probe(self) -> None:
        name = f"probe {id(asyncio.current_task())}"
        try:
            await self._with_timeout(self._open(name, None), "its metadata")
        finally:
            await self._close(name)

    def infer(
        self, episode: str, seed: int | None, observation: Payload
    ) -> Coroutine[Any, Any, Any]:
        """Pack an observation now. Returns a coroutine that sends it, and gives the `actions`."""
        if len(request := pack(observation)) > (limit := self._options.max_message_bytes):
            raise too_large("the observation", len(request), limit)
        return on_background_loop(self._infer(episode, seed, request))

    async def end_episode(self, episode: str) -> None:
        await on_background_loop(self._close(episode))

    async def probe(self) -> None:
        """Make sure that the server is there, and learn what it is."""
        await on_background_loop(self._probe())


def check_no_tuples(spec: Spec, contract: EnvContract) -> None:
    """Refuse values that would arrive as something else, since msgpack has no tuples."""
    if isinstance(spec, ModelSpec):
        paths = [path for path, _ in value_leaves(spec.input)]
    else:
        sides = contract.observation_space, contract.action_space
        paths = [path for space in sides for path, _ in space_leaves(space)]
    if any(isinstance(key, int) for path in paths for key in path):
        raise ValueError(
            "openpi's protocol cannot tell a tuple from an array; use dicts, or a spec"
        )


class OpenpiPort(AdaptingPort):
    """Adapts each observation here, sends it, and plays the start of the chunk that comes back."""

    batches = True  # the server may, for all that we know

    def __init__(
        self,
        client: OpenpiClient,
        spec: BoundSpec,
        horizon: int,
        capacity: Capacity,
        driver: Driver,
    ) -> None:
        super().__init__(spec)
        self.capacity, self.has_seen_chunks = capacity, False
        self._client, self._horizon, self._driver = client, horizon, driver
        shape = getattr(spec.contract.action_space, "shape", None)
        self._action_axes = 1 if spec.adapter else None if shape is None else len(shape)

    async def reconnect(self) -> None:
        await self._driver.launch(self._client.probe())

    async def begin_episode(self, episode: Episode) -> None:
        self._state = EpisodeState(episode, self._spec.adapter_for(episode))

    async def infer(self, observation: Observation) -> list[Action]:
        payload = self._payload_for(self._state, observation)
        return await self._driver.launch(self._ask(self._state.episode, payload))

    async def infer_ahead(self, observation: Observation, *, seen: bool) -> Awaitable[list[Action]]:
        if not seen:
            self._payload_for(self._state, observation)
        return self._driver.launch(self._ask(self._state.episode, self._state.payload))

    async def _ask(self, episode: Episode, payload: Payload) -> list[Action]:
        try:
            chunk = await self._client.infer(episode.id, episode.seed, payload)
        except Exception as error:
            add_note(error, f"{_NAME} was given {signature(payload)}")
            raise
        if self._action_axes is not None:
            chunk = np.asarray(chunk)
            chunk = chunk[None] if chunk.ndim == self._action_axes else chunk  # a single action
        self.has_seen_chunks |= any(np.shape(x)[:1] > (1,) for _, x in value_leaves(chunk))
        return split_chunk(snapshot(chunk), _NAME, tuple_is_tree=False)[: self._horizon]

    async def end_episode(self) -> None:
        await self._driver.launch(self._client.end_episode(self._state.episode.id))
