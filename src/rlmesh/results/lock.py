"""The lock by which one writer holds the folder of a run or a suite."""

from __future__ import annotations

import contextlib
import fcntl
from pathlib import Path

from rlmesh.results import store

_LEASE_SECONDS = 10.0


class FolderLock:
    """It ends with its process, so a run that was killed can be resumed.

    `other_kind` names the file that would show the folder to hold something else.
    """

    def __init__(self, folder: Path, other_kind: str) -> None:
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"out must be a folder, but {folder} is a file")
        if (folder / other_kind).exists():
            held = "a suite" if other_kind == store.SUITE else "a single run"
            raise ValueError(f"{folder} already holds {held}; give another `out`")
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as holding:
            # NFS locks only a file that is open for writing.
            file = holding.enter_context((folder / ".lock").open("ab"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _taken(folder) from None
            except OSError:  # Lustre's `noflock` and some NFS mounts refuse it, with various codes
                _take_lease(folder, holding)
            else:  # closing is not enough if an env has forked
                holding.callback(fcntl.flock, file, fcntl.LOCK_UN)
            self.release = holding.pop_all().close


def _take_lease(folder: Path, holding: contextlib.ExitStack) -> None:
    """A lease is a file that its holder keeps touching.

    It is taken over at once from a dead process of this machine, and from any other when it has
    been seen to lie untouched for `_LEASE_SECONDS`, as when a job is queued again on another node.
    """
    import filelock

    lease = filelock.SoftFileLease(
        folder / ".lease",
        lease_duration=_LEASE_SECONDS,
        heartbeat_interval=_LEASE_SECONDS / 10,
        thread_local=False,
    )
    try:
        lease.acquire(timeout=1.2 * _LEASE_SECONDS)
    except filelock.Timeout:
        raise _taken(folder) from None
    holding.callback(lease.release)


def _taken(folder: Path) -> RuntimeError:
    return RuntimeError(f"another run is writing to {folder}; give another `out`")
