"""The Launcher protocol, through the example that the manual points to."""

import importlib
import multiprocessing
import subprocess
import sys

import pytest
from crew import Stepper, Walks, alone, facts
from rigs import ROOT

import rlmesh

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the example pins to cores")
SEEDS = range(6)


@pytest.fixture
def launcher(monkeypatch):
    """The example's launcher, which also notes each call that a run makes of it."""
    monkeypatch.syspath_prepend(ROOT / "examples")

    class Noting(importlib.import_module("launcher").Pinned):
        def __init__(self):
            self.calls = []

        def open(self):
            self.calls.append("open")

        def create_worker(self, info):
            self.calls.append((info.kind, info.index, info.count))
            return super().create_worker(info)

        def close(self):
            self.calls.append("close")

    yield Noting()
    assert multiprocessing.active_children() == []


def test_the_example_runs():
    command = [sys.executable, ROOT / "examples" / "launcher.py"]

    assert "episodes     20" in subprocess.check_output(command, text=True)


async def test_a_suite_on_it_has_the_episodes_of_one_without_workers(launcher):
    suite = await rlmesh.run_suite_async(Stepper, Walks, seeds=SEEDS, workers=2, launcher=launcher)

    plain = rlmesh.run_suite(Stepper, Walks, seeds=SEEDS)
    assert [facts(suite[name]) for name in suite] == [facts(plain[name]) for name in plain]
    assert launcher.calls == ["open", ("env", 0, 2), ("env", 1, 2), "close"]


def test_a_dead_worker_is_replaced_by_one_with_its_index(launcher, faults):
    expected = alone(SEEDS)
    (faults / "3").write_text("SIGKILL")

    result = rlmesh.run(Stepper, Walks, seeds=SEEDS, launcher=launcher, retries=1)

    assert facts(result) == expected
    assert launcher.calls == ["open", ("env", 0, 1), ("env", 0, 1), "close"]


def test_it_can_place_the_model_too(launcher):
    launcher.places_models = True

    result = rlmesh.run(Stepper, Walks, seeds=SEEDS, launcher=launcher)

    assert facts(result) == alone(SEEDS)
    assert launcher.calls == ["open", ("model", 0, 1), ("env", 0, 1), "close"]


def test_a_launcher_that_fails_to_open_is_not_closed(launcher):
    def refuse():
        raise PermissionError("no allocation")

    launcher.open = refuse

    with pytest.raises(PermissionError, match="no allocation"):
        rlmesh.run(Stepper, Walks, launcher=launcher)
    assert launcher.calls == []


@pytest.mark.parametrize("launcher", ["slurm", object(), rlmesh.launchers.Local])
def test_what_is_no_launcher_is_refused(launcher):
    with pytest.raises(ValueError, match="or a Launcher"):
        rlmesh.run(Stepper, Walks, launcher=launcher)


def test_a_handle_that_fails_to_kill_spares_no_other_worker(launcher):
    killed, create = [], launcher.create_worker

    def create_faulty(info):
        handle = create(info)
        kill = handle.kill

        def kill_and_fail():
            kill()
            killed.append(info.index)
            raise ProcessLookupError

        handle.kill = kill_and_fail
        return handle

    launcher.create_worker = create_faulty

    with pytest.raises(ProcessLookupError):
        rlmesh.run(Stepper, Walks, seeds=SEEDS, workers=2, launcher=launcher)
    assert set(killed) == {0, 1}
