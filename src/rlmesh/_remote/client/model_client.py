"""A served model: the connection, and one port on it for each lane."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Generator

from rlmesh._core.meta import MetaWriter
from rlmesh._data.contract import EnvContract
from rlmesh._data.values import Action, Observation
from rlmesh._episode.frames import Reads
from rlmesh._episode.ports import Episode, ModelPort
from rlmesh._episode.resources import Capacity, TaskResources
from rlmesh._models.episode_lock import turn_taking_advice
from rlmesh._remote.address import Address
from rlmesh._remote.client.connection import Connection
from rlmesh._remote.client.multiplexer import Reply
from rlmesh._remote.options import ConnectOptions, disabled_extensions
from rlmesh._remote.wire.frames import read_reads
from rlmesh._remote.wire.messages import Fields, ModelError, ModelResponse, ResolveAdapterResponse
from rlmesh._remote.wire.schema import (
    EXACT_VALUES,
    HISTORY,
    MODEL_SERVICE,
    MODEL_SESSION,
    VIEW,
    model_pb,
)
from rlmesh._remote.wire.space_codec import check_size, projection_codecs, write_contract
from rlmesh._remote.wire.value_codec import Codecs, meta_writer
from rlmesh._rlmesh import (
    LostConnectionError,
    LostEpisodeError,
    PlayAgain,
    ProtocolException,
    with_trace,
)
from rlmesh.adapters import AdapterResolutionError
from rlmesh.adapters._projection import ObservationProjection

_OFFERS = frozenset({EXACT_VALUES, MODEL_SESSION, VIEW})


def _error_message(error: ModelError, address: Address) -> str:
    cause = error.message.removeprefix("model error: ")
    return with_trace(f"model error: {cause} ({address})", error.debug_info)


class ModelClient:
    """The connection to a model server for one env, which the ports of all its lanes share."""

    # `bind` sets these, by what the server says of its model for this env.
    resolution: ResolveAdapterResponse
    horizon: int
    predicts_chunks: bool
    exact: bool
    """Whether the server has agreed to `x.exact_values.v1`."""
    has_model_session: bool
    """Whether the server has agreed to `x.model_session.v1`, as rlmesh's own do."""
    codecs: Codecs
    infos: MetaWriter
    projection: ObservationProjection | None
    reads: Reads | None

    def __init__(self, address: Address, options: ConnectOptions) -> None:
        self.connection: Connection[ModelResponse] = Connection(address, options, MODEL_SERVICE)
        self.advice = turn_taking_advice(f"the model at {address}")
        self._resolved = False
        self.capacity = Capacity(advice=self.advice)
        self.takes_turns, self._max_at_once = False, math.inf

    async def connect(self, *, wait: bool = True) -> None:
        await self.connection.handshake(_OFFERS, wait=wait)

    async def bind(
        self,
        contract: EnvContract,
        horizon: int | None,
        instruction: str | None,
        resources: TaskResources,
    ) -> None:
        """Connect, and have the server resolve its adapter for this env."""
        self._contract, self._asked_horizon, self._instruction = contract, horizon, instruction
        self.meter = resources.telemetry.meter("model.predict")
        self._advisories = resources.advisories
        await self.join()

    async def join(self) -> None:
        """Make sure of a live session, reconnecting if the last one was lost."""
        if not self.connection.joined:
            await self.connection.joining.run(self._join)

    async def _join(self) -> None:
        await self.connection.join(self.connect)
        try:
            await self._resolve()
        except BaseException:
            self.connection.disconnect()
            raise

    async def _resolve(self) -> None:
        """Send the env's spec, and set up codecs and limits by the server's answer."""
        connection = self.connection
        if self._instruction is not None and MODEL_SESSION not in connection.capabilities:
            raise ValueError(
                f"instruction= cannot reach {connection.address}, which has no way to take it"
            )
        spec = write_contract(self._contract, exact=EXACT_VALUES in connection.capabilities).spec
        check_size(spec, 1, connection.options.max_message_bytes)
        request = {
            "env_spec": spec.SerializeToString(),
            "selected_workflow_edition": connection.edition,
            "execution_horizon": self._asked_horizon
            or int(MODEL_SESSION not in connection.capabilities),
            "delivers_history": HISTORY in connection.capabilities,
            "extensions": connection.capabilities & _OFFERS - disabled_extensions(),
            "instruction": self._instruction,
        }
        response = await connection.request("resolve_adapter", request)
        if (error := response.error) is not None:
            # A server that is not ours does not say which of its failures are of resolution.
            crashed = error.debug_info and MODEL_SESSION in connection.capabilities
            kind = RuntimeError if crashed else AdapterResolutionError
            raise kind(_error_message(error, connection.address))
        resolution, before = response.resolve_adapter, self.resolution if self._resolved else None
        if before and (before.description, before.view) != (
            resolution.description,
            resolution.view,
        ):
            raise ProtocolException(f"{connection.address} now serves a model with another spec")
        self.predicts_chunks = bool(resolution.predicts_chunks or resolution.native_chunk)
        self.resolution, self._resolved = resolution, True
        self.horizon = resolution.execution_horizon or self._asked_horizon or 1
        if resolution.unproven and not before:
            self.capacity.resize(1, provisional=True)
        else:
            self.set_limit(resolution.max_episodes)
        self.exact = EXACT_VALUES in resolution.extensions
        self.has_model_session = MODEL_SESSION in resolution.extensions
        self.codecs = Codecs(self._contract, spec)
        self.reads = read_reads(resolution.reads) if resolution.reads else None
        self.projection = (
            ObservationProjection(self._contract, resolution.view) if resolution.view else None
        )
        if self.projection is not None:
            self.codecs.observations = projection_codecs(self.projection)
        self.infos = meta_writer(exact=self.exact, lossy=self._warn_lossy)
        for note in resolution.advisories:
            self._advisories.report(note.severity, note.message)

    def set_limit(self, max_episodes: int) -> None:
        """Open no more episodes at once than the server allows. 0 is no limit."""
        self.takes_turns = max_episodes > 0
        self.capacity.resize(min(max_episodes, self._max_at_once) or math.inf)

    def limit_to_one(self) -> None:
        """If episodes take turns on the model, open only one at a time.

        This is for lanes that step together, where one that waited for its turn would stop the
        others.
        """
        self._max_at_once = 1
        if self.takes_turns:
            self.capacity.resize(1)

    def _warn_lossy(self, key: str, what: str) -> None:
        self._advisories.warn(f"info[{key!r}] holds {what}, so the model gets it as plain data")

    def raise_if_error(self, response: ModelResponse, op: str) -> None:
        """Raise the error in a response to `op`, and act on what it says of the server."""
        if response.kind != op:
            error = response.error
            kind: type[RuntimeError] = PlayAgain if error.play_again else RuntimeError
            if error.one_at_a_time:
                self.takes_turns = True
                self.limit_to_one()
            if error.code == model_pb.MODEL_ERROR_CODE_CLOSED:
                kind = LostEpisodeError
                self.connection.mark_lost(error.message)
            raise kind(_error_message(error, self.connection.address))

    async def close(self) -> None:
        await self.connection.close_with("release_adapter", {})


