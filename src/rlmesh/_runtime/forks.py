"""Keeps rlmesh's signal handlers out of a child that an env or a model forks.

Such a child would ignore its own SIGTERM, or stop the server instead. Its parent may signal it
before it has run at all, so the signals are blocked from before the fork until it is ready.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
restorers: list[Callable[[], object]] = []
"""Functions that put back the signal handlers which rlmesh replaced. A child calls each in turn,
the latest first."""
_forking = threading.local()


def _block_signals() -> None:
    if restorers:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _unblock_signals() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _restore_handlers() -> None:
    try:
        while restorers:
            restorers.pop()()
    finally:
        _unblock_signals()


os.register_at_fork(
    before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_restore_handlers
)
