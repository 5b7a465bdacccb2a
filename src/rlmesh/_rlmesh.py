"""The exceptions that rlmesh raises beside Python's own, and what composes their messages.

Programs import the public ones from here as well as from `rlmesh`, so the name must stay.
"""

import contextlib
import difflib
import warnings
from collections.abc import Iterable, Iterator

_TRACE = "\n\nOn the server:\n"


class RLMeshException(RuntimeError):
    """The base of rlmesh's own exceptions."""


class EnvironmentException(RLMeshException):
    """A served env failed or was not ready. The handle stays usable: `reset` goes on."""


class ProtocolException(RLMeshException):
    """The peer speaks another protocol, or sent a malformed reply."""


class Cancelled(RLMeshException):
    """The session's CancelToken was cancelled."""


class RetryableError(Exception):
    """The fault is neither the env's nor the policy's own, so `retries` may play it again."""


class LostConnectionError(RetryableError, ConnectionError):
    """A server or a worker cannot be reached, or has gone."""


class RequestTimeoutError(RetryableError, TimeoutError):
    """A server or a worker has not answered in time."""


class NoRoomError(RequestTimeoutError):
    """A cluster has found no place for a worker."""


class LostEpisodeError(LostConnectionError, EnvironmentException):
    """A server is stopping, or has ended every lane's episode over one lane's timeout."""


class PlayAgain(RLMeshException):
    """Another episode has spoilt this one's state in the model. A run plays it again."""

    def __init__(self, message: str, *, one_at_a_time: bool = False) -> None:
        super().__init__(message)
        self.one_at_a_time = one_at_a_time
        """Whether the model has turned out to hold only one episode at a time."""


class TargetError(ValueError):
    """A name that should lead to an env or a model does not."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among the `known`, with the nearest one or the choices."""
    close = difflib.get_close_matches(name, known := list(known), 1)
    hint = f"did you mean {close[0]!r}?" if close else f"the choices are {', '.join(known)}"
    return f"{name!r} is no {what}; {hint}"


@contextlib.contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Wraps the imports of an optional feature, so that a missing one says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{feature} needs {error.name}; in rlmesh\'s clone, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None


def with_trace(message: str, trace: str) -> str:
    """An error's text, followed by its traceback from another process if there is one."""
    return f"{message}{_TRACE}{trace.strip()}" if trace else message


def without_trace(error: BaseException) -> str:
    return str(error).partition(_TRACE)[0]


def warn_softly(message: str) -> None:
    """Warn without raising, even where warnings are errors, as watching a run must not end it."""
    try:
        warnings.warn(message, stacklevel=3)
    except Warning as raised:
        warnings.showwarning(raised, type(raised), __file__, 0)


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)