class _Prediction:
    """The actions of one prediction, which may be awaited later than it was asked for."""

    def __init__(self, client: ModelClient, reply: Reply[ModelResponse], episode: Episode) -> None:
        self._client, self._reply, self._episode = client, reply, episode
        self._asked = time.perf_counter_ns()

    def __await__(self) -> Generator[Reply[ModelResponse], None, list[Action]]:
        client = self._client
        yield self._reply
        response = client.connection.response_of("predict", self._reply, client.meter)
        client.raise_if_error(response, "predict")
        body = response.predict
        if client.capacity.provisional or (body.max_episodes and not client.takes_turns):
            client.set_limit(body.max_episodes)
        if self._episode.worked is not None:
            self._episode.add_work((response.user_ns or time.perf_counter_ns() - self._asked) / 1e9)
        client.predicts_chunks |= len(packed := body.actions) > 1
        try:
            if not packed:
                raise ValueError("it holds no action")
            return [client.codecs.actions[1].decode(one) for one in packed[: client.horizon]]
        except ValueError as error:
            raise ProtocolException(
                f"{client.connection.address} sent a bad reply: {error}"
            ) from None


class ServedModelPort(ModelPort):
    """One lane's use of a model server, which runs the adapter."""

    def __init__(self, client: ModelClient) -> None:
        self._client = client
        self.capacity, self.batches = (
            client.capacity,
            client.resolution.batches or not client.has_model_session,
        )
        self.sees_every_step = client.resolution.history is not None
        if (
            client.has_model_session
            and client.resolution.chunked
            and client.resolution.native_chunk
        ):
            self.chunk_length = client.horizon

    @property
    def reads(self) -> Reads:
        return self._client.reads or super().reads

    @property
    def projection(self) -> ObservationProjection | None:
        return self._client.projection

    async def reconnect(self) -> None:
        await self._client.join()

    async def begin_episode(self, episode: Episode) -> None:
        client = self._client
        await client.join()
        if episode.prefetches and client.resolution.history and not client.has_model_session:
            raise ValueError(
                f"{client.connection.address} stacks frames, and cannot be asked early"
            )
        self._episode, self._step, self._history = episode, 0, list[Fields]()
        self._ending: Reply[ModelResponse] | None = None
        self._multiplexer = client.connection.multiplexer
        self._row: Fields = {"episode_id": episode.id, "seed": episode.seed}
        if episode.seed is not None and episode.seed >= 2**63:
            if not client.has_model_session:
                raise ValueError(f"{client.connection.address} takes seeds below 2**63 only")
            self._row |= {"seed": episode.seed - 2**64, "unsigned_seed": True}

    def _frame(self, observation: Observation) -> Fields:
        """Encode the next step's observation, as the fields of a request or of its history."""
        if self._client.projection is not None and not self._episode.projected:
            observation = self._client.projection(observation)
        packed = self._client.codecs.observations[1].encode(observation, self._client.exact)
        self._step += 1
        return {"observation": packed, "episode_info": [self._row], "step": self._step - 1}

    def _send_predict(self, observation: Observation) -> Reply[ModelResponse]:
        client = self._client
        if client.connection.multiplexer is not self._multiplexer:  # another lane has reconnected
            raise LostConnectionError(
                f"the episode went with the connection to {client.connection.address}; call reset()"
            )
        request = self._frame(observation)
        if client.resolution.wants_info:
            request["episode_info"] = [self._row | {"info": client.infos.map(self._episode.info)}]
        if not (client.has_model_session or client.resolution.history):
            del request["step"]
        request["history"], self._history = self._history, []
        request["prefetches"] = self._episode.prefetches or None
        return client.connection.send("predict", request)

    async def infer(self, observation: Observation) -> list[Action]:
        return await _Prediction(self._client, self._send_predict(observation), self._episode)

    async def infer_ahead(self, observation: Observation, *, seen: bool) -> Awaitable[list[Action]]:
        self._step -= seen
        (reply := self._send_predict(observation)).start()
        return _Prediction(self._client, reply, self._episode)

    def observe(self, observation: Observation) -> None:
        if self._client.resolution.history is None:
            self._step += 1
            return
        frame = self._frame(observation)
        # Copied now, as the env may write its next observation over this one.
        self._history.append(frame | {"observation": frame["observation"].copied()})

    def episode_done(self) -> None:
        if self._client.takes_turns and self._client.connection.alive:
            self._ending = self._send_end()
            self._ending.start()

    def _send_end(self) -> Reply[ModelResponse]:
        return self._client.connection.send("reset_adapter", {"episode_ids": [self._episode.id]})

    async def end_episode(self) -> None:
        client = self._client
        # Else the server has dropped the episode with the stream.
        if client.connection.alive and client.connection.multiplexer is self._multiplexer:
            await (reply := self._ending or self._send_end())
            client.raise_if_error(
                client.connection.response_of("reset_adapter", reply), "reset_adapter"
            )
