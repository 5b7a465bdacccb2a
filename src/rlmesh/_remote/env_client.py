"""The connection to a served env: dialling, dialling again, and what its errors mean."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from rlmesh._contract import EnvContract
from rlmesh._core.codec import ValueCodec
from rlmesh._core.meta import read_map, read_value
from rlmesh._remote.address import Address
from rlmesh._remote.conversation import Reply
from rlmesh._remote.dialer import Dialer
from rlmesh._remote.options import AHEAD_SECONDS, DialOptions, switched_off
from rlmesh._remote.schema import ALIKE_LANES, EXACT_VALUES, STEP_AHEAD, SUBSET_STEP, VIEW, env_pb
from rlmesh._remote.space_codec import read_contract, view_codecs
from rlmesh._remote.value_codec import Codecs, meta_writer
from rlmesh._rlmesh import (
    EnvironmentException,
    LostConnectionError,
    LostEpisodeError,
    ProtocolException,
    RequestTimeoutError,
    with_trace,
)
from rlmesh._run.auditor import CONFORMANCE_KEY, as_sentence, validation_policy
from rlmesh._run.ports import SHARED_ENV, Episode, Surroundings
from rlmesh.adapters._view import View

_OFFERS = frozenset({EXACT_VALUES, STEP_AHEAD, VIEW})
_ERRORS: dict[int, type[Exception]] = {
    env_pb.ENV_ERROR_CODE_TIMEOUT: RequestTimeoutError,
    env_pb.ENV_ERROR_CODE_CLOSED: LostEpisodeError,
    env_pb.ENV_ERROR_CODE_INVALID_ACTION: ValueError,
}
_CUT_OFF = object()  # in place of who reset a lane, once another lane has dialled again


class EnvClient:
    """Requests name their lanes, or none for all. Values have a row for each, unless it is one."""

    def __init__(self, address: Address, options: DialOptions) -> None:
        self.dialer = Dialer(address, options, "rlmesh.env.v1.EnvService", env_pb)
        self.contract: EnvContract
        self.closed = False
        self.codecs: Codecs
        self.exact = self.steps_ahead = False
        self.view_codec: ValueCodec | None = None
        self._view: View | None = None
        self._ready: dict[int, object] = {}  # for each lane that may step, who reset it
        self._report_to(Surroundings())

    @property
    def steps_lanes_alone(self) -> bool:
        return self.contract.num_envs == 1 or SUBSET_STEP in self.dialer.capabilities

    @property
    def lanes_alike(self) -> bool:
        return self.contract.num_envs == 1 or ALIKE_LANES in self.dialer.capabilities

    def _report_to(self, around: Surroundings) -> None:
        self._advisories = around.advisories
        self._meters = {op: around.telemetry.meter(f"env.{op}") for op in ("reset", "step")}

    async def attend(self, around: Surroundings) -> None:
        """Begin a session's use. It hears every advisory afresh, and keeps a server from idling."""
        self._report_to(around)
        await (self._configure() if self.dialer.joined and self.exact else self.join())

    async def connect(self, *, wait: bool = True) -> None:
        dialer = self.dialer
        message = (await dialer.handshake([EXACT_VALUES], wait=wait)).env_contract
        alone = SUBSET_STEP in dialer.capabilities
        try:
            contract = read_contract(message, dialer.options.max_message_bytes, lanes_alone=alone)
        except ValueError as error:
            dialer.hang_up()
            kind = ValueError if "max_message_bytes" in str(error) else ProtocolException
            raise kind(f"cannot use the env at {dialer.address}: {error}") from None
        if not hasattr(self, "codecs"):
            self.contract, self.codecs = contract, Codecs(contract, message.spec)
            self._all_lanes = range(contract.num_envs)
        elif changed := self.contract.differences(contract):
            dialer.hang_up()
            raise ProtocolException(
                f"{dialer.address} now serves another env: its {' and '.join(changed)} changed"
            )

    async def join(self) -> None:
        """Make sure of a live session, dialling again if the last one was lost."""
        self._check_open()
        if not self.dialer.joined:
            await self.dialer.joining.do(self._join)

    async def _join(self) -> None:
        self._ready = dict.fromkeys(self._ready, _CUT_OFF)
        await self.dialer.join(self.connect)
        await self._configure()

    async def _configure(self) -> None:
        request = {
            "selected_workflow_edition": self.dialer.edition,
            "validation_policy": validation_policy(),
            "extensions": self.dialer.capabilities & _OFFERS - switched_off(),
            "view": self._view and self._view.text,
        }
        try:
            agreed = (await self._ask("configure", request)).extensions
        except BaseException:
            self.dialer.hang_up()
            raise
        self.exact, self.steps_ahead = EXACT_VALUES in agreed, STEP_AHEAD in agreed

    async def use_view(self, view: View) -> bool:
        """Every lane asks. Requests are answered in order, so only the first need wait."""
        if VIEW not in self.dialer.capabilities - switched_off():
            return False
        if self._view is not view:
            self._view, self.view_codec = view, view_codecs(view)[1]
            await (self._configure() if self.dialer.joined else self.join())
        return True

    def _check_open(self) -> None:
        if self.closed:
            raise ConnectionError(f"the handle to {self.dialer.address} is closed")

    async def _ask(self, op: str, request: dict[str, Any]) -> Any:
        await (reply := self.dialer.post(op, request))
        if (response := self.response_in(op, reply)).kind != op:
            raise self.error_in(op, response, [])
        return getattr(response, op)

    def response_in(self, op: str, reply: Reply) -> Any:
        response = self.dialer.checked(op, reply, self._meters.get(op))
        for advisory in response.advisories:
            self._advisories.warn(advisory, once=advisory.partition(": element")[0])
        return response

    def error_in(self, op: str, response: Any, lanes: list[int]) -> Exception:
        error = response.error
        if op == "step" and error.code != env_pb.ENV_ERROR_CODE_INVALID_ACTION:
            self._unready(lanes)
        if not error.is_recoverable:
            self.dialer.hang_up()
        elif error.code == env_pb.ENV_ERROR_CODE_CLOSED:
            self.dialer.lose(error.message)
        kind = _ERRORS.get(error.code, EnvironmentException)
        return kind(
            with_trace(f"{op} failed on {self.dialer.address}: {error.message}", error.debug_info)
        )

    def read(self, body: Any, codec: ValueCodec | None) -> tuple[Any, dict[str, Any]]:
        """The observation, unless there is no codec for it, and the info."""
        try:
            observation = codec and codec.decode(body.observation)
            info = read_map(body.infos)
        except ValueError as error:
            raise self.bad_reply(error) from None
        if not self.exact:
            for note in info.pop(CONFORMANCE_KEY, ()):
                self._advisories.warn(as_sentence(note))
        return observation, info

    def _unready(self, lanes: list[int]) -> None:
        for lane in lanes or self._all_lanes:
            self._ready.pop(lane, None)

    def bad_reply(self, fault: object) -> Exception:
        self._ready.clear()
        return ProtocolException(f"{self.dialer.address} sent a bad reply: {fault}")

    def _note_lossy(self, key: str, what: str) -> None:
        self._advisories.warn(f"reset option {key!r} holds {what}, so it is sent as plain data")

    async def reset(
        self,
        lanes: list[int],
        ids: list[str],
        seeds: list[int | None],
        options: Any,
        driver: object,
        viewed: Episode | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """`viewed` is the episode, if its observations are to come through the view."""
        await self.join()
        writer = meta_writer(exact=self.exact, lossy=self._note_lossy)
        request: dict[str, Any] = {
            "env_indices": lanes,
            "episode_ids": ids,
            "through_view": viewed and True,
        }
        if all(seed is not None and seed < 2**63 for seed in seeds):
            request["seeds"] = seeds
        elif any(seed is not None for seed in seeds):
            if not self.exact:
                raise ValueError(
                    f"{self.dialer.address} takes a seed below 2**63 for every lane or for none, "
                    f"got {seeds}"
                )
            request["exact_seeds"] = writer.value(seeds, "seeds")
        if options is not None:
            request["options"] = writer.map(options)
        self._unready(lanes)
        codec = self.view_codec if viewed else self.codecs.observations[len(ids)]
        result = self.read(body := await self._ask("reset", request), codec)
        if viewed is not None:
            viewed.start_digest = body.start_digest or None
        self._ready.update(dict.fromkeys(lanes or self._all_lanes, driver))
        return result

    def post_step(
        self, request: dict[str, Any], lane: int, driver: object, steps: int = 1
    ) -> Reply:
        conversation = self.dialer.conversation
        if self._ready.get(lane) is not driver or conversation is None or conversation.failure:
            raise self._not_ready(lane)
        seconds = self.dialer.options.request_timeout_seconds
        return self.dialer.post("step", request, seconds and seconds + AHEAD_SECONDS * (steps > 1))

    def _not_ready(self, lane: int) -> Exception:
        self._check_open()
        if self._ready.get(lane) is _CUT_OFF:
            return LostConnectionError(
                f"the episode went with the connection to {self.dialer.address}; call reset()"
            )
        if self.dialer.alive and lane in self._ready:
            return RuntimeError(SHARED_ENV)
        failure = self.dialer.conversation and self.dialer.conversation.failure
        if isinstance(failure, ConnectionError):
            return LostConnectionError(f"{failure}; call reset() to dial again")
        why = f" ({failure})" if failure else ""
        return (LostEpisodeError if self.dialer.lost else EnvironmentException)(
            f"no episode is in progress on {self.dialer.address}{why}; call reset() before step()"
        )

    async def render(self, lane: int = 0) -> Any:
        await self.join()
        render = await self._ask("render", {"env_indices": [lane]})
        if render.exact is not None:
            return read_value(render.exact)
        if render.frame is None or render.format > env_pb.RENDER_FORMAT_PNG:
            return None
        from PIL import Image

        return np.atleast_3d(np.array(Image.open(io.BytesIO(render.frame), formats=["PNG"])))

    async def shutdown(self, reason: str) -> bool:
        self._check_open()
        return await self.dialer.shutdown(reason)

    async def close(self) -> None:
        """Waits for the server to let go of the env, so that the next client finds it free."""
        self.closed = True
        await self.dialer.leave("close", {})
