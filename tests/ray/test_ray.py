"""Real Ray, with no dashboard or usage statistics, in namespaces that end with the test."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import rlmesh

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]


@pytest.mark.timeout(400)
def test_runs_on_a_cluster_of_two_nodes_and_survives_losing_one():
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RLMESH_SAME_HOST": "off"}
    rlmesh.run(rlmesh.RANDOM_SAMPLE, str(Path(__file__).with_name("pinned.py")))  # while online

    done = subprocess.run(
        [*ISOLATED, sys.executable, Path(__file__).with_name("cluster.py")],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=380,
    )

    assert (done.returncode, done.stdout.count("PASSED")) == (0, 8), done.stdout + done.stderr
