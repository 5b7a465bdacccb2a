"""Meta-World's MT50 by name. `exhaustive.py` plays all of it, and tests/sims has MT10."""

import probes
import pytest
from environments import call

import rlmesh.bench

pytestmark = pytest.mark.timeout(600)


def test_tasks_first_goals_and_flags_are_those_of_meta_worlds_own_mt50():
    found = call("metaworld-mt50", probes.mt50_goals, 3)

    assert tuple(found["tasks"]) == rlmesh.bench.get_protocol("metaworld-mt50").tasks
    assert found["ours"] == found["theirs"]
    assert found["flags"] == [number == 2 for number in range(50)]
