"""A server in a network namespace of its own, whose link cannot be reached, as in a container."""

import subprocess
import sys
from pathlib import Path

from rigs import idle

import rlmesh


def test_grpc_carries_on_where_the_link_cannot_be_had(run, tmp_path):
    address = f"unix://{tmp_path}/env"
    serve = [
        sys.executable,
        "-m",
        "rlmesh",
        "serve",
        "rigs:Studio",
        "--address",
        address,
    ]
    with subprocess.Popen(["unshare", "--map-root-user", "--net", *serve]) as server:
        try:
            with rlmesh.RemoteEnv(address) as env:
                assert run(idle(), env, seeds=[1]).total_steps == 4
                assert "memfd:rlmesh" not in Path(f"/proc/{server.pid}/maps").read_text()
        finally:
            server.kill()
