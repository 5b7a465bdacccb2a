"""Turns Ctrl-C and SIGTERM into an orderly stop, even while the main thread is stuck in a call."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator

from rlmesh._remote.server.lifecycle import Lifecycle
from rlmesh._runtime.forks import STOP_SIGNALS, restorers
from rlmesh._runtime.future import Interruption
from rlmesh._runtime.owner_thread import OwnerThread


@contextlib.contextmanager
def stop_on_signals(endpoint: Lifecycle, thread: OwnerThread) -> Iterator[None]:
    """Within this block, SIGINT and SIGTERM stop the endpoint. Only the main thread can do it.

    A call on `thread` that outlasts the drain timeout is interrupted. After SIGINT the block ends
    in KeyboardInterrupt; after SIGTERM it just ends.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    returned = threading.Event()
    overdue = False

    def handle(number: int, frame: object) -> None:
        if overdue:
            if thread.running is not None:
                raise Interruption("the server stopped before the call had finished")
            return
        again = bool(received)
        received.append(number)
        if again and number == signal.SIGINT:
            raise KeyboardInterrupt

    def interrupt_call() -> None:
        nonlocal overdue
        overdue = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def watch() -> None:
        """Stop the endpoint as soon as a signal comes, and exit if SIGTERM's stop then hangs."""
        # Python runs handlers only on the main thread, between bytecodes. The byte comes at once.
        with reader:
            while (data := reader.recv(1)) and data[0] not in STOP_SIGNALS:
                pass
            if overdue or not data:
                return
            endpoint.stop()
            endpoint.stopped.wait()
            if not returned.wait(1) and data[0] == signal.SIGTERM:
                print(
                    "rlmesh: a call has not returned in time; exiting", file=sys.stderr, flush=True
                )
                os._exit(0)

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    previous_fd = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    endpoint.on_overdue = interrupt_call

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(previous_fd)

    restorers.append(restore)
    threading.Thread(target=watch, name="rlmesh-signals", daemon=True).start()
    try:
        with contextlib.suppress(Interruption):
            yield
    finally:
        endpoint.on_overdue = lambda: None
        returned.set()
        restore()
        with contextlib.suppress(ValueError):  # this is a forked child, which has called it
            restorers.remove(restore)
        writer.close()
    if signal.SIGINT in received:
        raise KeyboardInterrupt
