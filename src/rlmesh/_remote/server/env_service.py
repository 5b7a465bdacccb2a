"""The env service: what it tells a client, and on which thread it answers each request."""

from __future__ import annotations

import math
import threading
import time
from typing import Any

from rlmesh._remote.server.env_catalog import EnvCatalog
from rlmesh._remote.server.env_handler import EnvHandler
from rlmesh._remote.server.env_host import EnvLease
from rlmesh._remote.server.session import Hosted, JoinSession, RequestError, error_fields
from rlmesh._remote.transport.streams import ServerEnd, StatusError
from rlmesh._remote.wire.messages import EnvRequest, Fields
from rlmesh._remote.wire.schema import ENV_SERVICE, EXACT_VALUES, VARIANTS, capabilities_of, env_pb
from rlmesh._runtime.future import is_failure
from rlmesh._runtime.owner_thread import ThreadCall
from rlmesh._runtime.timers import DeadlineTimer

_ENV_CALLS = frozenset({"step", "reset", "render"})


class EnvService:
    """Describes the envs of one server in its handshakes, and opens a session for each client."""

    schema = ENV_SERVICE

    def __init__(self, catalog: EnvCatalog) -> None:
        self._catalog = catalog

    def extend_handshake(self, request: Any, response: Any, stream: ServerEnd) -> Hosted | None:
        offers = capabilities_of(request.base)
        if VARIANTS in offers:  # a client that does not know of variants sees no trace of them
            response.base.capabilities[VARIANTS] = "true"
        if request.list_variants:
            response.variants.extend(x.message for x in self._catalog.variants.offered().values())
        try:
            envs = self._catalog.find(request.variant, stream)
        except BaseException as error:
            response.error.CopyFrom(env_pb.EnvError(**_variant_failure(error)))
            return None
        response.variant = request.variant
        response.env_contract.CopyFrom(envs.described[EXACT_VALUES in offers])
        return envs.hosted

    def open_session(self, stream: ServerEnd, stopping: threading.Event) -> EnvSession:
        return EnvSession(self._catalog, stream, stopping)

    def close(self, seconds: float) -> None:
        self._catalog.host.close(seconds)


def _variant_failure(error: BaseException) -> Fields:
    """The EnvError for a variant that cannot be had. An error that ends the call is raised."""
    if isinstance(error, StatusError) or not is_failure(error):
        raise error
    return error_fields(ENV_SERVICE, error) | {"is_recoverable": False}


