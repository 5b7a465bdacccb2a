"""The cache of built folders, which stays whole however its users are killed or race each other.

An entry is a folder named after what went into it, and each attempt to build it gets a new folder
inside that, so a process left from one attempt can never write into the next. A build counts once
it holds a manifest, which is written last and deleted first. One lock for each entry keeps builders
and removers apart, and whoever uses a build holds a shared lock on its manifest until it exits.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlmesh._rlmesh import RLMeshException
from rlmesh._venvs.processes import POLL_SECONDS, Stopped, check_stopped, say

Manifest = dict[str, Any]
_MANIFEST = "manifest.json"
_DIGITS = 12
_held: dict[Path, int] = {}


def cache_folder() -> Path:
    if chosen := os.environ.get("RLMESH_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    if os.path.isabs(shared := os.environ.get("XDG_CACHE_HOME", "")):
        return Path(shared, "rlmesh")
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "rlmesh"


@dataclass(frozen=True, slots=True)
class Build:
    """A finished build."""

    folder: Path
    manifest: Manifest
    """What its builder had to say of it."""
    last_used: float


@dataclass(frozen=True, slots=True)
class Entry:
    """One thing in the cache, whether or not it has been built."""

    folder: Path

    @classmethod
    def of(cls, label: str, inputs: object) -> Entry:
        digest = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
        return cls(cache_folder() / "environments" / f"{label}-{digest[:_DIGITS]}")

    @classmethod
    def every(cls) -> list[Entry]:
        """Only folders named as `of` names them count, so that no other is ever deleted."""
        found = (cache_folder() / "environments").glob("*-" + "[0-9a-f]" * _DIGITS)
        return [cls(folder) for folder in sorted(found)]

    @property
    def name(self) -> str:
        return self.folder.name

    def builds(self) -> list[Build]:
        """The finished builds. There are several only if one broke while it was in use."""
        found = []
        for file in self.folder.glob(f"*/{_MANIFEST}"):
            with contextlib.suppress(OSError, ValueError):
                found.append(
                    Build(file.parent, json.loads(file.read_bytes()), file.stat().st_mtime)
                )
        return sorted(found, key=lambda build: -build.last_used)

    def obtain(
        self,
        build: Callable[[Path], Manifest],
        stopped: Stopped,
        works: Callable[[Build], bool] = lambda _: True,
    ) -> Path:
        """A finished build that `works`. If there is none, `build` fills an empty folder."""
        try:
            if found := self._take(works):
                return found
            with self._locked(stopped):
                if found := self._take(works):
                    return found
                for entry in self.every():
                    entry._clear_if_abandoned()
                self._clear()
                return self._build(build)
        except OSError as error:
            raise RLMeshException(
                f"cannot build an environment in {self.folder.parent}: {error}; set "
                "RLMESH_CACHE_DIR to a folder that can be written and has room"
            ) from error

    def remove(self) -> None:
        import filelock

        try:
            with filelock.FileLock(f"{self.folder}.lock", blocking=False):
                self._clear()
        except filelock.Timeout:
            raise RLMeshException(f"{self.name} is being built") from None
        if self.folder.exists():
            raise RLMeshException(f"{self.name} is in use, or cannot be deleted")

    def _take(self, works: Callable[[Build], bool]) -> Path | None:
        for build in self.builds():
            if works(build) and _hold(build.folder / _MANIFEST):
                return build.folder
        return None

    def _build(self, build: Callable[[Path], Manifest]) -> Path:
        self.folder.mkdir(exist_ok=True)
        (folder := self.folder / os.urandom(4).hex()).mkdir()
        try:
            (draft := folder / "manifest.draft").write_text(json.dumps(build(folder)))
            _hold(draft.replace(folder / _MANIFEST))
        except BaseException:
            self._clear()
            raise
        return folder

    @contextlib.contextmanager
    def _locked(self, stopped: Stopped) -> Iterator[None]:
        import filelock

        self.folder.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.folder.parent).close()  # the error if it is read-only
        lock, told = filelock.FileLock(f"{self.folder}.lock"), False
        while True:
            check_stopped(stopped)
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=4 * POLL_SECONDS)
                break
            if not told:
                told = True
                say(f"Waiting for another process, which is building {self.name}")
        try:
            yield
        finally:
            lock.release()

    def _clear(self) -> None:
        """Delete each build that nobody uses. The caller has the lock."""
        for folder in self.folder.glob("*"):
            if _retire(folder / _MANIFEST):
                shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def _clear_if_abandoned(self) -> None:
        """Delete what a killed build has left, although nobody may ever ask for it again."""
        import filelock

        with (
            contextlib.suppress(OSError),  # somebody is building it, perhaps we are
            filelock.FileLock(f"{self.folder}.lock", blocking=False),
        ):
            if not self.builds():
                self._clear()


def _hold(manifest: Path) -> bool:
    """Mark a build as in use for as long as this process lives, unless it has just been removed."""
    if manifest not in _held:
        try:
            _held[manifest] = descriptor = os.open(manifest, os.O_RDONLY)
        except FileNotFoundError:
            return False
        os.set_inheritable(descriptor, True)  # in case this process becomes that Python by exec
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)
    with contextlib.suppress(OSError):  # a cache that is read-only can still be used
        os.utime(manifest)
    return manifest.exists()


def _retire(manifest: Path) -> bool:
    """Make a build count as unfinished, unless it is in use."""
    try:
        with manifest.open("r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:
                pass  # there are no locks here
            manifest.unlink()
    except OSError:
        pass
    return not manifest.exists()
