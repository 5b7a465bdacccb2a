"""One client's Join stream: which thread reads it, and that each request gets one answer."""

from __future__ import annotations

import logging
import math
import threading
import time
import traceback
from typing import Any

from rlmesh._core.wire import Writer
from rlmesh._env import Env
from rlmesh._remote.alarm import Alarm
from rlmesh._remote.env_calls import Codecs, Declined, EnvCalls
from rlmesh._remote.env_host import EnvHost, Seat
from rlmesh._remote.grpc_listener import ServerStream
from rlmesh._remote.options import too_large
from rlmesh._remote.schema import env_pb, table

_log = logging.getLogger("rlmesh")
_now = time.perf_counter_ns
_REQUESTS, _RESPONSES = table("rlmesh.env.v1.JoinRequest"), table("rlmesh.env.v1.JoinResponse")
_ENV_CALLS = frozenset({"step", "reset", "render"})


class EnvGuest:
    """Once a client has an env, its stream is read on that env's thread, to spare a hop."""

    def __init__(
        self,
        host: EnvHost,
        codecs: Codecs,
        stream: ServerStream,
        stopping: threading.Event,
        max_message_bytes: int,
    ) -> None:
        self._host, self._stream, self._stopping = host, stream, stopping
        self._limit = max_message_bytes
        self._seat: Seat | None = None
        self._calls = EnvCalls(codecs, self._env)
        self._timed: list[Any] = []  # whoever takes the request from here answers it
        self._alarm = Alarm(self._time_out)
        self._busy = False

    @property
    def working(self) -> bool:
        return self._busy or self._stream.sending

    def _env(self) -> Env:
        assert self._seat is not None
        return self._host.env_of(self._seat)

    def run(self) -> None:
        try:
            while (request := self._receive()) is not None and request.kind != "close":
                if request.kind in ("reset", "render"):
                    self._seat = seat = self._host.claim(self._stream)
                    (call := seat.worker.submit(self._run_seated, seat, request)).join()
                    request = call.result()
                    break
                self._answer(request)
            if request is not None:
                self._answer(request)
        finally:
            self._alarm.close()
            del self._calls  # it refers back to us, and the stream must be freed now

    def _run_seated(self, seat: Seat, request: Any) -> Any:
        """Returns the request to close, which is answered once the env is free."""
        try:
            while request is not None and request.kind != "close":
                self._answer(request)
                request = self._receive()
            return request
        finally:
            self._busy = False
            self._host.release(seat, self._stream)

    def _receive(self) -> Any:
        while (data := self._stream.receive()) is not None:
            self._received = _now()
            try:
                return _REQUESTS.decode(data)
            except ValueError as error:
                self._stream.send(_error_response("", Declined("INVALID_ACTION", error)))
        return None

    def _answer(self, request: Any) -> None:
        self._busy, arm = True, request.kind
        timeout_ms = getattr(request, arm).timeout_ms if arm in _ENV_CALLS else 0
        if timeout_ms:
            self._timed.append(request)
            self._alarm.set(time.monotonic() + timeout_ms / 1e3)
        try:
            response = self._respond(request, arm)
        except (Exception, SystemExit) as error:
            if not isinstance(error, Declined):
                _log.error("%s failed", arm, exc_info=error)
            response = _error_response(request.request_id, error)
        if timeout_ms and self._take_timed() is None:
            self._calls.ready = False
        else:
            self._stream.send(response)
        self._busy = False

    def _take_timed(self) -> Any:
        self._alarm.set(math.inf)
        try:
            return self._timed.pop()
        except IndexError:
            return None

    def _time_out(self) -> None:
        if (request := self._take_timed()) is not None:
            late = Declined("TIMEOUT", "the env did not answer within the request's timeout_ms")
            self._stream.send(_error_response(request.request_id, late))
            self._stream.has_ended()  # nobody else is polling, and the send may be queued

    def _respond(self, request: Any, arm: str | None) -> Writer:
        if arm is None:
            raise Declined("UNSUPPORTED", "this server does not know that kind of request")
        body, calls, received = getattr(request, arm), self._calls, self._received
        if arm in _ENV_CALLS:
            if self._stopping.is_set():
                raise Declined("CLOSED", "the server is stopping")
            if body.env_indices and body.env_indices != [0]:
                raise Declined("INVALID_ACTION", f"no lanes {body.env_indices}: there is one")
        calls.called = calls.returned = received
        fields = {arm: getattr(calls, arm)(body), "request_id": request.request_id}
        if calls.auditor.unsent:
            fields["advisories"] = calls.advisories()
        finished = _now()
        fields["endpoint_total_ns"] = finished - received
        fields["decode_ns"] = calls.called - received
        fields["user_ns"] = calls.returned - calls.called
        fields["encode_ns"] = finished - calls.returned
        response = _RESPONSES.encode(fields)
        if len(response) > self._limit:
            calls.ready = False
            raise Declined("INTERNAL", too_large(f"the {arm} reply", len(response), self._limit))
        return response


def _error_response(request_id: str, error: BaseException) -> Writer:
    code, message, trace = "INTERNAL", f"{type(error).__name__}: {error}", ""
    if isinstance(error, Declined):
        code, message = error.code, str(error)
    else:
        trace = "".join(traceback.format_exception(error))
    message, trace = (text.encode(errors="backslashreplace").decode() for text in (message, trace))
    report = {
        "code": getattr(env_pb, f"ENV_ERROR_CODE_{code}"),
        "message": message,
        "is_recoverable": True,
        "debug_info": trace,
    }
    return _RESPONSES.encode({"error": report, "request_id": request_id})
