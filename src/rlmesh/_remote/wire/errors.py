"""A failed request, as either service reports it."""

from __future__ import annotations

import logging
import traceback
from typing import Any

from rlmesh._secrets import redact

_log = logging.getLogger("rlmesh")


class Declined(Exception):
    """A failure that is the request's or the protocol's, so it needs no traceback."""

    def __init__(self, code: str, message: object) -> None:
        super().__init__(str(message))
        self.code = code


def describe_failure(error: BaseException) -> tuple[str, str]:
    """Its message and, if the hosted code is at fault, its traceback, which is also logged."""
    message, trace = str(error), ""
    if not isinstance(error, Declined):
        _log.error("a request failed", exc_info=error)
        message = f"{type(error).__name__}: {error}"
        trace = "".join(traceback.format_exception(error))
    message, trace = (
        redact(text).encode(errors="backslashreplace").decode() for text in (message, trace)
    )
    return message, trace


def report_of(error: BaseException, messages: Any, prefix: str) -> dict[str, Any]:
    """The fields of an EnvError or a ModelError. `prefix` begins the names of its codes."""
    code = error.code if isinstance(error, Declined) else "INTERNAL"
    message, trace = describe_failure(error)
    number = getattr(messages, f"{prefix}_ERROR_CODE_{code}")
    return {"code": number, "message": message, "is_recoverable": True, "debug_info": trace}
