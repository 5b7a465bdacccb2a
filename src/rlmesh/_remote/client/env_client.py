"""The connection to a served env: connecting, reconnecting, and what its errors mean."""

from __future__ import annotations

import dataclasses
import io

import numpy as np

from rlmesh._core.codec import ValueCodec
from rlmesh._core.meta import read_map, read_value
from rlmesh._data.contract import EnvContract
from rlmesh._data.values import Info, Observation
from rlmesh._envs.validator import CONFORMANCE_KEY, as_sentence, validation_policy
from rlmesh._episode.ports import SHARED_ENV, Episode, ResetOptions, Start
from rlmesh._episode.resources import TaskResources
from rlmesh._remote.address import Address
from rlmesh._remote.client.connection import Connection
from rlmesh._remote.client.multiplexer import Reply
from rlmesh._remote.options import AHEAD_SECONDS, ConnectOptions, disabled_extensions
from rlmesh._remote.wire.messages import EnvResponse, Fields, ResetResponse, StepResponse
from rlmesh._remote.wire.schema import (
    ALIKE_LANES,
    ENV_SERVICE,
    EXACT_VALUES,
    STEP_AHEAD,
    SUBSET_STEP,
    VARIANTS,
    VIEW,
    env_pb,
)
from rlmesh._remote.wire.space_codec import projection_codecs, read_contract
from rlmesh._remote.wire.value_codec import Codecs, meta_writer
from rlmesh._remote.wire.variants import check_configured, read_variants
from rlmesh._rlmesh import (
    EnvironmentException,
    LostConnectionError,
    LostEpisodeError,
    ProtocolException,
    RequestTimeoutError,
    with_trace,
)
from rlmesh.adapters._projection import ObservationProjection
from rlmesh.params import Variant

_OFFERS = frozenset({EXACT_VALUES, STEP_AHEAD, VARIANTS, VIEW})
_ERRORS: dict[int, type[Exception]] = {
    env_pb.ENV_ERROR_CODE_TIMEOUT: RequestTimeoutError,
    env_pb.ENV_ERROR_CODE_CLOSED: LostEpisodeError,
    env_pb.ENV_ERROR_CODE_INVALID_ACTION: ValueError,
}
_CUT_OFF = object()  # in place of who reset a lane, once another lane has reconnected


