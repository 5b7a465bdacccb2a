"""The settings of servers and of their clients."""

from __future__ import annotations

import math
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from rlmesh._data.arguments import DEFAULT_REQUEST_TIMEOUT, check_seconds, whole_number
from rlmesh._data.contract import choose_edition
from rlmesh._remote.address import Address
from rlmesh._secrets import remember

DEFAULT_MESSAGE_BYTES = 1 << 30
DEFAULT_CONNECT_TIMEOUT = 10.0
DEFAULT_GRACE = 5.0
AHEAD_SECONDS = 0.25  # a server plays no further ahead, so that a timeout still means one step
SLOW_SECONDS = 30.0  # a request that takes longer is logged


def _check_token_and_limit(token: str | None, max_message_bytes: int) -> None:
    remember({"token": token})
    if token is not None and not (token.strip() == token != "" and token.isascii()):
        raise ValueError("token must be non-empty ASCII with no space at either end")
    if token is not None and not token.isprintable():
        raise ValueError("token must not hold control characters")
    if whole_number("max_message_bytes", max_message_bytes, 1) >= 1 << 31:
        raise ValueError("max_message_bytes must be below 2 GiB, which is protobuf's limit")


def ambient_token() -> str | None:
    """The token in the environment variable RLMESH_TOKEN, if there is one."""
    return os.environ.get("RLMESH_TOKEN", "").strip() or None


def disabled_extensions() -> frozenset[str]:
    """The speed extensions that this process will not ask for. None of them changes a result."""
    names = ("same_host", "step_ahead", "view")
    settings = {
        name: os.environ.get(f"RLMESH_{name.upper()}", "").strip().lower() for name in names
    }
    return frozenset(f"x.{name}.v1" for name in names if settings[name] in ("off", "0", "false"))


def too_large(what: str, size: int, limit: int) -> ValueError:
    """The error for something that does not fit in one message."""
    return ValueError(
        f"{what} takes {size:,} bytes, over the limit of {limit:,} for one message; "
        "raise max_message_bytes on the server and on the client"
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class ServeOptions:
    """The settings of an env server or a model server: who may use it, and when it stops."""

    allow_remote_shutdown: bool = False
    """Let a client stop the server."""
    idle_timeout_seconds: float | None = None
    """Stop once no client has had a session open for this long."""
    drain_timeout_seconds: float | None = None
    """On stopping, how long calls in flight may take to finish: 5 s by default."""
    close_timeout_seconds: float | None = None
    """After that, how long closing the env or the model may take: 5 s by default."""
    workflow_edition: str | None = None
    token: str | None = field(default=None, repr=False)
    """A secret that every client must present."""
    tls_cert: str | os.PathLike[str] | None = None
    """The path of a PEM certificate chain."""
    tls_key: str | os.PathLike[str] | None = None
    allow_anonymous: bool = False
    """Allow listening beyond this machine without a token."""
    max_sessions: int = 16
    """How many envs a factory may have made at once."""
    max_message_bytes: int = DEFAULT_MESSAGE_BYTES

    def __post_init__(self) -> None:
        for name in ("idle_timeout_seconds", "drain_timeout_seconds", "close_timeout_seconds"):
            check_seconds(name, seconds := getattr(self, name))
            if seconds == math.inf:
                raise ValueError(f"{name} must be positive and finite, or None")
        choose_edition(self.workflow_edition)
        whole_number("max_sessions", self.max_sessions, 1)
        _check_token_and_limit(self.token, self.max_message_bytes)
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("tls_cert and tls_key must be given together")


@dataclass(slots=True, kw_only=True)
class ConnectOptions:
    """The settings of a client's connection to an env server or a model server."""

    connect_timeout_seconds: float | None = DEFAULT_CONNECT_TIMEOUT
    """How long to wait for a server that is still starting. None waits for ever."""
    request_timeout_seconds: float | None = DEFAULT_REQUEST_TIMEOUT
    workflow_edition: str | None = None
    token: str | None = field(default=None, repr=False)
    """The server's secret. By default, RLMESH_TOKEN."""
    tls_ca: str | os.PathLike[str] | None = None
    """The path of the PEM certificates to trust. By default, RLMESH_TLS_CA."""
    max_message_bytes: int = DEFAULT_MESSAGE_BYTES
    skip_proxy: bool = False
    """Ignore `https_proxy` and the like, as for a server that this process has started."""

    def __post_init__(self) -> None:
        check_seconds("connect_timeout_seconds", self.connect_timeout_seconds)
        check_seconds("request_timeout_seconds", self.request_timeout_seconds)
        self.workflow_edition = choose_edition(self.workflow_edition)
        self.token = self.token or ambient_token()
        self.tls_ca = self.tls_ca or os.environ.get("RLMESH_TLS_CA") or None
        _check_token_and_limit(self.token, self.max_message_bytes)

    def with_timeout(self, seconds: float | None) -> ConnectOptions:
        """These options with a session's request timeout, unless that is merely the default."""
        is_default = seconds == DEFAULT_REQUEST_TIMEOUT
        return self if is_default else replace(self, request_timeout_seconds=seconds)


Relocate = Callable[[Address], Awaitable[Address]]
"""Given the address of a server that has been lost, starts another and gives its address."""


@dataclass(frozen=True, slots=True)
class ServerLocation:
    """Where a server is, and how to connect to it."""

    address: Address
    options: ConnectOptions
    relocate: Relocate | None = None
    """How to replace the server if it is lost. Only a worker's server has this."""
