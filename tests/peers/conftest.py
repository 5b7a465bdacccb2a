"""Other implementations: rlmesh 0.1.0, Node.js and grpcurl. `.ci/peers` installs the programs."""

import os
import pickle
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PORTABLE = Path(__file__).with_name("portable.py")


def program(name):
    path = os.pathsep.join([os.environ["PATH"], str(ROOT / "build" / "tools" / "bin")])
    return shutil.which(name, path=path) or pytest.fail(f"{name} is missing; run .ci/peers")


def finish(*command, succeeds=True, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, **keywords)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout if succeeds else done.stderr


@pytest.fixture
def launch(tmp_path):
    """Starts a server whose first line ends with its address, and gives that."""
    children = []

    def start(*command):
        log = tmp_path / f"peer{len(children)}.log"
        with log.open("w") as errors:
            child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
        children.append(child)
        ready = child.stdout.readline()
        assert ready, log.read_text()
        return ready.split()[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()
        child.stdout.close()


@pytest.fixture(scope="session")
def reference():
    """The command that runs portable.py on rlmesh 0.1.0, which needs a venv of its own."""
    home = ROOT / "build" / "reference"
    python = home / "bin" / "python"
    if not (home / "ready").exists():
        venv.create(home, with_pip=True, clear=True)
        packages = ["rlmesh==0.1.0", "gymnasium", "pillow", "typing_extensions"]
        finish(python, "-m", "pip", "install", "--quiet", *packages)
        (home / "ready").touch()
    return python, "-E", PORTABLE  # -E, or a PYTHONPATH could put our rlmesh first


@pytest.fixture
def their_env(reference, launch):
    """Serves one of `portable.ENVS` with rlmesh 0.1.0."""
    return lambda name: launch(*reference, "env", name)


@pytest.fixture
def their_model(reference, launch, tmp_path_factory):
    """Serves one of `portable.MODELS` with rlmesh 0.1.0."""
    folder = tmp_path_factory.mktemp("socket")
    return lambda name: launch(*reference, "model", name, f"unix://{folder / name}")


@pytest.fixture
def they(reference, tmp_path):
    """Calls a function of portable.py on rlmesh 0.1.0, and gives what it returns."""

    def call(function, *arguments, **keywords):
        (file := tmp_path / "call").write_bytes(pickle.dumps((arguments, keywords)))
        finish(*reference, "call", function.__name__, file)
        return pickle.loads(file.read_bytes())

    return call


@pytest.fixture(scope="session")
def node_example():
    folder = ROOT / "examples" / "node"
    installed = folder / "node_modules" / ".package-lock.json"
    wanted = folder / "package-lock.json"
    if not installed.exists() or installed.stat().st_mtime < wanted.stat().st_mtime:
        finish(program("npm"), "ci", "--no-audit", "--no-fund", cwd=folder)
    return folder


@pytest.fixture
def node_client(node_example):
    def call(*arguments, succeeds=True, **variables):
        command = program("node"), node_example / "client.js", *map(str, arguments)
        return finish(*command, succeeds=succeeds, env=os.environ | variables)

    return call


@pytest.fixture
def node_env(node_example, launch):
    return launch(program("node"), node_example / "server.js", "0")


@pytest.fixture
def grpcurl():
    return lambda *arguments, **keywords: finish(program("grpcurl"), *arguments, **keywords)
