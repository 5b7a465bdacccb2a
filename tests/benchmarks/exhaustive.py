"""Every task of LIBERO and Meta-World. It is slow, so pytest runs it only when it is named."""

import runpy

import plain_loops
import probes
import pytest
import skipping
from environments import EXAMPLES, call, call_meanwhile

import rlmesh
import rlmesh.bench
from rlmesh._venvs.requirements import Requirements
from rlmesh.bench.libero import SUITES

pytestmark = pytest.mark.timeout(3600)
FIVES = [(suite, first) for suite, tasks in SUITES.items() for first in range(0, len(tasks), 5)]
ROBOSUITE = Requirements(
    ("robosuite==1.5.2", "mujoco==3.3.0", "opencv-python-headless"),
    exclude=("opencv-python", "pynput", "pytest"),
)


@pytest.mark.usefixtures("assets")
@pytest.mark.parametrize(("suite", "first"), FIVES)
def test_liberos_fast_reset_catches_up_and_steps_as_the_official_one(suite, first):
    differences = call(suite, skipping.libero_tasks, suite, list(range(first, first + 5)))

    assert list(differences.values()) == [[]] * 5


@pytest.mark.parametrize(
    "options",
    [
        {"camera_segmentations": [["instance", "element"], ["class"], ["instance"]]},
        {"hard_reset": False, "seed": 0},
    ],
    ids=["segmentation", "soft resets"],
)
def test_a_wrapped_task_of_robosuite_1_5_skips_frames_and_changes_nothing_else(options):
    assert call(ROBOSUITE, skipping.robosuite_lift, 8, options) == []


def test_meta_worlds_episodes_do_not_depend_on_those_before():
    assert call("metaworld-mt50", probes.metaworld_tasks_that_do_not_repeat) == []


@pytest.mark.parametrize("size", [10, 50])
def test_meta_worlds_experts_get_a_record_and_the_outcomes_of_a_plain_loop(size):
    name = f"metaworld-mt{size}"
    plain = call_meanwhile(name, plain_loops.metaworld_experts, f"MT{size}")

    suite = rlmesh.run_suite(runpy.run_path(EXAMPLES / "metaworld/experts.py")["Experts"], name)

    print(suite)
    outcomes = {task: [[x.success, x.steps] for x in run.episodes] for task, run in suite.items()}
    assert outcomes == plain.result()
    assert rlmesh.bench.summarize(suite)["record"]["episodes"] == size * 50
