"""Finds the interpreter that a user has named, and asks it what it is."""

from __future__ import annotations

import json
import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from rlmesh._rlmesh import Cancelled, TargetError
from rlmesh._venvs.processes import Stopped, check_stopped, how_it_ended, run

_SECONDS = 60
# Any Python can run this, even one that is much too old.
_PROGRAM = """
import sys
sys.path[:] = filter(None, sys.path)
import json, platform, sysconfig
print("\\nrlmesh-probe " + json.dumps({
    "executable": sys.executable,
    "prefix": sys.prefix,
    "version": platform.python_version().rstrip("+"),
    "suffix": sysconfig.get_config_var("EXT_SUFFIX") or "",
    "path": sys.path,
    "headers": sysconfig.get_path("include"),
    "compiler": sysconfig.get_config_var("CC") or "cc",
}))
"""


@dataclass(frozen=True, slots=True)
class Python:
    """What an interpreter says of itself."""

    executable: str
    prefix: str
    version: str
    suffix: str
    """How the names of its compiled modules end, which tells its ABI and its platform."""
    path: list[str]
    headers: str
    compiler: str

    @property
    def is_standard(self) -> bool:
        """Whether it is CPython with the GIL, on which the compiled core counts."""
        return bool(re.match(r"\.cpython-\d+d?-", self.suffix))


def locate(python: str) -> str:
    """The executable that `python=` names. Links stay unresolved, as a venv's Python is one."""
    given = os.path.expanduser(python)
    # A folder comes first, as a venv may be called `env`, which is also a command.
    for candidate in (f"{given}/bin/python", f"{given}/bin/python3", given):
        if found := shutil.which(candidate):
            return os.path.abspath(found)
    if os.path.isdir(given):
        problem = "is a folder without a working bin/python"
    elif os.path.lexists(given):
        problem = "cannot be run"
    else:
        problem = "does not exist" if os.sep in given else "is not on the PATH"
    raise TargetError(
        f"the Python {python!r} {problem}; name an executable, or the folder of a venv or of a "
        "conda environment"
    )


def probe(executable: str | Path, stopped: Stopped) -> Python:
    """Run an interpreter to learn about it. If it is none, that is a TargetError."""
    deadline = time.monotonic() + _SECONDS
    try:
        status, printed = run(
            [executable, "-B", "-c", _PROGRAM], lambda: stopped() or time.monotonic() > deadline
        )
    except Cancelled:
        check_stopped(stopped)
        problem = f"it did not answer within {_SECONDS} s"
    except OSError as error:
        problem = str(error.strerror)
    else:
        if answer := re.search(r"^rlmesh-probe (\{.*\})$", printed, re.MULTILINE):
            return Python(**json.loads(answer[1]))
        said = " ".join(printed.split())[:300]
        problem = f"it {how_it_ended(status)}" + (f", saying: {said}" if said else "")
    raise TargetError(f"{executable} is not a working Python: {problem}")