class EnvClient:
    """The connection to an env server, which the ports of all its lanes share.

    A request names its lanes, or none to mean all. Values have a row for each lane, unless there is
    only one.
    """

    def __init__(self, address: Address, options: ConnectOptions) -> None:
        self.connection: Connection[EnvResponse] = Connection(address, options, ENV_SERVICE)
        self.contract: EnvContract
        self.closed = self._has_contract = False
        self.codecs: Codecs
        self.exact = self.steps_ahead = False
        """Whether the server has agreed to `x.exact_values.v1`, and to `x.step_ahead.v1`."""
        self.projection_codec: ValueCodec | None = None
        self._projection: ObservationProjection | None = None
        self._ready: dict[int, object] = {}  # for each lane that may step, who reset it
        self._report_to(TaskResources())

    @property
    def steps_lanes_alone(self) -> bool:
        """Whether each lane can be reset and stepped by itself."""
        return self.contract.num_envs == 1 or SUBSET_STEP in self.connection.capabilities

    @property
    def lanes_alike(self) -> bool:
        """Whether an episode is known to come out the same on any lane."""
        return self.contract.num_envs == 1 or ALIKE_LANES in self.connection.capabilities

    def _report_to(self, resources: TaskResources) -> None:
        self._advisories = resources.advisories
        self._meters = {op: resources.telemetry.meter(f"env.{op}") for op in ("reset", "step")}

    async def begin_session(self, resources: TaskResources) -> None:
        """Begin a session's use. It hears every advisory afresh, and keeps a server from idling."""
        self._report_to(resources)
        await (self._configure() if self.connection.joined and self.exact else self.join())

    async def connect(self, *, wait: bool = True) -> None:
        """Make the handshake and read the env's contract, which must not change on reconnecting."""
        connection = self.connection
        message = (await connection.handshake([EXACT_VALUES], wait=wait)).env_contract
        alone = SUBSET_STEP in connection.capabilities
        try:
            contract = read_contract(
                message, connection.options.max_message_bytes, lanes_alone=alone
            )
        except ValueError as error:
            connection.disconnect()
            kind = ValueError if "max_message_bytes" in str(error) else ProtocolException
            raise kind(f"cannot use the env at {connection.address}: {error}") from None
        if not self._has_contract:
            self.contract, self.codecs = contract, Codecs(contract, message.spec)
            self._all_lanes, self._has_contract = range(contract.num_envs), True
        elif changed := self.contract.differences(contract):
            connection.disconnect()
            raise ProtocolException(
                f"{connection.address} now serves another env: its {' and '.join(changed)} changed"
            )

    async def variants(self) -> list[Variant]:
        """The variants that the server offers, without their params. It builds no env for this."""
        self._check_open()
        # On a connection of its own, since making ours may build the variant that it names.
        server = dataclasses.replace(self.connection.address, variant=None)
        connection = Connection[EnvResponse](server, self.connection.options, ENV_SERVICE)
        try:
            await connection.handshake([])
            listing = await connection.send_handshake([VARIANTS], slow=True, list_variants=True)
        finally:
            connection.disconnect()
        return read_variants(server, listing)

    async def join(self) -> None:
        """Make sure of a live session, reconnecting if the last one was lost."""
        self._check_open()
        if not self.connection.joined:
            await self.connection.joining.run(self._join)

    async def _join(self) -> None:
        self._ready = dict.fromkeys(self._ready, _CUT_OFF)
        await self.connection.join(self.connect)
        await self._configure()

    async def _configure(self) -> None:
        address = self.connection.address
        request = {
            "selected_workflow_edition": self.connection.edition,
            "validation_policy": validation_policy(),
            "extensions": self.connection.capabilities & _OFFERS - disabled_extensions(),
            "view": self._projection and self._projection.text,
            "variant": address.variant,
        }
        try:
            response = (await self._request("configure", request)).configure
            check_configured(address, agreed := response.extensions)
        except BaseException:
            self.connection.disconnect()
            raise
        self.exact, self.steps_ahead = EXACT_VALUES in agreed, STEP_AHEAD in agreed
        if picked := response.picked_variant:
            self._advisories.warn(
                f"{address} has several variants and none was named, so its first, {picked!r}, is "
                f"played; choose one as {address}#ID, from the list that `rlmesh describe` prints"
            )

    async def use_projection(self, projection: ObservationProjection) -> bool:
        """Ask for observations cut down in this way. Returns whether the server can do that.

        Every lane asks. Requests are answered in order, so only the first need wait.
        """
        if VIEW not in self.connection.capabilities - disabled_extensions():
            return False
        if self._projection is not projection:
            self._projection, self.projection_codec = projection, projection_codecs(projection)[1]
            await (self._configure() if self.connection.joined else self.join())
        return True

    def _check_open(self) -> None:
        if self.closed:
            raise ConnectionError(f"the handle to {self.connection.address} is closed")

    async def _request(self, op: str, request: Fields) -> EnvResponse:
        """Send a request and wait for its response. If that is an error, raise it."""
        await (reply := self.connection.send(op, request))
        if (response := self.response_in(op, reply)).kind != op:
            raise self.error_in(op, response, [])
        return response

    def response_in(self, op: str, reply: Reply[EnvResponse]) -> EnvResponse:
        """The response of a reply that is done, once its timings and advisories are recorded."""
        response = self.connection.response_of(op, reply, self._meters.get(op))
        for advisory in response.advisories:
            self._advisories.warn(advisory, once=advisory.partition(": element")[0])
        return response

    def error_in(self, op: str, response: EnvResponse, lanes: list[int]) -> Exception:
        """The exception for an error response. Lanes or a connection that it spoilt are marked."""
        error = response.error
        if op == "step" and error.code != env_pb.ENV_ERROR_CODE_INVALID_ACTION:
            self._require_reset(lanes)
        if not error.is_recoverable:
            self.connection.disconnect()
        elif error.code == env_pb.ENV_ERROR_CODE_CLOSED:
            self.connection.mark_lost(error.message)
        kind = _ERRORS.get(error.code, EnvironmentException)
        return kind(
            with_trace(
                f"{op} failed on {self.connection.address}: {error.message}", error.debug_info
            )
        )

    def read(
        self, body: ResetResponse | StepResponse, codec: ValueCodec | None
    ) -> tuple[Observation, Info]:
        """Decode a reply's observation and info. Without a codec, the observation is None."""
        try:
            observation = codec and codec.decode(body.observation)
            info = read_map(body.infos)
        except ValueError as error:
            raise self.bad_reply(error) from None
        if not self.exact:
            for note in info.pop(CONFORMANCE_KEY, ()):
                self._advisories.warn(as_sentence(note))
        return observation, info

    def _require_reset(self, lanes: list[int]) -> None:
        for lane in lanes or self._all_lanes:
            self._ready.pop(lane, None)

    def bad_reply(self, fault: object) -> Exception:
        """The error for a reply that makes no sense. Every lane must then be reset."""
        self._ready.clear()
        return ProtocolException(f"{self.connection.address} sent a bad reply: {fault}")

    def _warn_lossy(self, key: str, what: str) -> None:
        self._advisories.warn(f"reset option {key!r} holds {what}, so it is sent as plain data")

    async def reset(
        self,
        lanes: list[int],
        ids: list[str],
        seeds: list[int | None],
        options: ResetOptions,
        owner: object,
        projected: Episode | None = None,
    ) -> Start:
        """Reset some lanes, which only `owner` may then step.

        `projected` is the episode, if its observations are to come through the projection.
        """
        await self.join()
        writer = meta_writer(exact=self.exact, lossy=self._warn_lossy)
        request: Fields = {
            "env_indices": lanes,
            "episode_ids": ids,
            "through_view": projected and True,
        }
        if all(seed is not None and seed < 2**63 for seed in seeds):
            request["seeds"] = seeds
        elif any(seed is not None for seed in seeds):
            if not self.exact:
                raise ValueError(
                    f"{self.connection.address} takes a seed below 2**63 for every lane or for "
                    f"none, got {seeds}"
                )
            request["exact_seeds"] = writer.value(seeds, "seeds")
        if options is not None:
            request["options"] = writer.map(options)
        self._require_reset(lanes)
        codec = self.projection_codec if projected else self.codecs.observations[len(ids)]
        result = self.read(body := (await self._request("reset", request)).reset, codec)
        if projected is not None:
            projected.start_digest = body.start_digest or None
        self._ready.update(dict.fromkeys(lanes or self._all_lanes, owner))
        return result

    def send_step(
        self, request: Fields, lane: int, owner: object, steps: int = 1
    ) -> Reply[EnvResponse]:
        """Send a request for up to `steps` steps, if `owner` was the last to reset `lane`."""
        multiplexer = self.connection.multiplexer
        if self._ready.get(lane) is not owner or multiplexer is None or multiplexer.failure:
            raise self._not_ready(lane)
        seconds = self.connection.options.request_timeout_seconds
        return self.connection.send(
            "step", request, seconds and seconds + AHEAD_SECONDS * (steps > 1)
        )

    def _not_ready(self, lane: int) -> Exception:
        """The error that says why a lane cannot step."""
        self._check_open()
        if self._ready.get(lane) is _CUT_OFF:
            return LostConnectionError(
                f"the episode went with the connection to {self.connection.address}; call reset()"
            )
        if self.connection.alive and lane in self._ready:
            return RuntimeError(SHARED_ENV)
        failure = self.connection.multiplexer and self.connection.multiplexer.failure
        if isinstance(failure, ConnectionError):
            return LostConnectionError(f"{failure}; call reset() to dial again")
        why = f" ({failure})" if failure else ""
        return (LostEpisodeError if self.connection.lost else EnvironmentException)(
            f"no episode is in progress on {self.connection.address}{why}; call reset() before "
            "step()"
        )

    async def render(self, lane: int = 0) -> object:
        await self.join()
        render = (await self._request("render", {"env_indices": [lane]})).render
        if render.exact is not None:
            return read_value(render.exact)
        if render.frame is None or render.format > env_pb.RENDER_FORMAT_PNG:
            return None
        from PIL import Image

        return np.atleast_3d(np.array(Image.open(io.BytesIO(render.frame), formats=["PNG"])))

    async def shutdown(self, reason: str) -> bool:
        self._check_open()
        return await self.connection.shutdown(reason)

    async def close(self) -> None:
        """Disconnect once the server has let go of the env, so the next client finds it free."""
        self.closed = True
        await self.connection.close_with("close", {})
