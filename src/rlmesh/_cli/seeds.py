"""Seeds as people type them: `7`, `1, 2, 3` or `0..99`."""

from __future__ import annotations

import re

_PART = re.compile(r"(-?[0-9]+)(?:\.\.(-?[0-9]+))?")
_MOST = 10_000_000


def parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in re.split(
        r"[,\s]+", re.sub(r"\s*\.\.\s*", "..", text).strip("\ufeff[], \t\r\n\xa0")
    ):
        found = _PART.fullmatch(part)
        if not found or (last := int(found[2] or found[1])) < (first := int(found[1])):
            raise ValueError(f"{part!r} is no seed or range; write 7, 1,2,3 or 0..99")
        if len(seeds) + last - first >= _MOST:
            raise ValueError(f"there may be at most {_MOST:,} seeds")
        seeds += range(first, last + 1)
    return seeds
