"""The model service. Each request is a coroutine in one scheduler, on the model's own thread."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from google.protobuf.message import DecodeError

from rlmesh._data.arguments import MAX_HORIZON
from rlmesh._data.contract import EDITIONS, EnvContract
from rlmesh._identity.provenance import Reporter
from rlmesh._identity.tree import Content
from rlmesh._models.binding import ModelBinding
from rlmesh._remote.server.model_handler import PredictHandler
from rlmesh._remote.server.session import Hosted, JoinSession, RequestError
from rlmesh._remote.transport import same_host
from rlmesh._remote.transport.streams import Pollable, ServerEnd
from rlmesh._remote.wire.frames import write_reads
from rlmesh._remote.wire.messages import (
    Data,
    Fields,
    GroupedPredictRequest,
    JoinRequest,
    PredictRequest,
    ReleaseAdapterRequest,
    ResetAdapterRequest,
    ResolveAdapterRequest,
)
from rlmesh._remote.wire.schema import (
    CONCURRENT_PREDICT,
    EXACT_VALUES,
    HISTORY,
    MODEL_SERVICE,
    MODEL_SESSION,
    VIEW,
    core_pb,
)
from rlmesh._remote.wire.space_codec import read_contract
from rlmesh._rlmesh import PlayAgain
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.future import Future, is_failure
from rlmesh._runtime.owner_thread import OwnerThread
from rlmesh._runtime.poller import Poller
from rlmesh._runtime.scheduler import Scheduler, gather
from rlmesh.adapters._projection import write_images

Bind = Callable[[EnvContract, int | None, str | None], ModelBinding]
"""Binds the model to an env, with an execution horizon and an instruction."""
_log = logging.getLogger("rlmesh")
_CAPABILITIES = (EXACT_VALUES, MODEL_SESSION, VIEW, HISTORY, CONCURRENT_PREDICT)
_PREDICTIONS = frozenset({"predict", "grouped_predict"})
_MAX_IN_FLIGHT = _MAX_ENVS = 4096  # for each stream


class EpisodeHolder(Protocol):
    """A session of either protocol, whose episodes must end before the model is closed."""

    async def end_episodes(self) -> None:
        """End its episodes, and take it out of the service's `sessions`."""


class ModelService:
    """Runs the scheduler in which all the sessions of one model server make their predictions."""

    schema = MODEL_SERVICE

    def __init__(
        self,
        bind: Bind,
        replicas: int,
        close_model: Callable[[], None],
        driver: Driver,
        thread: OwnerThread,
        max_message_bytes: int,
        provenance: Reporter,
        content: Callable[[], Content],
    ) -> None:
        self._hosted = Hosted(_CAPABILITIES, provenance, content)
        self.bind, self.max_message_bytes = bind, max_message_bytes
        self.load = [0] * replicas
        """How many episodes are open on each replica."""
        self.poller = Poller() if same_host.is_enabled() else None
        self.scheduler, self.sessions = Scheduler(self.poller), set[EpisodeHolder]()
        self._close_model, self._driver, self._thread = close_model, driver, thread
        self._stop = Future[None]()

    def start(self) -> None:
        self.scheduler.spawn(self._until_stopped())
        self._driver.submit(self._thread, lambda: self._driver.run(self.scheduler.run()))

    async def _until_stopped(self) -> None:
        """Keep the scheduler running while it has no request, and at last end every episode."""
        await self._stop
        for session in self.sessions.copy():
            await session.end_episodes()

    def extend_handshake(self, request: object, response: object, stream: object) -> Hosted:
        return self._hosted

    def open_session(self, stream: ServerEnd, stopping: threading.Event) -> ModelSession:
        return ModelSession(self, stream, stopping)

    def close(self, seconds: float) -> None:
        self._stop.finish()
        call = self._thread.submit(self._close_model)
        self._thread.stop()
        if call.join(seconds):
            call.result()
        else:
            _log.warning("the model did not close within %g s", seconds)


