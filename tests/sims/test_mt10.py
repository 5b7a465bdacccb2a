"""Meta-World MT10 through the command that the manual gives, with fewer episodes."""

import json
import subprocess
from pathlib import Path

import pytest
from crew import eventually
from rigs import RLMESH

import rlmesh.bench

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


def test_a_real_run_gets_a_record_that_is_rejected_once_a_row_is_edited(cli, tmp_path):
    task = "--protocol", "metaworld-mt10", "--task", "door-open-v3", "--method", "scripted"

    cli(
        "bench",
        *task,
        "--policy",
        f"{EXAMPLE}/experts.py:Experts",
        "--workers",
        2,
        "--out",
        "r.json",
    )

    assert "92.0% of 50 episodes" in cli("bench", "verify", "r.json").stdout
    record = tmp_path / "r.json"
    record.write_text(record.read_text().replace('"success": false', '"success": true', 1))
    assert "the rows give 0.94" in cli("bench", "verify", "r.json", status=1).stderr


def test_the_protocol_has_meta_worlds_own_tasks():
    from metaworld.env_dict import MT10_V3

    assert rlmesh.bench.METAWORLD_MT10.tasks == tuple(MT10_V3)
