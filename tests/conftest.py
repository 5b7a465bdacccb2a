import asyncio
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import hypothesis
import pytest
from rigs import RLMESH, Gate

import rlmesh
from rlmesh._secrets import _known_secrets

os.environ.setdefault("MUJOCO_GL", "osmesa")
os.environ |= {"HF_HUB_OFFLINE": "1", "UV_PYTHON_DOWNLOADS": "never"}
# So that child processes find rigs.py, and the same rlmesh as this one.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)
for variable in ("RLMESH_TOKEN", "RLMESH_TLS_CA", "RLMESH_ADDRESS", "RLMESH_VALIDATION_POLICY"):
    os.environ.pop(variable, None)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _forget_secrets():
    """A process remembers each token, so one test's would be redacted from another's messages."""
    _known_secrets.clear()


@pytest.fixture
def serve():
    """Starts a server in this process."""
    servers = []

    def start(env, address=None, **options):
        is_model = issubclass(env if isinstance(env, type) else type(env), rlmesh.Model)
        kind = rlmesh.ModelServer if is_model else rlmesh.EnvServer
        own = {"replicas": options.pop("replicas")} if "replicas" in options else {}
        servers.append(kind(env, address, options=rlmesh.ServeOptions(**options), **own))
        servers[-1].start()
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()


@pytest.fixture
def gate(serve):
    """After `serve`, so that it opens before the servers drain."""
    yield (gate := Gate())
    gate.open()


@pytest.fixture(params=["local", "served"])
def place(request, serve):
    """Gives what to pass as `env`, for an env in this thread or behind a socket."""
    return (lambda env: env) if request.param == "local" else (lambda env: serve(env).address)


@pytest.fixture(params=["local model", "served model"])
def host(request, serve):
    """Gives what to pass as `model`."""
    if request.param == "local model":
        return lambda model: model
    return lambda model: rlmesh.RemoteModel(serve(model).address)


@pytest.fixture(params=["sync", "async"])
def run(request):
    if request.param == "sync":
        return rlmesh.run
    return lambda *arguments, **keywords: asyncio.run(rlmesh.run_async(*arguments, **keywords))


@pytest.fixture
def write(tmp_path):
    def write_file(source, name="env.py"):
        (path := tmp_path / name).write_text(textwrap.dedent(source))
        return path

    return write_file


@pytest.fixture
def spawn(tmp_path):
    """Starts `rlmesh serve` in another process, and waits until it is ready."""
    children = []

    def start(*arguments, port=0, **variables):
        log = tmp_path / f"server{len(children)}.log"
        command = [*RLMESH, "serve", *map(str, arguments)]
        with log.open("w") as errors:
            child = subprocess.Popen(
                command + ([] if port is None else ["--port", str(port)]),
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=os.environ | variables,
            )
        children.append(child)
        ready = next((line for line in child.stdout if line.startswith("RLMesh serving")), None)
        assert ready, log.read_text()
        child.address, child.log = ready.split()[4], log
        return child

    yield start
    for child in children:
        child.kill()
        child.wait()
        child.stdout.close()


@pytest.fixture
def cli(tmp_path):
    def call(*arguments, status=0):
        command = [*RLMESH, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=100)
        assert done.returncode == status, done.stderr
        return done

    return call


@pytest.fixture
def python(write):
    """Runs a program in a fresh interpreter."""

    def call(source, **variables):
        command = [sys.executable, write(source, "program.py")]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | variables, timeout=100
        )
        assert done.returncode == 0, done.stderr
        return done

    return call


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """The folder where `crew.Walk` looks for faults to have, and notes that it was closed."""
    (folder := tmp_path / "faults").mkdir()
    monkeypatch.setenv("FAULTS", str(folder))
    return folder
