"""Meta-World MT10 through the command that the manual gives, with fewer episodes."""

import json
import subprocess
from pathlib import Path

import pytest
from conftest import RLMESH
from crew import eventually

EXAMPLE = Path(__file__).parents[2] / "examples" / "metaworld"
SUITE = [
    "suite",
    EXAMPLE / "experts.py",
    EXAMPLE / "mt10.toml",
    "--workers",
    "2",
    "--episodes",
    "4",
]


@pytest.mark.timeout(600)
def test_a_killed_suite_resumes_to_the_same_table_and_beats_a_weakened_expert(cli, tmp_path):
    unbroken = cli(*SUITE, "--out", "whole").stdout
    with subprocess.Popen([*RLMESH, *SUITE, "--out", tmp_path / "killed"]) as child:
        eventually(lambda: len(list(tmp_path.glob("killed/*/run.json"))) > 5, seconds=100)
        child.kill()

    assert cli(*SUITE, "--out", "killed").stdout == unbroken
    assert "caution" not in unbroken
    cli(*SUITE, "--model-kwargs", '{"noise": 2}', "--out", "weak")
    comparison = json.loads(cli("compare", "killed", "weak", "--json").stdout)
    assert (comparison["verdict"], comparison["paired"]) == ("better", True)
    assert comparison["a"] >= 0.9
