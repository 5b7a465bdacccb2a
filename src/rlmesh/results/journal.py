"""Writing a run's folder, or a suite's.

Invariants:
- One writer holds a folder, by a lock that ends with its process.
- The header is replaced whole, and exists before the first episode's line.
- An episode is one `write` at the journal's end, so a kill tears at most the last line.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from rlmesh.results import store
from rlmesh.results.episode import EpisodeResult
from rlmesh.results.files import distinct_names, write_atomically
from rlmesh.results.store import Header, SuiteHeader, SuiteTask
from rlmesh.results.suite import SuiteResult

_LEASE_SECONDS = 10.0
_TABLES = {"table.md": SuiteResult.to_markdown, "table.tex": SuiteResult.to_latex}
_SUITE_FILES = (store.SUITE, store.HEADER, *_TABLES, "report.html", "command.json")


class FolderLock:
    """The lock by which one writer holds the folder of a run or a suite.

    It ends with its process, so a run that was killed can be resumed. `other_kind` names the file
    that would show the folder to hold a suite instead of a run, or the reverse.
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
                raise _in_use_error(folder) from None
            except OSError:  # Lustre's `noflock` and some NFS mounts refuse it, with various codes
                _take_lease(folder, holding)
            else:  # closing is not enough if an env has forked
                holding.callback(fcntl.flock, file, fcntl.LOCK_UN)
            self.release = holding.pop_all().close


def _take_lease(folder: Path, holding: contextlib.ExitStack) -> None:
    """Hold the folder by a lease, which is a file that its holder keeps touching.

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
        raise _in_use_error(folder) from None
    holding.callback(lease.release)


def _in_use_error(folder: Path) -> RuntimeError:
    return RuntimeError(f"another run is writing to {folder}; give another `out`")


def _refusal(folder: Path, why: str, *, may_force: bool = False) -> ValueError:
    forcing = ", or pass force_resume=True (--force-resume) if it is the same" * may_force
    return ValueError(
        f"cannot resume {folder}, which holds another run: {why}. Give another `out` for a new "
        f"run{forcing}"
    )


class Journal:
    """One run's folder: it reads what is saved there, and appends episodes as they finish.

    It takes no `lock` for a task of a suite, whose SuiteFolder holds one for them all.
    """

    def __init__(self, out: str | os.PathLike[str], *, lock: bool) -> None:
        self.folder = Path(out).expanduser().absolute()  # an env may change the working directory
        self.header: Header | None = None
        """The saved header, if it has episodes to resume from; after `begin`, this run's."""
        self.saved: dict[int, EpisodeResult] = {}
        """The saved episodes by index, less the errored and cut-short, which are played again."""
        self._path, self._size, self._fd = self.folder / store.JOURNAL, 0, -1
        if lock and (self.folder.parent / store.SUITE).exists():  # whose writer covers this one
            FolderLock(self.folder.parent, store.HEADER).release()
        self._lock = FolderLock(self.folder, store.SUITE) if lock else None
        try:
            self._read()
        except BaseException:
            self.close()
            raise

    def _read(self) -> None:
        written = self._path.exists() and self._path.stat().st_size
        if not (self.folder / store.HEADER).exists():
            if written:
                raise ValueError(
                    f"{self._path} has no {store.HEADER} beside it; give another `out`"
                )
            return
        header = store.read_document(self.folder / store.HEADER, Header)
        episodes, size = store.read_journal(self._path) if written else ({}, 0)
        self.saved = {i: one for i, one in episodes.items() if not (one.error or one.cut_short)}
        if self.saved:  # else there is nothing to lose, and the user may well have mended a bug
            self.header, self._size = header, size

    def refusal(self, why: str, *, may_force: bool) -> ValueError:
        """The error that refuses to resume this folder, for this reason."""
        return _refusal(self.folder, why, may_force=may_force)

    def begin(self, header: Header) -> None:
        """Drop any torn last line, write the header, and be ready to append."""
        self.folder.mkdir(exist_ok=True)
        self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        os.ftruncate(self._fd, self._size)
        if self._size and os.pread(self._fd, 1, self._size - 1) != b"\n":
            self._size += os.write(self._fd, b"\n")
        header.write(self.folder / store.HEADER)
        self.header = header

    def update(self, **fields: object) -> None:
        """Change these fields of the header, and write it again if it then differs."""
        assert self.header is not None
        if (header := msgspec.structs.replace(self.header, **fields)) != self.header:
            header.write(self.folder / store.HEADER)
            self.header = header

    def append(self, episode: EpisodeResult) -> None:
        rest = line = store.line_of(episode)
        try:
            while rest := rest[os.write(self._fd, rest) :]:
                pass
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, self._size)
            why = f"{error.strerror}; the episodes so far are saved, and the same call resumes"
            raise OSError(error.errno, why, str(self._path)) from None
        self._size += len(line)

    def close(self) -> None:
        fd, self._fd, lock, self._lock = self._fd, -1, self._lock, None
        with contextlib.ExitStack() as closing:
            if lock is not None:
                closing.callback(lock.release)
            if fd >= 0:
                closing.callback(os.close, fd)
                os.fsync(fd)


class SuiteFolder:
    """A suite's folder: a saved run for each task, in a folder of its own, and the list of them."""

    def __init__(self, out: str | os.PathLike[str], episodes: Mapping[str, int]) -> None:
        self._folder = Path(out).expanduser().absolute()
        self._lock = FolderLock(self._folder, store.HEADER)
        try:
            self._write_task_list(episodes)
        except BaseException:
            self._lock.release()
            raise
        self.tasks = {name: path for name, (path, _) in store.task_folders(self._folder).items()}

    def _journal_sizes(self) -> dict[Path, int]:
        """The size of each task's journal that has anything in it."""
        sizes = {path: path.stat().st_size for path in self._folder.glob(f"*/{store.JOURNAL}")}
        return {path: size for path, size in sizes.items() if size}

    def _write_task_list(self, episodes: Mapping[str, int]) -> None:
        """Give each task a folder. Saved tasks keep theirs, and none of them may be left out."""
        path, folders = self._folder / store.SUITE, dict[str, str]()
        self._sizes_before = self._journal_sizes()
        self._listed_before = path.read_bytes() if path.exists() and self._sizes_before else None
        listed = store.task_folders(self._folder) if self._listed_before else {}
        for name, (folder, _) in listed.items():
            if folder / store.JOURNAL in self._sizes_before:
                folders[name] = folder.name
                if name not in episodes:
                    raise _refusal(self._folder, f"it has the task {name!r} too")
        taken = (*folders.values(), *_SUITE_FILES)
        folders |= distinct_names((name for name in episodes if name not in folders), taken)
        tasks = {name: SuiteTask(folders[name], count) for name, count in episodes.items()}
        SuiteHeader(tasks=tasks).write(path)

    def close(self) -> None:
        """Write the tables from what is on disk. A resume that was refused changes nothing."""
        try:
            if self._listed_before and self._journal_sizes() == self._sizes_before:
                write_atomically(self._folder / store.SUITE, self._listed_before)
            result = SuiteResult.load(self._folder)
            for name, form in _TABLES.items() if result.num_episodes else ():
                write_atomically(self._folder / name, form(result))
        finally:
            self._lock.release()
