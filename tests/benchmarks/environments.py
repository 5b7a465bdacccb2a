"""Calls a function of this folder in a benchmark's own environment."""

import functools
import json
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from assets import cached, pip

from rlmesh._venvs.environment import Environment
from rlmesh.bench import get_protocol

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
PROGRAM = """
import importlib, json, pathlib, sys
folders, module, function, arguments = json.loads(sys.argv[1])
sys.path += folders
answer = getattr(importlib.import_module(module), function)(*arguments)
pathlib.Path("answer.json").write_text(json.dumps(answer))
"""


def interpreter_for(benchmark):
    """The interpreter for a benchmark's name, or for other requirements."""
    is_name = isinstance(benchmark, str)
    return Environment(get_protocol(benchmark).requirements if is_name else benchmark).prepare()


@functools.cache
def reference_packages():
    """A folder with torch and LeRobot, which LIBERO's official loops need and our env must not."""
    python = interpreter_for("libero").executable
    version = subprocess.check_output([python, "--version"], text=True).split()[1]

    def fill(folder):
        install = "--python", python, "install", "--no-compile", "--target", folder
        pip(*install, "--no-warn-conflicts", "torch==2.13.0", "draccus")
        pip(*install, "--no-deps", "--ignore-requires-python", "lerobot==0.7.1")

    return cached(f"references-{version}", fill)


def start(benchmark, function, *arguments, folder, references=False, variables=()):
    """Start the call in a process whose working directory is `folder`."""
    python = interpreter_for(benchmark)
    paths = [str(HERE), *([str(reference_packages())] if references else [])]
    request = json.dumps([paths, function.__module__, function.__name__, arguments])
    return subprocess.Popen(
        python.command(PROGRAM, request),
        env=python.variables(os.environ) | dict(variables),
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def call(benchmark, function, *arguments, **options):
    """What the function returns, after a trip through JSON."""
    with (
        tempfile.TemporaryDirectory() as folder,
        start(benchmark, function, *arguments, folder=folder, **options) as child,
    ):
        try:
            output, _ = child.communicate()
        finally:
            child.kill()
        assert child.returncode == 0, output
        return json.loads(Path(folder, "answer.json").read_text())


def call_meanwhile(*arguments, **options):
    """As `call`, but gives a future, so that a plain loop and a run take a core each."""
    return ThreadPoolExecutor(1).submit(call, *arguments, **options)
