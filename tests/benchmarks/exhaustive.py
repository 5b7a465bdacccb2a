"""Every task of LIBERO and Meta-World. It is slow, so pytest runs it only when it is named."""

import runpy

import plain_loops
import probes
import pytest
from environments import EXAMPLES, call, call_meanwhile

import rlmesh
import rlmesh.bench
from rlmesh.bench.libero import SUITES

pytestmark = pytest.mark.timeout(3600)
TENS = [(suite, first) for suite, tasks in SUITES.items() for first in range(0, len(tasks), 10)]


@pytest.mark.usefixtures("assets")
@pytest.mark.parametrize(("suite", "first"), TENS)
def test_libero_tasks_build_catch_up_and_step_as_in_a_plain_loop(suite, first):
    same = call(suite, probes.libero_third_episodes, suite, list(range(first, first + 10)))

    assert same == dict.fromkeys(SUITES[suite][first : first + 10], True)


@pytest.mark.parametrize("size", [10, 50])
def test_meta_worlds_experts_get_a_record_and_the_outcomes_of_a_plain_loop(size):
    name = f"metaworld-mt{size}"
    plain = call_meanwhile(name, plain_loops.metaworld_experts, f"MT{size}")

    suite = rlmesh.run_suite(runpy.run_path(EXAMPLES / "metaworld/experts.py")["Experts"], name)

    print(suite)
    outcomes = {task: [[x.success, x.steps] for x in run.episodes] for task, run in suite.items()}
    assert outcomes == plain.result()
    assert rlmesh.bench.summarize(suite)["record"]["episodes"] == size * 50
