"""What the env service and the model service both do with a request: decode, time and refuse it."""

from __future__ import annotations

import logging
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from rlmesh._core.wire import Writer
from rlmesh._identity.provenance import Reporter
from rlmesh._identity.tree import Content
from rlmesh._remote.options import too_large
from rlmesh._remote.transport.streams import ServerEnd
from rlmesh._remote.wire.messages import Data, Fields, JoinRequest, Request
from rlmesh._remote.wire.schema import ServiceSchema
from rlmesh._secrets import redact

R = TypeVar("R", bound=JoinRequest)
ErrorCode = Literal[
    "BUSY",
    "CLOSED",
    "INTERNAL",
    "INVALID_ACTION",
    "INVALID_REQUEST",
    "NOT_CONFIGURED",
    "NOT_READY",
    "TIMEOUT",
    "UNSUPPORTED",
]
"""The name of an EnvErrorCode or a ModelErrorCode, without its prefix."""
_log = logging.getLogger("rlmesh")
_now = time.perf_counter_ns


@dataclass(frozen=True, slots=True)
class Hosted:
    """What a handshake can say of the env or the model that it is about."""

    capabilities: Sequence[str]
    provenance: Reporter
    content: Callable[[], Content]


class RequestError(Exception):
    """Fails one request with an error code. The user's code is not at fault, so it has no trace."""

    def __init__(self, code: ErrorCode, message: object) -> None:
        super().__init__(str(message))
        self.code = code


def describe_failure(error: BaseException) -> tuple[str, str]:
    """An error's message and, if the user's code is at fault, its trace, which is also logged."""
    message, trace = str(error), ""
    if not isinstance(error, RequestError):
        _log.error("a request failed", exc_info=error)
        message = f"{type(error).__name__}: {error}"
        trace = "".join(traceback.format_exception(error))
    message, trace = (
        redact(text).encode(errors="backslashreplace").decode() for text in (message, trace)
    )
    return message, trace


def error_fields(schema: ServiceSchema, error: BaseException) -> Fields:
    """The fields of the EnvError or the ModelError that reports an error."""
    message, trace = describe_failure(error)
    code = schema.error_code(error.code if isinstance(error, RequestError) else "INTERNAL")
    return {"code": code, "message": message, "is_recoverable": True, "debug_info": trace}


class JoinSession(ABC, Generic[R]):
    """The server's side of one client's Join stream, whose requests are of type `R`.

    A subclass decides on which thread each request is answered, and by what. Only the methods here
    turn bytes into requests, and results or errors into bytes.
    """

    def __init__(
        self,
        schema: ServiceSchema,
        stream: ServerEnd,
        stopping: threading.Event,
        max_message_bytes: int,
        *,
        malformed: ErrorCode,
    ) -> None:
        """`malformed` is the service's code for a request that cannot be decoded."""
        self.stream, self.in_flight = stream, set[Request]()
        self._schema, self._requests, self._responses = schema, schema.requests, schema.responses
        self._stopping, self._limit, self._malformed = stopping, max_message_bytes, malformed

    @abstractmethod
    def run(self) -> None:
        """Serve the client until it leaves."""

    def _decode(self, data: Data) -> R | None:
        """The request, stamped with its time of arrival. A malformed one is answered here."""
        received = _now()
        try:
            request: R = self._requests.decode(data)
        except ValueError as error:
            self.stream.send(self._encode_error("", RequestError(self._malformed, error)))
            return None
        request.received = received
        return request

    def _refusal(self, request: R) -> RequestError:
        """The error for a request that is of an unknown kind, or else came too late."""
        if request.kind is None:
            return RequestError("UNSUPPORTED", "this server does not know that kind of request")
        return RequestError("CLOSED", "the server is stopping")

    def _encode_reply(self, request: R, fields: Fields, times: list[int]) -> Writer:
        """Add the request's id and timings to `fields`, and encode them within the size limit.

        The first and last of `times` are when the env's or the model's own work began and ended.
        """
        finished, received = _now(), request.received
        fields["request_id"], fields["endpoint_total_ns"] = request.request_id, finished - received
        if times:
            fields["decode_ns"] = times[0] - received
            fields["user_ns"], fields["encode_ns"] = times[-1] - times[0], finished - times[-1]
        response = self._responses.encode(fields)
        if len(response) > self._limit:
            raise self._reply_too_large(request.kind, len(response))
        return response

    def _reply_too_large(self, kind: str | None, size: int) -> RequestError:
        """The error to send in place of a reply that is over the limit."""
        what = "the reply" if kind is None else f"the {kind} reply"
        return RequestError("INTERNAL", too_large(what, size, self._limit))

    def _encode_error(self, request_id: str, error: BaseException, **others: object) -> Writer:
        """A response that reports `error`, with any other fields."""
        fields = {"error": self._error_fields(error), "request_id": request_id}
        return self._responses.encode(fields | others)

    def _error_fields(self, error: BaseException) -> Fields:
        """The fields of an EnvError or a ModelError."""
        return error_fields(self._schema, error)
