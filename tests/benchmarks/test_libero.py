"""LIBERO by name, against plain loops over LIBERO's and LeRobot's own envs."""

import dataclasses
import json
import pickle
import runpy
import subprocess
import zipfile

import plain_loops
import probes
import pytest
import tracing
from crew import eventually
from environments import EXAMPLES, HERE, call, call_meanwhile
from rigs import RLMESH
from traced import Traced, traces_in

import rlmesh
import rlmesh.bench
from rlmesh._venvs.environment import Environment
from rlmesh.bench import libero
from rlmesh.bench.libero.package import read_start_states

pytestmark = [pytest.mark.timeout(900), pytest.mark.usefixtures("assets")]
SCRIPTED = EXAMPLES / "libero" / "scripted.py"
EPISODES, STEPS = 3, 2


# Each has furniture, and an open drawer or a lit stove, with which each reset draws more numbers.
@pytest.mark.parametrize(
    ("suite", "task", "convention", "loop", "seed", "keys"),
    [
        ("libero-spatial", 4, "openvla", plain_loops.libero, 0, None),
        ("libero-10", 3, "openpi", plain_loops.libero, 7, None),
        ("libero-10", 8, "lerobot", plain_loops.libero_in_lerobot, 1000, tracing.LIBERO_KEYS),
    ],
    ids=["openvla", "openpi", "lerobot"],
)
def test_episodes_are_the_official_ones_on_one_worker_on_two_and_after_a_kill(
    suite, task, convention, loop, seed, keys, tmp_path, monkeypatch
):
    official = call_meanwhile(suite, loop, suite, task, seed, EPISODES, STEPS, references=True)
    target, one, two = f"{suite}@{convention}/{task}", tmp_path / "one", tmp_path / "two"
    command = [*RLMESH, "run", f"{HERE}/traced.py:Traced", target, "--out", tmp_path / "run"]
    command += ["--episodes", str(EPISODES), "--max-episode-steps", str(STEPS)]
    command += ["--model-kwargs", json.dumps({"kind": "libero", "keys": keys})]
    monkeypatch.setenv("TRACE_LOG", str(one))

    def has_saved_two():
        assert child.poll() is None
        return [file.read_text().count("\n") for file in tmp_path.glob("run/*.jsonl")] == [2]

    with subprocess.Popen(command) as child:
        try:
            eventually(has_saved_two, seconds=600)
        finally:
            child.kill()
    assert len(traces_in(one)) == 2
    subprocess.run(command, check=True)
    monkeypatch.setenv("TRACE_LOG", str(two))
    model = Traced.from_config(kind="libero", keys=keys)
    rlmesh.run(model, target, episodes=EPISODES, max_episode_steps=STEPS, workers=2)

    assert traces_in(one) == traces_in(two) == official.result()


def test_the_scripted_policy_solves_a_task_in_the_same_steps_as_in_a_plain_loop():
    plain = call_meanwhile("libero", plain_loops.libero_scripted, str(SCRIPTED), 2, references=True)
    model = runpy.run_path(SCRIPTED)["Scripted"]
    small = rlmesh.Task("libero-spatial/0", {"frame_size": 32})

    (result,) = rlmesh.run_suite(model, {"bowl": small}, episodes=2, workers=2).values()

    assert [[one.success, one.steps] for one in result.episodes] == plain.result()
    assert result.success_rate == 1
    (advisory,) = result.advisories
    assert "frame_size: official 256, actual 32" in advisory


def test_tasks_instructions_start_states_and_caps_are_those_of_libero_and_lerobot():
    suites = list(libero.SUITES)
    theirs = call_meanwhile("libero", plain_loops.libero_tasks, suites, references=True)
    ours = call("libero", probes.libero_tasks)
    caps = call("libero", plain_loops.lerobot_caps, references=True)

    assert ours == theirs.result()
    assert sum(map(len, ours.values())) == 130
    for suite, cap in caps.items():
        protocol = rlmesh.bench.get_protocol(f"{suite}@lerobot")
        assert protocol.max_episode_steps == {task: cap for task, *_ in ours[suite]}


def test_an_env_used_by_hand_plays_the_right_episodes_and_leaves_no_trace(tmp_path):
    facts = call("libero", probes.libero_by_hand, variables={"HOME": str(tmp_path)})

    starts = facts.pop("starts")
    assert starts["first"] == starts["trial 0"] != starts["next"]
    assert starts["next"] == starts["seed 1"] == starts["trial 51"]
    assert [fact for fact, holds in facts.items() if not holds] == []
    assert not (tmp_path / ".libero").exists()


def test_another_mujoco_is_a_violation_and_gets_no_record():
    official = rlmesh.bench.get_protocol("libero").requirements
    packages = [one.replace("mujoco==3.2.3", "mujoco==3.3.0") for one in official.packages]
    python = Environment(dataclasses.replace(official, packages=packages)).prepare().executable

    result = rlmesh.run(
        runpy.run_path(SCRIPTED)["Scripted"],
        "libero/libero-object/pick_up_the_milk_and_place_it_in_the_basket",
        episodes=1,
        max_episode_steps=1,
        python=python,
    )

    summary = rlmesh.bench.summarize(result)
    (violation,) = [one for one in summary["protocol_violations"] if "mujoco" in one]
    assert "3.3.0" in violation
    assert violation in summary["no_record_reason"]


def test_start_states_that_hold_code_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "starts", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(print))

    with pytest.raises(pickle.UnpicklingError, match=r"must be an array, not builtins\.print"):
        read_start_states(tmp_path / "starts")
