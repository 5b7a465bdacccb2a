"""How a command prints: an error as one line, and nothing but its result on standard output."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import click

from rlmesh._rlmesh import without_trace
from rlmesh._secrets import redact

_PACKAGE = Path(__file__).parents[1]


def error_line(error: BaseException) -> str:
    """Describe an error in one line, without secrets, with its innermost place in user code."""
    text = without_trace(error)
    if isinstance(error, click.ClickException):
        return " ".join(redact(error.format_message()).split())
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_file()
        and not Path(frame.filename).is_relative_to(_PACKAGE)
        and not Path(frame.filename).is_relative_to(sys.prefix)
        and not Path(frame.filename).is_relative_to(sys.base_prefix)
    ]
    where = [f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}"] if frames else []
    if frames or not text or isinstance(error, LookupError | SyntaxError | SystemExit):
        text = f"{type(error).__name__}: {text}"
    details = "; ".join([*where, *getattr(error, "__notes__", ())])
    return " ".join(redact(text).split()) + (f" ({redact(details)})" if details else "")


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send standard output to stderr meanwhile, by descriptor, as simulators print from C too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
