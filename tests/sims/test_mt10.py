"""Meta-World MT10 through the command that the manual gives, with fewer episodes."""

import asyncio
import json
import pickle
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from crew import eventually
from rigs import RLMESH

import rlmesh.bench
from rlmesh.bench import metaworld as mt10

EXAMPLE = Path(__file__).parents[2] / "examples" / "metaworld"
SUITE = ["suite", EXAMPLE / "experts.py", "metaworld-mt10", "--workers", "2", "--episodes", "4"]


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

    assert "version 2, 92.0% of 50 episodes" in cli("bench", "verify", "r.json").stdout
    record = tmp_path / "r.json"
    record.write_text(record.read_text().replace('"success": false', '"success": true', 1))
    assert "the rows give 0.94" in cli("bench", "verify", "r.json", status=1).stderr


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_tasks_goals_and_one_hots_are_those_of_meta_worlds_own_mt10():
    import metaworld

    theirs, action = metaworld.MT10(seed=0), np.float32([1, 0, -1, 0])
    assert rlmesh.bench.METAWORLD_MT10.tasks == tuple(theirs.train_classes)
    for number, (name, kind) in enumerate(theirs.train_classes.items()):
        tasks = [task for task in theirs.train_tasks if task.env_name == name]
        ours, own = (
            mt10.MetaWorld(name, use_one_hot=True),
            metaworld.OneHotWrapper(kind(), number, 10),
        )
        own.unwrapped.set_task(tasks[37])

        goals = [pickle.loads(task.data)["rand_vec"] for task in tasks]
        np.testing.assert_array_equal(ours.goals, goals)
        np.testing.assert_array_equal(ours.reset(options={"trial_index": 37})[0], own.reset()[0])
        np.testing.assert_array_equal(ours.step(action)[0], own.step(action)[0])
        assert ours.observation_space.shape == own.observation_space.shape
        assert ours.config == rlmesh.bench.METAWORLD_MT10.official_config[name] | {
            "use_one_hot": True
        }


def test_a_task_outside_mt10_has_the_goals_of_mt1_and_no_one_hot():
    import metaworld

    tasks = metaworld.MT1("hammer-v3", seed=4).train_tasks

    goals = [pickle.loads(task.data)["rand_vec"] for task in tasks]
    np.testing.assert_array_equal(mt10.MetaWorld("hammer-v3", goal_seed=4).goals, goals)
    with pytest.raises(ValueError, match="hammer-v3"):
        mt10.MetaWorld("hammer-v3", use_one_hot=True)


def smoke_run(task, **keywords):
    labels = {"protocol": "metaworld-mt10", "method": "still", "verbose": False, "episodes": 1}
    return rlmesh.bench.evaluate_async(lambda _: np.zeros(4), task_name=task, **labels | keywords)


async def test_gathered_evaluations_get_the_official_goals_while_another_thread_draws():
    mt10._draw_goals.cache_clear()
    done = threading.Event()

    def draw():
        while not done.wait(0.001):
            np.random.random()

    drawing = asyncio.create_task(asyncio.to_thread(draw))
    try:
        summaries = await asyncio.gather(
            smoke_run("push-v3"), smoke_run("window-close-v3", overrides={"use_one_hot": True})
        )
    finally:
        done.set()
        await drawing

    assert [summary["protocol_violations"] for summary in summaries] == [[], []]
    again = await smoke_run("push-v3", config=summaries[0]["env_config"])
    assert again["episode_records"] == summaries[0]["episode_records"]


async def test_one_goal_that_is_a_millimetre_off_is_a_violation():
    (env := mt10.MetaWorld("push-v3")).goals[49, 0] += 0.001

    (violation,) = (await smoke_run("push-v3", env=env))["protocol_violations"]

    assert violation.startswith("goals_digest: official")


def test_a_saved_run_does_not_resume_on_other_goals(tmp_path):
    keywords = {"seeds": [0], "max_episode_steps": 2, "out": tmp_path}
    rlmesh.run(rlmesh.RANDOM_SAMPLE, mt10.MetaWorld("push-v3"), **keywords)

    with pytest.raises(ValueError, match="goals_digest"):
        rlmesh.run(rlmesh.RANDOM_SAMPLE, mt10.MetaWorld("push-v3", goal_seed=1), **keywords)
