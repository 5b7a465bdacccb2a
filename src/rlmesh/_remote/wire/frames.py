"""The JSON in which `x.skip_frames.v1` names frames, and says when a model reads them."""

from __future__ import annotations

import functools
import json

from rlmesh._episode.frames import Frames, Reads

_MAX_TEXT = 1 << 16


@functools.lru_cache(maxsize=256)
def write_frames(frames: Frames) -> str:
    return json.dumps(sorted(frames, key=repr))


@functools.lru_cache(maxsize=256)
def read_frames(text: str) -> Frames:
    """Raises ValueError unless `text` is a list of paths."""
    if len(text) > _MAX_TEXT:
        raise ValueError(f"a list of unread frames may have {_MAX_TEXT} characters")
    try:
        return frozenset(map(tuple, json.loads(text or "[]")))
    except (TypeError, RecursionError) as error:
        raise ValueError(f"the unread frames are not a list of paths: {error}") from None


def write_reads(reads: Reads) -> str:
    return json.dumps(list(reads.items()))


def read_reads(text: str) -> Reads:
    """The reverse of `write_reads`."""
    return {tuple(path): [*map(int, lags)] for path, lags in json.loads(text)}
