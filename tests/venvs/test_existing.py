"""`python=`, which names an interpreter that is there already."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from wheels import evaluate, installed_in

import rlmesh
from rlmesh._rlmesh import TargetError
from rlmesh._venvs.environment import Environment
from rlmesh._venvs.requirements import Requirements

pytestmark = pytest.mark.usefixtures("index")


@pytest.fixture
def folder(tmp_path):
    """An empty venv."""
    venv.create(tmp_path / "env", symlinks=True)
    return tmp_path / "env"


def mend(environment):
    """Runs the command that the error gives, and returns it."""
    with pytest.raises(TargetError, match="To mend it, run: ") as raised:
        environment.prepare()
    command = str(raised.value).partition("run: ")[2]
    subprocess.run(command, shell=True, check=True)
    return command


def test_the_command_in_the_error_mends_it_and_leaves_out_what_is_excluded(folder, index):
    index.add("bench", "1.0", "sim", "training-stack")
    requirements = Requirements(["bench", "sim<2", "rlmesh"], exclude=["training-stack"])
    environment = Environment(requirements, folder)

    command = mend(environment)

    assert "rlmesh" not in command.split()
    assert installed_in(environment.prepare())["sim"] == "1.0"


def test_another_version_of_an_envs_package_is_used_and_told_of(folder):
    mend(Environment(Requirements(["sim==2.0"]), folder))
    requirements = Requirements(["sim==1.0"])

    interpreter = Environment(requirements, folder).prepare()

    assert interpreter.call(requirements.unmet) == ["sim==1.0 is needed, but 2.0 is installed"]


def test_too_old_a_version_of_one_of_rlmeshs_packages_is_an_error(folder):
    mend(Environment(python=folder))
    (metadata,) = folder.glob("lib/*/site-packages/tqdm-*/METADATA")
    metadata.unlink()
    metadata.write_text("Name: tqdm\nVersion: 1.0")

    with pytest.raises(TargetError, match=r"tqdm>=[\d.]+ is needed, but 1.0 is installed"):
        Environment(python=folder).prepare()


def test_it_is_never_altered_and_this_rlmesh_wins_over_one_that_it_has(folder):
    mend(environment := Environment(python=folder))
    (site,) = folder.glob("lib/*/site-packages")
    (site / "rlmesh").mkdir()
    (site / "rlmesh/__init__.py").write_text("raise ImportError")
    before = set(folder.rglob("*"))

    file = evaluate(environment.prepare(), "load('rlmesh').__file__")

    assert os.path.samefile(file, rlmesh.__file__)
    assert set(folder.rglob("*")) == before


def test_only_this_very_venv_is_the_current_one(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.defpath}")
    unmet = Requirements(["no-such-sim"])

    for name in (sys.executable, sys.prefix, "python3"):
        assert Environment(unmet, name).is_current()
    for name in (folder, folder / "bin/python", "no-such-python"):
        assert not Environment(python=name).is_current()


def test_a_folder_wins_over_a_command_of_the_same_name(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)

    with pytest.raises(TargetError, match="env/bin/python cannot run the env: it lacks anyio"):
        Environment(python="env").prepare()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no-such-python", "is not on the PATH"),
        ("./gone/python", "does not exist"),
        ("./index", "a folder without a working bin/python"),
        ("./notes.txt", "cannot be run"),
        ("./asks", "not a working Python: it exited with status 3, saying: Which one"),
    ],
)
def test_what_is_no_python_is_said_to_be_none(name, message, write, tmp_path, monkeypatch):
    write("", "notes.txt")
    write("#!/bin/sh\necho Which one?; read answer; exit 3", "asks").chmod(0o755)
    monkeypatch.chdir(tmp_path)

    with pytest.raises(TargetError, match=message):
        Environment(python=name).prepare()


def test_too_old_a_python_is_refused(folder):
    (site,) = folder.glob("lib/*/site-packages")
    (site / "old.pth").write_text("import platform; platform.python_version = lambda: '3.8.18'")

    with pytest.raises(TargetError, match=r"is Python 3.8.18, but rlmesh needs >=3.10"):
        Environment(python=folder).prepare()
