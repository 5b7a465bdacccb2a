"""Messages between two processes on one host: small ones in packets, large in shared memory."""

from socket import socket
from typing import Any

from rlmesh._core.wire import Writer

def has_shared_memory() -> bool:
    """Whether this system can share memory in this way. Only Linux can, and a sandbox may not."""

class Waiter:
    """Blocks until a descriptor can be read. It first polls a moment, if that has been paying."""
    def __init__(self, spins: bool) -> None: ...
    def rests(self) -> bool:
        """Whether this wait is one that goes without polling."""
    def spin(self, fd: int) -> bool: ...
    def wait(self, fd: int) -> int: ...

class Link:
    """One end of a connected SOCK_SEQPACKET socket. Any thread may send; one at a time receives."""

    fault: str | None
    def __init__(self, socket: socket, limit: int, waiter: Waiter) -> None: ...
    def send(self, message: Writer, wait: bool) -> bool:
        """Returns False, having sent nothing, if the socket is full and it may not wait."""
    def receive(self, wait: bool = True) -> Any:
        """The next message; None once the link has ended; False if there is none yet."""
