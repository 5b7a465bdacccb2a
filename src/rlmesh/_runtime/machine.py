"""Counts this machine's cores and free memory, within the limits that Docker or Slurm has set."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in some files of a cgroup. "max" and -1, which mean no limit, are left out."""
    words = (word for name in names for word in _read(folder / name).split())
    return [int(word) for word in words if word.isdecimal()]


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in version 1 or 2.

    In a container some do not exist, as its own cgroup is mounted at the top.
    """
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = _ROOT / "sys/fs/cgroup" / (controllers and controller)
            own = Path(path.lstrip("/"))
            yield from (top / one for one in (own, *own.parents))


def cores() -> int:
    """How many cores this process may keep busy."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for folder in _cgroups("cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                count = min(count, math.ceil(quota / period))
    return count


def available_memory() -> float:
    """The free bytes. Cached files count as free, since the kernel drops them to make room."""
    found = re.search(r"MemAvailable:\s*(\d+)", _read(_ROOT / "proc/meminfo"))
    available = int(found[1]) * 1024 if found else math.inf
    for folder in _cgroups("memory"):
        if limits := _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes"):
            used = sum(_numbers(folder, "memory.current", "memory.usage_in_bytes"))
            counts = dict(re.findall(r"(\w+) (\d+)", _read(folder / "memory.stat")))
            names = "active_file", "inactive_file"
            cached = sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in names)
            available = min(available, min(limits) - used + cached)
    return available
