"""Envs in another interpreter, which this process cannot import, in every way of running."""

import asyncio
import json
import os
import site
import sys
import venv

import pytest
from crew import Seen, Stepper, StopAfter, Walk, Walks, alone, eventually, facts, is_running
from rigs import ROOT

import rlmesh
import rlmesh.bench

SEEDS = range(6)
ENV = """
    import gymnasium, rlmesh, simulator
    from crew import Walk, Walks

    class Factory(Walks):
        def make(self, goal=0.0):
            return Walk(goal + simulator.OFFSET)

    def vector():
        return gymnasium.vector.SyncVectorEnv([Walk] * 3)

    class Judged(rlmesh.EnvFactory):
        success = staticmethod(lambda info, result: True)

        def make(self):
            return Walk()

    built = Walk()
"""


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """An environment with all of this one's packages, and a simulator that only it has."""
    venv.create(folder := tmp_path_factory.mktemp("other"), symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    paths = [*site.getsitepackages(), ROOT / "tests", ROOT / "tests" / "fakes" / "walks"]
    (packages / "ours.pth").write_text("\n".join(map(str, paths)))
    (packages / "simulator.py").write_text("OFFSET = 0")
    (info := packages / "simulator-2.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: simulator\nVersion: 2.0\n")
    return folder


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("RLMESH_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def file(write):
    yield write(ENV, "far_away.py")
    assert "far_away" not in sys.modules


@pytest.mark.parametrize("workers", [1, 2])
def test_a_run_gives_the_same_episodes_and_leaves_no_process(run, file, other, workers):
    hooks = Seen()

    result = run(
        Stepper, f"{file}:Factory", seeds=SEEDS, python=other, workers=workers, hooks=hooks
    )

    assert facts(result) == alone(SEEDS)
    assert os.getpid() not in hooks.pids
    eventually(lambda: not any(map(is_running, hooks.pids)))


def test_a_session_steps_it_by_hand(file, other):
    with rlmesh.session(Stepper, f"{file}:built", python=other / "bin" / "python") as session:
        observation, _ = session.reset(seed=3)
        assert (observation == Walk().reset(seed=3)[0]).all()
        assert facts(session.run(seeds=SEEDS)) == alone(SEEDS)


def test_it_may_be_a_vector_env(file, other):
    assert facts(rlmesh.run(Stepper, f"{file}:vector", seeds=SEEDS, python=other)) == alone(SEEDS)


def test_a_suite_of_its_variants_shares_one_process_and_resumes_on_two(file, other, tmp_path):
    keywords, hooks = {"seeds": SEEDS, "python": other, "out": tmp_path / "suite"}, Seen()
    with pytest.raises(KeyboardInterrupt):
        rlmesh.run_suite(Stepper, f"{file}:Factory", hooks=[hooks, StopAfter(8)], **keywords)

    resumed = asyncio.run(rlmesh.run_suite_async(Stepper, f"{file}:Factory", workers=2, **keywords))

    expected = rlmesh.run_suite(Stepper, Walks, seeds=SEEDS)
    assert {k: facts(v) for k, v in resumed.items()} == {k: facts(v) for k, v in expected.items()}
    assert len(hooks.pids) == 1
    file.write_text(file.read_text().replace("goal + simulator", "goal - 1 + simulator"))
    with pytest.raises(ValueError, match="env"):
        rlmesh.run_suite(Stepper, f"{file}:Factory", **keywords)


def test_a_worker_moves_between_interpreters(file, other):
    far = rlmesh.Task(f"{file}:Factory", python=other)
    tasks = {"a": Walks, "b": far, "c": Walks, "d": far}

    suite = rlmesh.run_suite(Stepper, tasks, seeds=SEEDS, launcher=rlmesh.launchers.Local())

    assert [facts(run) for run in suite.values()] == [alone(SEEDS)] * 4


def test_a_dead_worker_is_replaced(file, other, faults):
    (faults / "2").write_text("SIGKILL")

    result = rlmesh.run(Stepper, f"{file}:Factory", seeds=SEEDS, python=other, retries=1)

    assert facts(result) == alone(SEEDS)
    assert result.episodes[2].attempts == 2


def test_a_launcher_that_shares_no_files_is_sent_the_file_and_its_neighbours(
    write, other, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from launcher import Pinned

    files = [write("from crew import Walk", "near.py"), write("from near import *\nenv = Walk()")]

    class Elsewhere(Pinned):
        shares_files = False

        def create_worker(self, info):
            for one in files:
                one.unlink()
            return super().create_worker(info)

    result = rlmesh.run(Stepper, str(files[1]), seeds=SEEDS, python=other, launcher=Elsewhere())

    assert facts(result) == alone(SEEDS)


@pytest.mark.parametrize(("pin", "has_record"), [("simulator==2.0", True), ("simulator<2", False)])
def test_a_benchmark_on_another_version_of_its_simulator_gets_no_record(
    other, monkeypatch, pin, has_record
):
    monkeypatch.syspath_prepend(ROOT / "tests" / "fakes" / "walks")
    from walks_benchmark import WALKS, dataclasses

    pinned = dataclasses.replace(WALKS, name="mine", requirements=rlmesh.bench.Requirements([pin]))

    summary = rlmesh.bench.evaluate(Stepper, protocol=pinned, method="m", python=other)

    assert ("record" in summary) == has_record
    assert has_record or "simulator<2 is needed, but 2.0" in summary["no_record_reason"]


def test_what_cannot_reach_it_is_refused(file, other):
    with pytest.raises(ValueError, match="finds by its name"):
        rlmesh.run(Stepper, Walks, python=other)
    with pytest.raises(ValueError, match="cannot be sent there"):
        rlmesh.run_suite(Stepper, {"a": rlmesh.Task(str(file), {"f": lambda: 0})}, python=other)
    with pytest.raises(rlmesh.EnvironmentException, match="a function cannot travel"):
        rlmesh.run(Stepper, f"{file}:Judged", python=other)
    file.write_text(f'# /// script\n# dependencies = ["simulator"]\n# ///\n{file.read_text()}')
    with pytest.raises(ValueError, match="it lacks simulator.*pip install"):
        rlmesh.run(Stepper, str(file), python=sys.executable)
    with pytest.raises(ValueError, match="nowhere"):
        rlmesh.run(Stepper, str(file), python="/nowhere/python")


def test_every_command_takes_it(cli, spawn, write, file, other):
    word, python = f"{file.name}:Factory", ("--python", other)
    write(f'python = "{other}"\n[tasks.a]\nenv = "{word}"', "suite.toml")

    cli("run", "crew:Stepper", word, *python, "--out", "run")
    assert "reproduced" in cli("replay", "run", "--episode", 0).stdout
    cli("suite", "crew:Stepper", "suite.toml", "--out", "suite")
    assert "reproduced" in cli("replay", "suite", "--task", "a", "--episode", 0).stdout
    assert "PASS  adapter" in cli("check", word, *python, "--model", "crew:Stepper").stdout
    assert json.loads(cli("describe", word, *python).stdout)["variants"]["catalog"]
    address = spawn(f"{file}:Factory", *python).address
    assert facts(rlmesh.run(Stepper, address, seeds=SEEDS)) == alone(SEEDS)
