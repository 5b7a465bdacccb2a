"""Another Python that can import this rlmesh: how to start it, and how to call a function in it."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar, cast

from rlmesh._rlmesh import RLMeshException, add_note, with_trace, without_trace
from rlmesh._secrets import redact
from rlmesh._venvs.processes import (
    Stopped,
    child,
    has_ended,
    how_it_ended,
    never,
    without_our_python,
)

T = TypeVar("T")
# `-c` puts the current folder first on the path, where it could hide any package.
_START = (
    "import sys; sys.path[:] = dict.fromkeys(filter(None, [sys.argv.pop(1), *sys.path])); "
    "exec(sys.argv.pop(1))"
)
_ANSWER = "from rlmesh._venvs.interpreter import _answer; _answer(*map(int, sys.argv[1:]))"


@dataclass(frozen=True, slots=True)
class Interpreter:
    """A Python in which `import rlmesh` gives this very build."""

    executable: str
    package_folder: str
    """A folder that holds rlmesh and nothing else, and goes first on the path."""

    def command(self, program: str, *arguments: str) -> list[str]:
        """The command to run `program` as `-c` does, but with no current folder on the path."""
        return [self.executable, "-c", _START, self.package_folder, program, *arguments]

    def variables(self, base: Mapping[str, str]) -> dict[str, str]:
        """Its environment variables, given the caller's. Through them its children find rlmesh."""
        programs = [os.path.dirname(self.executable), base.get("PATH") or os.defpath]
        own = {"PYTHONPATH": self.package_folder, "PATH": os.pathsep.join(programs)}
        return without_our_python(base) | own

    def call(self, function: Callable[..., T], *arguments: object, stopped: Stopped = never) -> T:
        """Call a module's function in a new process. What it prints goes to standard error."""
        with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as reply:
            pickle.dump((function, arguments), request)
            request.seek(0)
            files = request.fileno(), reply.fileno()
            command, variables = self.command(_ANSWER, *map(str, files)), self.variables(os.environ)
            with child(command, env=variables, stdout=2, pass_fds=files) as process:
                while not has_ended(process, stopped):
                    pass
            reply.seek(0)
            if process.returncode or not (answer := reply.read()):
                raise RLMeshException(
                    f"{self.executable} {how_it_ended(process.returncode)} before it had answered; "
                    "anything that it printed is above"
                )
        outcome = pickle.loads(answer)
        if isinstance(outcome, _Failure):
            raise outcome.error()
        return cast(T, outcome)


class _Message(str):
    """Text that a KeyError, which shows the repr of its argument, shows as it is."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, slots=True)
class _Failure:
    """An exception as plain data, since its own class may exist only where it was raised."""

    kinds: list[tuple[str, str]]
    """The module and name of its class and each ancestor, if built in or rlmesh's."""
    name: str
    message: str
    trace: str
    notes: list[str]

    @classmethod
    def of(cls, error: BaseException) -> _Failure:
        kinds = [
            (kind.__module__, kind.__qualname__)
            for kind in type(error).__mro__
            if kind.__module__.partition(".")[0] in ("builtins", "rlmesh")
            and issubclass(kind, Exception)
            and kind is not Exception
        ]
        trace = "".join(traceback.format_exception(error))
        notes = [str(note) for note in getattr(error, "__notes__", ())]
        message = redact(without_trace(error))
        return cls(kinds, type(error).__qualname__, message, redact(trace), notes)

    def error(self) -> Exception:
        """The nearest kind of exception that can be made from a message."""

        def text(name: str) -> str:
            named = self.message if name == self.name else f"{self.name}: {self.message}"
            return _Message(with_trace(named, self.trace))

        error: Exception = RLMeshException(text("RLMeshException"))
        for module, name in reversed(self.kinds):
            with contextlib.suppress(AttributeError, TypeError):
                error = getattr(importlib.import_module(module), name)(text(name))
        for note in self.notes:
            add_note(error, note)
        return error


def _answer(request: int, reply: int) -> None:
    """The other end of `Interpreter.call`."""
    import ctypes

    for descriptor in (request, reply):
        os.set_inheritable(descriptor, False)
    try:
        with open(request, "rb") as file:
            function, arguments = pickle.load(file)
        answer = pickle.dumps(function(*arguments))
    except BaseException as error:
        answer = pickle.dumps(_Failure.of(error))
    with open(reply, "wb") as file:
        file.write(answer)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(0)  # a simulator may leave threads that never end, or crash as it is unloaded
