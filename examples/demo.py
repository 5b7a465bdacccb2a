"""Serves an env in one process, and evaluates a policy on it from this one.

python examples/demo.py
"""

import subprocess
import sys
from pathlib import Path

from reach.policy import SpotSeeker

import rlmesh

env_file = Path(__file__).parent / "reach" / "env.py"
command = [sys.executable, "-m", "rlmesh", "serve", env_file, "--port", "0"]

with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        announcement = server.stdout.readline()  # RLMesh serving env on ADDRESS ...
        print(announcement)
        with rlmesh.RemoteEnv(announcement.split()[4]) as env:
            adapter = rlmesh.adapters.resolve_from_contract(env.env_contract, SpotSeeker.spec)
            print(adapter.describe(), end="\n\n")
            print(rlmesh.run(SpotSeeker, env, seeds=range(50)))
    finally:
        server.terminate()
