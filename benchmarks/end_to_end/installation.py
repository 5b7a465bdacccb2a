"""Installs what the race needs, once, in the cache that the tests of the benchmarks use."""

import json
import os
import subprocess
import time
from pathlib import Path

import msgspec
from assets import CACHE, cached, pip

from rlmesh._venvs.environment import Environment
from rlmesh._venvs.requirements import Requirements

LEROBOT = "0.7.1"
# Its `dataset` extra, which `lerobot-eval` imports, without the video decoder that it never calls.
PACKAGES = f"""lerobot[evaluation]=={LEROBOT} torch==2.14.1 torchvision==0.29.1
datasets>=4.8,<6 pandas<3.2 pyarrow<30 jsonlines<5""".split()
PROJECT = Path(__file__).parents[2] / "pyproject.toml"
OWN_CACHE = CACHE / "end-to-end"
PREPARE = """
import sys
from rlmesh._venvs.environment import Environment
from rlmesh.bench import get_protocol
print(Environment(get_protocol(sys.argv[1]).requirements).prepare().executable)
"""


def policy_interpreter():
    """A Python with LeRobot and this rlmesh, but with no simulator."""

    def fill(folder):
        python = Environment(Requirements(python="==3.12.*")).prepare()  # LeRobot needs 3.12
        subprocess.run([python.executable, "-m", "venv", "--without-pip", folder], check=True)
        own = msgspec.toml.decode(PROJECT.read_bytes())["project"]["dependencies"]
        pip("--python", folder, "install", *PACKAGES, *own)

    return Environment(python=cached(f"lerobot-{LEROBOT}", fill)).prepare()


def simulator_packages(python, benchmark):
    """The packages' folder in the environment that rlmesh builds, and how long it first took."""
    began = time.perf_counter()
    command, variables = python.command(PREPARE, benchmark), python.variables(os.environ)
    root = Path(subprocess.check_output(command, env=variables, text=True).strip()).parents[1]
    if not (note := root / "build-seconds.json").exists():
        note.write_text(json.dumps(time.perf_counter() - began))
    return next(root.glob("lib/python*/site-packages")), json.loads(note.read_text())
