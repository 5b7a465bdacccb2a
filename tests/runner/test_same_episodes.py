"""Whatever the policy, the env and the way of running, the episodes are those of a plain loop."""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile

import gymnasium as gym
import pytest
from habits import POLICIES, Drift, Drifts, lanes, plain_loop, played
from hypothesis import given, settings
from hypothesis import strategies as st

import rlmesh

pytestmark = pytest.mark.filterwarnings("ignore:episodes take turns")

KILLED = """
import os, signal, sys, habits, rlmesh
class Kill(rlmesh.RunHooks):
    def on_episode_end(self, result):
        if result.index == 2:
            os.kill(os.getpid(), signal.SIGKILL)
policy, keywords, seeds, out = eval(sys.argv[1])
model = rlmesh.Model(getattr(habits, policy)())
rlmesh.run(model, habits.Drift(**keywords), seeds=seeds, out=out, hooks=Kill())
"""


def here(policy, keywords, seeds):
    return rlmesh.run(rlmesh.Model(policy()), Drift(**keywords), seeds=seeds)


def vector(policy, keywords, seeds):
    return rlmesh.run(rlmesh.Model(policy().predict), lanes(**keywords), seeds=seeds)


def replicas(policy, keywords, seeds):
    return rlmesh.run(rlmesh.Model(policy()), lanes(4, **keywords), seeds=seeds, replicas=2)


def served_lanes(policy, keywords, seeds):
    with rlmesh.EnvServer([Drift(**keywords) for _ in range(3)]) as server:
        server.start()
        return rlmesh.run(rlmesh.Model(policy()), server, seeds=seeds)


def served_model(policy, keywords, seeds):
    with rlmesh.ModelServer(rlmesh.Model(policy())) as server:
        server.start()
        return rlmesh.run(rlmesh.RemoteModel(server.address), lanes(**keywords), seeds=seeds)


def gathered(policy, keywords, seeds):
    async def both(model):
        runs = (rlmesh.run_async(model, Drift(**keywords), seeds=seeds) for _ in range(2))
        return await asyncio.gather(*runs)

    one, other = asyncio.run(both(rlmesh.Model(policy())))
    assert played(one) == played(other)
    return one


def async_lanes(policy, keywords, seeds):
    return asyncio.run(rlmesh.run_async(rlmesh.Model(policy()), lanes(**keywords), seeds=seeds))


def workers(policy, keywords, seeds):
    tasks = {"drift": rlmesh.Task(Drifts, keywords)}
    return rlmesh.run_suite(rlmesh.Model(policy()), tasks, seeds=seeds, workers=2)["drift"]


def killed_and_resumed(policy, keywords, seeds):
    with tempfile.TemporaryDirectory() as out:
        words = repr((policy.__name__, keywords, seeds, out))
        assert subprocess.run([sys.executable, "-c", KILLED, words]).returncode == -9
        assert rlmesh.RunResult.load(out).num_episodes == 3
        return rlmesh.run(rlmesh.Model(policy()), Drift(**keywords), seeds=seeds, out=out)


def processes(policy, keywords, seeds):

    env = gym.vector.AsyncVectorEnv([lambda: Drift(**keywords)] * 2, context="spawn")
    with contextlib.closing(env):
        return rlmesh.run(rlmesh.Model(policy()), env, seeds=seeds)


CASES = {
    "policy": st.sampled_from(POLICIES),
    "keywords": st.fixed_dictionaries(
        {"generator": st.sampled_from(["own", "numpy", "random"]), "reuses": st.booleans()}
    ),
    "seeds": st.lists(st.integers(0, 2**32 - 1), min_size=5, max_size=9),
}
QUICK = [here, vector, replicas, served_lanes, served_model, gathered, async_lanes]
SLOW = [workers, killed_and_resumed, processes]
SCALE = int(os.environ.get("EXAMPLES_SCALE", "1"))


def check(way, policy, keywords, seeds):
    on_a_vector_env = way in (vector, replicas, served_model, async_lanes, processes)
    if on_a_vector_env and not hasattr(gym.vector, "AutoresetMode"):
        pytest.skip("a vector env of Gymnasium 1.0 takes no seeds")
    assert played(way(policy, keywords, seeds)) == plain_loop(policy(), Drift(**keywords), seeds)


@pytest.mark.parametrize("way", QUICK)
@settings(max_examples=30 * SCALE)
@given(**CASES)
def test_in_one_process_the_episodes_are_a_plain_loops(way, policy, keywords, seeds):
    check(way, policy, keywords, seeds)


@pytest.mark.parametrize("way", SLOW)
@settings(max_examples=5 * SCALE)
@given(**CASES)
def test_across_processes_the_episodes_are_a_plain_loops(way, policy, keywords, seeds):
    check(way, policy, keywords, seeds)
