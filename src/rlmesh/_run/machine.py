"""What this machine has to give to workers."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
from pathlib import Path


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def available_memory() -> float:
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()):
            return int(found[1])
    return math.inf
