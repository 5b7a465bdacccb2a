"""One client's Join stream: which thread answers each request, and that it is answered once."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from typing import Any

from rlmesh._core.wire import Writer
from rlmesh._remote.options import too_large
from rlmesh._remote.server.env_calls import EnvCalls, Hosting
from rlmesh._remote.server.env_host import EnvLease
from rlmesh._remote.transport.streams import Incoming
from rlmesh._remote.wire.errors import Declined, report_of
from rlmesh._remote.wire.schema import env_pb, table
from rlmesh._runtime.future import is_failure
from rlmesh._runtime.owner_thread import ThreadCall
from rlmesh._runtime.timers import DeadlineTimer

_now = time.perf_counter_ns
_REQUESTS, _RESPONSES = table("rlmesh.env.v1.JoinRequest"), table("rlmesh.env.v1.JoinResponse")
_ENV_CALLS = frozenset({"step", "reset", "render"})


class EnvSession:
    """A client with one env has its stream read on that env's thread, to spare a hop.

    With lanes, requests about one lane overlap on the lanes' threads. Any other waits for those.
    """

    def __init__(self, hosting: Hosting, stream: Incoming, stopping: threading.Event) -> None:
        self._host, self._limit = hosting.host, hosting.max_message_bytes
        self.stream, self._stopping = stream, stopping
        self._calls = EnvCalls(hosting, lambda: stopping.is_set() or stream.has_ended())
        self.in_flight: set[Any] = set()
        self._deadlines: dict[Any, float] = {}  # whoever takes a request from here answers it
        self._alarm = DeadlineTimer(self._time_out)

    def run(self) -> None:
        try:
            while (request := self._receive()) is not None and request.kind != "close":
                if request.kind in ("reset", "render"):
                    request = self._sit(self._host.claim(self.stream), request)
                    break
                self._answer(request)
            if request is not None:
                self._answer(request)
        finally:
            self._alarm.close()

    def _sit(self, seat: EnvLease, request: Any) -> Any:
        """Returns the request to close, which is answered once the envs are free."""
        self._calls.slots = seat.slots
        try:
            if len(seat.slots) > 1:
                return self._serve_lanes(seat, request)
            (call := seat.slots[0].worker.submit(self._serve_here, request)).join()
            return call.result()
        finally:
            self._host.release(seat, self.stream)

    def _serve_here(self, request: Any) -> Any:
        while request is not None and request.kind != "close":
            self._answer(request)
            request = self._receive()
        return request

    def _serve_lanes(self, seat: EnvLease, request: Any) -> Any:
        latest: dict[int, ThreadCall[None]] = {}
        while request is not None and request.kind != "close":
            lanes = getattr(request, request.kind).env_indices if request.kind in _ENV_CALLS else ()
            lanes = lanes or [0] * (request.kind == "render")
            alone = len(lanes) == 1 and lanes[0] < len(seat.slots)
            # One at a time for each lane, which also bounds what a client can queue up.
            for lane in lanes if alone else list(latest):
                if lane in latest:
                    latest.pop(lane).join()
            if alone:
                latest[lanes[0]] = seat.slots[lanes[0]].worker.submit(self._answer, request)
            else:
                self._answer(request)
            request = self._receive()
        for call in latest.values():
            call.join()
        return request

    def _receive(self) -> Any:
        while (data := self.stream.receive()) is not None:
            received = _now()
            try:
                request = _REQUESTS.decode(data)
            except ValueError as error:
                self.stream.send(_error_response("", Declined("INVALID_ACTION", error)))
            else:
                request.received = received
                return request
        return None

    def _answer(self, request: Any) -> None:
        self.in_flight.add(request)
        try:
            self._answer_in_time(request)
        finally:
            self.in_flight.discard(request)

    def _answer_in_time(self, request: Any) -> None:
        arm = request.kind
        timeout_ms = getattr(request, arm).timeout_ms if arm in _ENV_CALLS else 0
        if timeout_ms:
            self._deadlines[request] = time.monotonic() + timeout_ms / 1e3
            self._set_alarm()
        earlier: list[Any] = []
        if arm == "step":
            request.step.earlier = earlier
        try:
            response = self._respond(request, arm, earlier)
        except BaseException as error:
            if not is_failure(error):
                raise
            response = _error_response(request.request_id, error, earlier)
        if timeout_ms and self._deadlines.pop(request, None) is None:
            self._calls.ready.difference_update(self._calls.lanes_of(getattr(request, arm)))
        else:
            self.stream.send(response)

    def _set_alarm(self) -> None:
        self._alarm.set(min(self._deadlines.copy().values(), default=math.inf))

    def _time_out(self) -> None:
        for request, deadline in self._deadlines.copy().items():
            if deadline <= time.monotonic() and self._deadlines.pop(request, None) is not None:
                late = Declined("TIMEOUT", "the env did not answer within the request's timeout_ms")
                self.stream.send(_error_response(request.request_id, late))
                self.stream.has_ended()  # perhaps nobody else is polling, and the send is queued
        self._set_alarm()

    def _respond(self, request: Any, arm: str | None, earlier: list[Any]) -> Writer:
        if arm is None:
            raise Declined("UNSUPPORTED", "this server does not know that kind of request")
        if arm in _ENV_CALLS and self._stopping.is_set():
            raise Declined("CLOSED", "the server is stopping")
        calls, body = self._calls, getattr(request, arm)
        times: list[int] = []
        fields = {arm: getattr(calls, arm)(body, times), "request_id": request.request_id}
        if earlier:
            fields["earlier_steps"] = earlier
        if calls.auditor.unsent:
            fields["advisories"] = calls.advisories()
        finished = _now()
        fields["endpoint_total_ns"] = finished - request.received
        if times:
            fields["decode_ns"] = times[0] - request.received
            fields["user_ns"], fields["encode_ns"] = times[-1] - times[0], finished - times[-1]
        response = _RESPONSES.encode(fields)
        if len(response) > self._limit:
            if arm != "render":
                calls.ready.clear()
            raise Declined("INTERNAL", too_large(f"the {arm} reply", len(response), self._limit))
        return response


def _error_response(request_id: str, error: BaseException, earlier: Sequence[Any] = ()) -> Writer:
    report = report_of(error, env_pb, "ENV")
    return _RESPONSES.encode({"error": report, "request_id": request_id, "earlier_steps": earlier})
