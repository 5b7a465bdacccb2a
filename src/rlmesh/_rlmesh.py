"""The exceptions that rlmesh raises beside Python's own."""


class RLMeshException(RuntimeError):
    """The base of rlmesh's own exceptions."""


class EnvironmentException(RLMeshException):
    """A served env failed or was not ready. The handle stays usable: `reset` goes on."""


class ProtocolException(RLMeshException):
    """The peer speaks another protocol, or sent a malformed reply."""


class Cancelled(RLMeshException):
    """The session's CancelToken was cancelled."""


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)