class ModelSession(JoinSession[JoinRequest]):
    """One client's stream to a model server.

    Its handlers are its own, so that no other client can touch its episodes. Each kind of request
    has a method, named `_` and the kind, which takes its arm and gives the response's.
    """

    def __init__(self, service: ModelService, stream: ServerEnd, stopping: threading.Event) -> None:
        limit = service.max_message_bytes
        super().__init__(MODEL_SERVICE, stream, stopping, limit, malformed="INVALID_REQUEST")
        self._service = service
        self._handlers: dict[str, PredictHandler] = {}
        self._ended = threading.Event()

    def run(self) -> None:
        service, stream = self._service, self.stream
        service.sessions.add(self)
        try:
            if (link := stream.pollable) is not None and (poller := service.poller) is not None:
                poller.add_reader(link.socket, partial(self._read_link, link, poller))
                self._ended.wait()
            else:
                while self._dispatch(stream.receive()):
                    pass
            while self.in_flight and not stream.has_ended():
                time.sleep(0.005)
        finally:
            if not self._stopping.is_set():
                service.scheduler.spawn(self.end_episodes())
        while self.in_flight and not self._stopping.wait(0.05):  # it counts as stuck meanwhile
            pass

    def _read_link(self, link: Pollable, poller: Poller) -> None:
        """On the scheduler's thread, dispatch the requests that have come."""
        for _ in range(_MAX_IN_FLIGHT):
            if (data := link.receive(False)) is False:
                return
            if not self._dispatch(data):
                poller.remove_reader(link.socket)
                self._ended.set()
                return

    def _dispatch(self, data: Data | None) -> bool:
        """Give a request to the scheduler. Returns whether more may follow."""
        if data is None:
            return False
        if (request := self._decode(data)) is None:
            return True
        if len(self.in_flight) >= _MAX_IN_FLIGHT:
            busy = RequestError("BUSY", f"a stream may have {_MAX_IN_FLIGHT} requests in flight")
            self.stream.send(self._encode_error(request.request_id, busy))
            return True
        self.in_flight.add(request)
        self._service.scheduler.spawn(self._answer(request))
        return request.kind != "close"

    async def end_episodes(self) -> None:
        self._service.sessions.discard(self)
        self._ended.set()
        while self._handlers:
            try:
                await self._handlers.popitem()[1].end_episodes()
            except Exception:
                _log.exception("ending an episode failed")

    async def _answer(self, request: JoinRequest) -> None:
        kind = request.kind
        times: list[int] = []
        try:
            if kind is None or (kind in _PREDICTIONS and self._stopping.is_set()):
                raise self._refusal(request)
            body = await getattr(self, f"_{kind}")(getattr(request, kind), times)
            response = self._encode_reply(request, {kind: body}, times)
        except BaseException as error:
            if not is_failure(error):
                raise
            response = self._encode_error(request.request_id, error)
            if len(response) > self._limit:
                error = self._reply_too_large(kind, len(response))
                response = self._encode_error(request.request_id, error)
        self.stream.send(response)
        self.in_flight.discard(request)

    def _reply_too_large(self, kind: str | None, size: int) -> RequestError:
        return super()._reply_too_large(None, size)  # this service's message does not name the kind

    def _error_fields(self, error: BaseException) -> Fields:
        if not isinstance(error, PlayAgain):
            return super()._error_fields(error)
        advice = {"play_again": True, "one_at_a_time": error.one_at_a_time}
        return super()._error_fields(RequestError("BUSY", error)) | advice

    async def _resolve_adapter(self, request: ResolveAdapterRequest, times: list[int]) -> Fields:
        service, env_id = self._service, _env_id(request)
        if not env_id or request.selected_workflow_edition not in ("", *EDITIONS):
            raise RequestError(
                "INVALID_REQUEST", f"send an env_id, and an edition among {EDITIONS}"
            )
        if request.execution_horizon > MAX_HORIZON or len(self._handlers) >= _MAX_ENVS:
            limits = f"a horizon of {MAX_HORIZON}, and {_MAX_ENVS} envs on one stream"
            raise RequestError("INVALID_REQUEST", f"the limits are {limits}")
        try:
            message = core_pb.EnvContract()
            message.spec.ParseFromString(bytes(request.env_spec or b""))
            contract = read_contract(message, self._limit, lanes_alone=True)
            horizon = request.execution_horizon or (
                None if MODEL_SESSION in request.extensions else 1
            )
            binding = service.bind(contract, horizon, request.instruction)
            handler = PredictHandler(binding, message.spec, request, service.load)
        except (ValueError, DecodeError) as error:
            raise RequestError("INTERNAL", error) from None
        replaced, self._handlers[env_id] = self._handlers.get(env_id), handler
        if replaced is not None:
            await replaced.end_episodes()
        has_session = MODEL_SESSION in handler.extensions
        session = {
            "execution_horizon": binding.horizon,
            "predicts_chunks": binding.predicts_chunks,
            "batches": binding.batches,
            "unproven": binding.unproven,
            "reads": write_reads(binding.spec.reads) if contract.skips_frames else None,
        }
        return (session if has_session else {}) | {
            "native_chunk": binding.native_chunk,
            "history": {"keys": handler.history_keys} if handler.takes_history else None,
            "extensions": handler.extensions,
            "advisories": [
                {"severity": kind, "message": text} for kind, text in binding.spec.notes
            ],
            "view": handler.projection and handler.projection.text,
            "chunked": binding.chunked,
            "wants_info": binding.takes_context and has_session,
            "max_episodes": handler.max_episodes,
            "description": binding.spec.describe(),
            "images": write_images(binding.spec.images) if has_session else "",
        }

    async def _predict(self, request: PredictRequest, times: list[int]) -> Fields:
        if (handler := self._handlers.get(_env_id(request))) is None:
            raise RequestError(
                "NOT_CONFIGURED", "this env is not resolved; send resolve_adapter first"
            )
        actions = await handler.predict(request, times)
        reply: Fields = {"context": vars(request.context), "actions": actions}
        if handler.may_take_turns and MODEL_SESSION in handler.extensions:
            reply["max_episodes"] = handler.max_episodes
        return reply

    async def _grouped_predict(self, request: GroupedPredictRequest, times: list[int]) -> Fields:
        async def outcome(group: PredictRequest) -> Fields:
            try:
                return {"response": await self._predict(group, times)}
            except Exception as error:
                return {"error": self._error_fields(error)}

        return {"results": await gather(map(outcome, request.groups))}

    async def _reset_adapter(self, request: ResetAdapterRequest, times: list[int]) -> Fields:
        if handler := self._handlers.get(_env_id(request)):
            await handler.end_episodes(request.episode_ids)
        return {}

    async def _release_adapter(self, request: ReleaseAdapterRequest, times: list[int]) -> Fields:
        if handler := self._handlers.pop(_env_id(request), None):
            await handler.end_episodes()
        return {}

    async def _close(self, request: object, times: list[int]) -> Fields:
        await self.end_episodes()
        return {}


def _env_id(
    request: ResolveAdapterRequest | PredictRequest | ResetAdapterRequest | ReleaseAdapterRequest,
) -> str:
    return "" if request.context is None else request.context.env_id
