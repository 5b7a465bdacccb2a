"""Keeps gRPC's fork handlers out of a process that serves.

They restart gRPC's threads in the child, and with a server running, half of such children crash at
once. Envs fork for reasons of their own, so the handlers are turned off. gRPC then cannot be used
in those children, and they are told so. A process that dialled before it served has started gRPC
already, and keeps the handlers.
"""

from __future__ import annotations

import os
from typing import Any

from rlmesh._remote.transport.grpc_stream import cygrpc

_VARIABLE = "GRPC_ENABLE_FORK_SUPPORT"
_serving_pids: list[int] = []
_pid = [os.getpid()]  # kept, as each request asks and a system call is 1% of a fast step


os.register_at_fork(after_in_child=lambda: _pid.__setitem__(0, os.getpid()))


def start_for_serving() -> Any:
    """A completion queue. gRPC reads the variable as it starts, which the first one makes it do."""
    if _VARIABLE in os.environ:
        return cygrpc.CompletionQueue()
    os.environ[_VARIABLE] = "0"
    try:
        _serving_pids[:] = [os.getpid()]
        return cygrpc.CompletionQueue()
    finally:
        del os.environ[_VARIABLE]


def refuse_if_forked(maker: int | None = None) -> None:
    """`maker` is the process that made the connection to be used, if there is one yet."""
    if (maker or (_serving_pids and _serving_pids[0]) or _pid[0]) != _pid[0]:
        raise RuntimeError(
            "gRPC cannot be used here after a fork; start worker processes with the "
            '"spawn" method, and connect inside each'
        )