class EnvSession(JoinSession[EnvRequest]):
    """One client's stream to an env server. Each request is answered once, even if it times out.

    A client with one env has its stream read on that env's thread, to save a hop. With lanes,
    requests about one lane overlap on the lanes' threads, and any other request waits for those.
    """

    def __init__(self, catalog: EnvCatalog, stream: ServerEnd, stopping: threading.Event) -> None:
        limit = catalog.max_message_bytes
        super().__init__(ENV_SERVICE, stream, stopping, limit, malformed="INVALID_ACTION")
        self._catalog, self._host = catalog, catalog.host
        self._should_stop = lambda: stopping.is_set() or stream.has_ended()
        self._handler = EnvHandler(catalog, "", catalog.default, self._should_stop)
        self._deadlines: dict[EnvRequest, float] = {}  # whoever takes a request out answers it
        self._timer = DeadlineTimer(self._answer_overdue)

    def run(self) -> None:
        try:
            while (request := self._receive()) is not None and request.kind != "close":
                if request.kind in ("reset", "render"):
                    lease = self._host.acquire(self.stream, self._handler.builder)
                    request = self._serve_lease(lease, request)
                    break
                if request.kind == "configure" and not self._choose_variant(request):
                    return  # or a reset that is already on its way would play another env
                self._answer(request)
            if request is not None:
                self._answer(request)
        finally:
            self._timer.close()

    def _choose_variant(self, request: EnvRequest) -> bool:
        """Turn to any variant that a `configure` names. If that fails, say why and return False."""
        if (variant := request.configure.variant) in ("", self._handler.variant):
            return True
        self.in_flight.add(request)
        try:
            envs = self._catalog.find(variant, self.stream)
        except BaseException as error:
            fields = {"error": _variant_failure(error), "request_id": request.request_id}
            self.stream.send(self._responses.encode(fields))
            return False
        finally:
            self.in_flight.discard(request)
        self._handler = EnvHandler(self._catalog, variant, envs, self._should_stop)
        return True

    def _serve_lease(self, lease: EnvLease, first: EnvRequest) -> EnvRequest | None:
        """Answer requests from `first` on, and then release the envs.

        Returns the request to close, if there was one. That is answered once the envs are free.
        """
        self._handler.slots = lease.slots
        try:
            if len(lease.slots) > 1:
                return self._serve_lanes(lease, first)
            (call := lease.slots[0].thread.submit(self._serve_here, first)).join()
            return call.result()
        finally:
            self._host.release(lease, self.stream)

    def _serve_here(self, request: EnvRequest | None) -> EnvRequest | None:
        """Read and answer requests on this thread, until the client closes or leaves."""
        while request is not None and request.kind != "close":
            self._answer(request)
            request = self._receive()
        return request

    def _serve_lanes(self, lease: EnvLease, request: EnvRequest | None) -> EnvRequest | None:
        """Read requests on this thread, and hand each that is about one lane to that lane's."""
        latest: dict[int, ThreadCall[None]] = {}
        while request is not None and request.kind != "close":
            lanes = getattr(request, request.kind).env_indices if request.kind in _ENV_CALLS else ()
            lanes = lanes or [0] * (request.kind == "render")
            alone = len(lanes) == 1 and lanes[0] < len(lease.slots)
            # One at a time for each lane, which also bounds what a client can queue up.
            for lane in lanes if alone else list(latest):
                if lane in latest:
                    latest.pop(lane).join()
            if alone:
                latest[lanes[0]] = lease.slots[lanes[0]].thread.submit(self._answer, request)
            else:
                self._answer(request)
            request = self._receive()
        for call in latest.values():
            call.join()
        return request

    def _receive(self) -> EnvRequest | None:
        """The next well-formed request, or None once the client has no more."""
        while (data := self.stream.receive()) is not None:
            if (request := self._decode(data)) is not None:
                return request
        return None

    def _answer(self, request: EnvRequest) -> None:
        """Handle a request and send its reply, unless its `timeout_ms` has been reported first."""
        kind, handler = request.kind, self._handler
        self.in_flight.add(request)
        try:
            body: Any = kind and getattr(request, kind)
            timeout_ms = body.timeout_ms if kind in _ENV_CALLS else 0
            if timeout_ms:
                self._deadlines[request] = time.monotonic() + timeout_ms / 1e3
                self._set_timer()
            earlier: list[Fields] = []
            if kind == "step":
                request.step.earlier = earlier
            try:
                if kind is None or (kind in _ENV_CALLS and self._stopping.is_set()):
                    raise self._refusal(request)
                times: list[int] = []
                fields = {kind: getattr(handler, kind)(body, times)}
                if earlier:
                    fields["earlier_steps"] = earlier
                if handler.validator.unsent:
                    fields["advisories"] = handler.advisories()
                response = self._encode_reply(request, fields, times)
            except BaseException as error:
                if not is_failure(error):
                    raise
                response = self._encode_error(request.request_id, error, earlier_steps=earlier)
            if timeout_ms and self._deadlines.pop(request, None) is None:
                handler.ready.difference_update(handler.lanes_of(body))
            else:
                self.stream.send(response)
        finally:
            self.in_flight.discard(request)

    def _reply_too_large(self, kind: str | None, size: int) -> RequestError:
        if kind != "render":  # the client has missed an observation, so it must reset
            self._handler.ready.clear()
        return super()._reply_too_large(kind, size)

    def _set_timer(self) -> None:
        self._timer.set(min(self._deadlines.copy().values(), default=math.inf))

    def _answer_overdue(self) -> None:
        """On the timer's thread, fail each request that has outlasted its `timeout_ms`."""
        for request, deadline in self._deadlines.copy().items():
            if deadline <= time.monotonic() and self._deadlines.pop(request, None) is not None:
                late = "the env did not answer within the request's timeout_ms"
                error = RequestError("TIMEOUT", late)
                self.stream.send(self._encode_error(request.request_id, error))
                self.stream.has_ended()  # perhaps nobody else is polling, and the send is queued
        self._set_timer()
