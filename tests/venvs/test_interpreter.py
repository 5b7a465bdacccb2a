"""Starting another interpreter, and calling a function in it."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from rigs import ROOT

import rlmesh
from rlmesh._rlmesh import Cancelled, RLMeshException, TargetError, without_trace
from rlmesh._venvs.environment import Environment
from rlmesh._venvs.extensions import BUILD_REQUIREMENTS


@pytest.fixture
def interpreter(tmp_path, monkeypatch):
    monkeypatch.setenv("RLMESH_CACHE_DIR", str(tmp_path / "cache"))
    return Environment(python=sys.executable).prepare()


def test_a_command_gets_its_arguments_and_its_children_find_rlmesh(interpreter, write, tmp_path):
    write("raise ImportError", "multiprocessing.py")
    program = (
        "import multiprocessing, os, subprocess, sys; print(__name__, sys.argv[1:], flush=True); "
        "subprocess.run([sys.executable, '-c', 'import rlmesh; print(rlmesh.__file__)'], cwd='/')"
    )

    printed = subprocess.check_output(
        interpreter.command(program, "-a", "b c"),
        env=interpreter.variables({**os.environ, "PYTHONHOME": "/nowhere"}),
        cwd=tmp_path,
        text=True,
    )

    heading, file = printed.splitlines()
    assert heading == "__main__ ['-a', 'b c']"
    assert Path(file).is_relative_to(interpreter.package_folder)
    assert os.path.samefile(file, rlmesh.__file__)


def test_a_call_gives_its_result_and_prints_to_standard_error(interpreter, capfd):
    result = interpreter.call(eval, "print('loading') or bytes(10**6)")

    assert (result, *capfd.readouterr()) == (bytes(10**6), "", "loading\n")


@pytest.mark.parametrize(
    ("program", "kind", "message"),
    [
        ("{}['door']", KeyError, "'door'"),
        ("input()", EOFError, "EOF when reading a line"),
        ("from rlmesh._rlmesh import TargetError; raise TargetError('no')", TargetError, "no"),
        ("class Mine(OSError): pass\nraise Mine('no')", OSError, "Mine: no"),
        ("import json; json.loads('')", ValueError, "JSONDecodeError: Expecting value"),
        ("b'\\xff'.decode()", UnicodeError, "UnicodeDecodeError: 'utf-8' codec"),
        ("raise SystemExit(0)", RLMeshException, "SystemExit: 0"),
    ],
)
def test_an_exception_is_raised_here_with_its_traceback(interpreter, program, kind, message):
    with pytest.raises(kind, match="Traceback") as raised:
        interpreter.call(exec, program)

    assert type(raised.value) is kind
    assert without_trace(raised.value).startswith(message)
    assert "Traceback" not in without_trace(raised.value)


@pytest.mark.parametrize(
    ("program", "message"),
    [("os._exit(0)", "exited with status 0"), ("os.kill(os.getpid(), 9)", "killed by signal 9")],
)
def test_a_crash_is_an_error(interpreter, program, message):
    with pytest.raises(RLMeshException, match=f"{message}.* before it had answered"):
        interpreter.call(exec, f"import os; {program}")


def test_a_thread_that_never_ends_does_not_hold_up_the_answer(interpreter):
    program = "import threading as t; t.Thread(target=t.Event().wait).start()"

    assert interpreter.call(exec, program) is None


def test_a_call_can_be_stopped(interpreter):
    with pytest.raises(Cancelled):
        interpreter.call(exec, "import signal; signal.pause()", stopped=lambda: True)


def test_a_call_that_holds_the_gil_dies_with_its_caller(interpreter):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hog = f"import socket; s = socket.create_connection({listener.getsockname()}); 9**9**9"
        program = f"import pickle; pickle.loads({pickle.dumps(interpreter)}).call(exec, {hog!r})"
        with subprocess.Popen([sys.executable, "-c", program]) as caller:
            connection, _ = listener.accept()
            caller.kill()

    with connection:
        assert connection.recv(1) == b""


def test_the_core_is_compiled_again_with_the_tools_that_first_built_it():
    project = msgspec.toml.decode((ROOT / "pyproject.toml").read_bytes())

    assert list(BUILD_REQUIREMENTS) == project["build-system"]["requires"]
