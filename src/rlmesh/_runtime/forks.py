"""Keeps rlmesh's signal handlers out of a child that an env or a model forks.

Such a child would ignore its own SIGTERM, or stop the server instead. Its parent may signal it
before it has run at all, so the signals are blocked from before the fork until it is ready.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable

STOPPING = (signal.SIGINT, signal.SIGTERM)
restorers: list[Callable[[], object]] = []
"""Each puts back what some handler has replaced. A child calls them all, the latest first."""
_forking = threading.local()


def _block() -> None:
    if restorers:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)


def _unblock() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _restore() -> None:
    try:
        while restorers:
            restorers.pop()()
    finally:
        _unblock()


os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_restore)
