"""The model service. Each request is a coroutine in one scheduler, on the model's own thread."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

from google.protobuf.message import DecodeError

from rlmesh._data.arguments import MAX_HORIZON
from rlmesh._data.contract import EDITIONS, EnvContract
from rlmesh._models.binding import ModelBinding
from rlmesh._remote.options import too_large
from rlmesh._remote.server.model_route import Route
from rlmesh._remote.transport import same_host
from rlmesh._remote.transport.same_host import LinkStream
from rlmesh._remote.transport.streams import Incoming
from rlmesh._remote.wire.errors import Declined, report_of
from rlmesh._remote.wire.schema import (
    CONCURRENT_PREDICT,
    EXACT_VALUES,
    HISTORY,
    MODEL_SESSION,
    VIEW,
    core_pb,
    model_pb,
    table,
)
from rlmesh._remote.wire.space_codec import read_contract
from rlmesh._rlmesh import PlayAgain
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.future import Future, is_failure
from rlmesh._runtime.owner_thread import OwnerThread
from rlmesh._runtime.poller import Poller
from rlmesh._runtime.scheduler import Scheduler, gather
from rlmesh.adapters._projection import write_images

Fields = dict[str, Any]
Bind = Callable[[EnvContract, int | None, str | None], ModelBinding]
_log = logging.getLogger("rlmesh")
_now = time.perf_counter_ns
_REQUESTS, _RESPONSES = table("rlmesh.model.v1.JoinRequest"), table("rlmesh.model.v1.JoinResponse")
_MOST_IN_FLIGHT = _MOST_ROUTES = 4096  # for each stream


class Lodger(Protocol):
    async def leave(self) -> None:
        """End its episodes."""


class ModelService:
    name, component, messages = "rlmesh.model.v1.ModelService", "rlmesh-model", model_pb
    capabilities: Iterable[str] = (EXACT_VALUES, MODEL_SESSION, VIEW, HISTORY, CONCURRENT_PREDICT)

    def __init__(
        self,
        bind: Bind,
        replicas: int,
        close_model: Callable[[], None],
        driver: Driver,
        worker: OwnerThread,
        max_message_bytes: int,
    ) -> None:
        self.bind, self.load, self.limit = bind, [0] * replicas, max_message_bytes
        self.poller = Poller() if same_host.is_enabled() else None
        self.scheduler, self.sessions = Scheduler(self.poller), set[Lodger]()
        self._close_model, self._driver, self._worker = close_model, driver, worker
        self._stop = Future[None]()

    def start(self) -> None:
        self.scheduler.spawn(self._until_stopped())
        self._driver.submit(self._worker, lambda: self._driver.run(self.scheduler.run()))

    async def _until_stopped(self) -> None:
        await self._stop
        for session in self.sessions.copy():
            await session.leave()

    def introduce(self, request: Any, response: Any) -> None:
        pass

    def admit(self, stream: Incoming, stopping: threading.Event) -> ModelSession:
        return ModelSession(self, stream, stopping)

    def close(self, seconds: float) -> None:
        self._stop.finish()
        call = self._worker.submit(self._close_model)
        self._worker.stop()
        if call.join(seconds):
            call.result()
        else:
            _log.warning("the model did not close within %g s", seconds)


class ModelSession:
    """One client's stream. Its routes are its own, so that no other client can touch them."""

    def __init__(self, service: ModelService, stream: Incoming, stopping: threading.Event):
        self._service, self.stream, self._stopping = service, stream, stopping
        self._routes: dict[str, Route] = {}
        self.in_flight: set[Any] = set()
        self._ended = threading.Event()

    def run(self) -> None:
        service, stream = self._service, self.stream
        service.sessions.add(self)
        try:
            if isinstance(stream, LinkStream) and service.poller is not None:
                service.poller.add_reader(
                    stream.socket, partial(self._read_link, stream, service.poller)
                )
                self._ended.wait()
            else:
                while self._take(stream.receive()):
                    pass
            while self.in_flight and not stream.has_ended():
                time.sleep(0.005)
        finally:
            if not self._stopping.is_set():
                service.scheduler.spawn(self.leave())
        while self.in_flight and not self._stopping.wait(0.05):  # it counts as stuck meanwhile
            pass

    def _read_link(self, stream: LinkStream, poller: Poller) -> None:
        """On the scheduler's thread."""
        for _ in range(_MOST_IN_FLIGHT):
            if (data := stream.receive(False)) is False:
                return
            if not self._take(data):
                poller.remove_reader(stream.socket)
                self._ended.set()
                return

    def _take(self, data: Any) -> bool:
        """Returns whether more may follow."""
        if data is None:
            return False
        received = _now()
        try:
            request = _REQUESTS.decode(data)
        except ValueError as error:
            self._send({"error": _report(Declined("INVALID_REQUEST", error)), "request_id": ""})
            return True
        if len(self.in_flight) >= _MOST_IN_FLIGHT:
            busy = Declined("BUSY", f"a stream may have {_MOST_IN_FLIGHT} requests in flight")
            self._send({"error": _report(busy), "request_id": request.request_id})
            return True
        request.received = received
        self.in_flight.add(request)
        self._service.scheduler.spawn(self._answer(request))
        return bool(request.kind != "close")

    async def leave(self) -> None:
        self._service.sessions.discard(self)
        self._ended.set()
        while self._routes:
            try:
                await self._routes.popitem()[1].drop()
            except Exception:
                _log.exception("ending an episode failed")

    def _send(self, fields: Fields) -> None:
        response = _RESPONSES.encode(fields)
        if len(response) > self._service.limit:
            error = Declined("INTERNAL", too_large("the reply", len(response), self._service.limit))
            response = _RESPONSES.encode(
                {"error": _report(error), "request_id": fields["request_id"]}
            )
        self.stream.send(response)

    async def _answer(self, request: Any) -> None:
        arm, received = request.kind, request.received
        times: list[int] = []
        try:
            if arm is None:
                raise Declined("UNSUPPORTED", "this server does not know that kind of request")
            if arm.endswith("predict") and self._stopping.is_set():
                raise Declined("CLOSED", "the server is stopping")
            body = await getattr(self, f"_{arm}")(getattr(request, arm), times)
            fields = {arm: body, "endpoint_total_ns": (finished := _now()) - received}
            if times:
                fields["decode_ns"], fields["user_ns"] = times[0] - received, times[-1] - times[0]
                fields["encode_ns"] = finished - times[-1]
        except BaseException as error:
            if not is_failure(error):
                raise
            fields = {"error": _report(error)}
        fields["request_id"] = request.request_id
        self._send(fields)
        self.in_flight.discard(request)

    async def _resolve_adapter(self, request: Any, times: list[int]) -> Fields:
        service, env_id = self._service, _env_id(request)
        if not env_id or request.selected_workflow_edition not in ("", *EDITIONS):
            raise Declined("INVALID_REQUEST", f"send an env_id, and an edition among {EDITIONS}")
        if request.execution_horizon > MAX_HORIZON or len(self._routes) >= _MOST_ROUTES:
            limits = f"a horizon of {MAX_HORIZON}, and {_MOST_ROUTES} envs on one stream"
            raise Declined("INVALID_REQUEST", f"the limits are {limits}")
        try:
            message = core_pb.EnvContract()
            message.spec.ParseFromString(bytes(request.env_spec or b""))
            contract = read_contract(message, service.limit, lanes_alone=True)
            horizon = request.execution_horizon or (
                None if MODEL_SESSION in request.extensions else 1
            )
            binding = service.bind(contract, horizon, request.instruction)
            route = Route(binding, message.spec, request, service.load)
        except (ValueError, DecodeError) as error:
            raise Declined("INTERNAL", error) from None
        replaced, self._routes[env_id] = self._routes.get(env_id), route
        if replaced is not None:
            await replaced.drop()
        ours = MODEL_SESSION in route.extensions
        session = {
            "execution_horizon": binding.horizon,
            "predicts_chunks": binding.predicts_chunks,
            "batches": binding.batches,
            "unproven": binding.unproven,
        }
        return (session if ours else {}) | {
            "native_chunk": binding.native_chunk,
            "history": {"keys": route.history_keys} if route.takes_history else None,
            "extensions": route.extensions,
            "advisories": [
                {"severity": kind, "message": text} for kind, text in binding.spec.notes
            ],
            "view": route.projection and route.projection.text,
            "chunked": binding.chunked,
            "wants_info": binding.takes_context and ours,
            "max_episodes": route.max_episodes,
            "description": binding.spec.describe(),
            "images": write_images(binding.spec.images) if ours else "",
        }

    async def _predict(self, request: Any, times: list[int]) -> Fields:
        if (route := self._routes.get(_env_id(request))) is None:
            raise Declined("NOT_CONFIGURED", "this env is not resolved; send resolve_adapter first")
        actions = await route.predict(request, lambda: times.append(_now()))
        reply = {"context": vars(request.context), "actions": actions}
        if route.may_take_turns and MODEL_SESSION in route.extensions:
            reply["max_episodes"] = route.max_episodes
        return reply

    async def _grouped_predict(self, request: Any, times: list[int]) -> Fields:
        async def outcome(group: Any) -> Fields:
            try:
                return {"response": await self._predict(group, times)}
            except Exception as error:
                return {"error": _report(error)}

        return {"results": await gather(map(outcome, request.groups))}

    async def _reset_adapter(self, request: Any, times: list[int]) -> Fields:
        if route := self._routes.get(_env_id(request)):
            await route.drop(request.episode_ids)
        return {}

    async def _release_adapter(self, request: Any, times: list[int]) -> Fields:
        if route := self._routes.pop(_env_id(request), None):
            await route.drop()
        return {}

    async def _close(self, request: Any, times: list[int]) -> Fields:
        await self.leave()
        return {}


def _env_id(request: Any) -> str:
    return "" if request.context is None else str(request.context.env_id)


def _report(error: BaseException) -> Fields:
    if isinstance(error, PlayAgain):
        advice = {"play_again": True, "one_at_a_time": error.one_at_a_time}
        return report_of(Declined("BUSY", error), model_pb, "MODEL") | advice
    return report_of(error, model_pb, "MODEL")
