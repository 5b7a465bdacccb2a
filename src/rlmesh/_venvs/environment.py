"""Where an env runs: in this process, in a venv built for it, or in a Python that is named."""

from __future__ import annotations

import functools
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rlmesh._rlmesh import TargetError
from rlmesh._venvs.requirements import Requirements

if TYPE_CHECKING:
    from collections.abc import Callable

    from rlmesh._venvs.interpreter import Interpreter

_prepared: dict[tuple[Environment, Path], Interpreter] = {}
_preparing: dict[tuple[Environment, Path], threading.Lock] = {}


@dataclass(frozen=True, slots=True)
class Environment:
    """What an env's Python environment should be. Each machine prepares its own from this."""

    requirements: Requirements | None = None
    python: str | None = None
    """An existing one: an executable, a venv's or conda environment's folder, or a command."""

    def __post_init__(self) -> None:
        if self.python == "":
            raise TargetError("python is empty; name an executable, or the folder of a venv")
        if self.python is not None:
            object.__setattr__(self, "python", os.fspath(self.python))

    def is_current(self) -> bool:
        """Whether the env can run in this very process."""
        if self.python is None:
            return self.requirements is None or not self.requirements.unmet()
        from rlmesh._venvs.probe import locate

        try:
            return _is_this_interpreter(locate(self.python))
        except TargetError:  # `prepare` says why, and on another machine it may succeed
            return False

    def prepare(self, stopped: Callable[[], bool] = lambda: False) -> Interpreter:
        """Build the environment, or check the user's. Raises `Cancelled` once `stopped()`."""
        from rlmesh._venvs.cache import cache_folder
        from rlmesh._venvs.probe import locate
        from rlmesh._venvs.processes import POLL_SECONDS, check_stopped

        located = Environment(
            self.requirements, None if self.python is None else locate(self.python)
        )
        key = located, cache_folder()
        lock = _preparing.setdefault(key, threading.Lock())
        while not lock.acquire(timeout=POLL_SECONDS):
            check_stopped(stopped)
        try:
            if key not in _prepared or not os.path.isdir(_prepared[key].package_folder):
                _prepared[key] = located._prepare(stopped)
            return _prepared[key]
        finally:
            lock.release()

    def _prepare(self, stopped: Callable[[], bool]) -> Interpreter:
        from rlmesh._venvs.building import built_python
        from rlmesh._venvs.existing import checked_python
        from rlmesh._venvs.interpreter import Interpreter
        from rlmesh._venvs.linking import linked_package

        needs = (self.requirements or Requirements())._needs()
        if self.python is None:
            python = built_python(needs, stopped)
        else:
            python = checked_python(self.python, needs, stopped)
        return Interpreter(python.executable, str(linked_package(python, stopped)))


@functools.cache
def _is_this_interpreter(executable: str) -> bool:
    """Venvs share the binary that they were made from, so it is their prefixes that differ."""
    if executable == sys.executable:
        return True
    import sysconfig

    from rlmesh._venvs.probe import probe
    from rlmesh._venvs.processes import never

    python = probe(executable, never)
    same_abi: bool = python.suffix == sysconfig.get_config_var("EXT_SUFFIX")
    return same_abi and os.path.realpath(python.prefix) == os.path.realpath(sys.prefix)
