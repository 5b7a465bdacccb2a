"""Naming and writing the files of a run, whatever users have called things."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path


def file_name(name: str) -> str:
    """The name made safe as one part of a path."""
    return re.sub(r"[^\w.-]|^[.-]", "_", name, flags=re.ASCII)[:80] or "_"


def distinct_names(names: Iterable[str], taken: Iterable[str] = ()) -> dict[str, str]:
    """A file name for each, such that none clash even where case is ignored."""
    used, chosen = {name.casefold() for name in taken}, {}
    for name in names:
        chosen[name], number = file_name(name), 1
        while chosen[name].casefold() in used:
            chosen[name] = f"{file_name(name)[:70]}-{(number := number + 1)}"
        used.add(chosen[name].casefold())
    return chosen


def videos_of(run: Path, episode: int) -> Path:
    """Where a saved run keeps that episode's videos, one for each camera."""
    return run / "videos" / f"ep{episode:05d}"


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Write a file atomically.

    It holds its old content or its new, whenever the process or the machine stops.
    """
    target = Path(os.path.realpath(path))
    data = content.encode() if isinstance(content, str) else content
    if Path(path).exists() and not Path(path).is_file():  # such as /dev/stdout
        Path(path).write_bytes(data)
        return
    temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        temporary.unlink(missing_ok=True)
