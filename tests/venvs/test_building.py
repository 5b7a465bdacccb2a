"""Environments that the real uv builds, from an index of tiny wheels."""

import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from wheels import Index, evaluate, installed_in, wheel

import rlmesh
from rlmesh._rlmesh import Cancelled, RLMeshException, TargetError
from rlmesh._venvs.environment import Environment
from rlmesh._venvs.requirements import Requirements, inline_requirements

pytestmark = pytest.mark.usefixtures("index")
PREPARE = """
from rlmesh._venvs.environment import Environment, Requirements
print(Environment(Requirements(["sim==1.0"])).prepare().executable, flush=True)
"""


def prepare(*packages, **keywords):
    return Environment(Requirements(packages, **keywords)).prepare()


@pytest.fixture
def start():
    """Starts a process that prepares an environment, and uses it until its input ends."""
    children = []

    def call(**variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-c", f"{PREPARE}\nimport sys; sys.stdin.read()"]
        children.append(subprocess.Popen(command, env=os.environ | variables, text=True, **pipes))
        return children[-1]

    yield call
    for child in children:
        child.kill()
        child.communicate()


@pytest.fixture
def silent_index():
    """An index that never answers, so that a build stays unfinished."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener, f"http://127.0.0.1:{listener.getsockname()[1]}/simple"


def test_an_environment_has_its_pins_and_this_rlmesh_and_nothing_else_of_ours(capfd, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(pytest.__file__).parents[1]))
    requirements = Requirements(["sim<2"])

    interpreter = Environment(requirements).prepare()

    version, file, has_pytest = evaluate(
        interpreter,
        "load('sim').VERSION, load('rlmesh').__file__, load('importlib.util').find_spec('pytest')",
    )
    assert (version, has_pytest) == ("1.0", None)
    assert os.path.samefile(file, rlmesh.__file__)
    assert interpreter.call(Environment.is_current, Environment(requirements))
    assert "uv" not in installed_in(interpreter)
    assert list(Path(interpreter.executable).parents[1].rglob("sim.*.pyc"))
    assert "Building the environment sim-" in (shown := capfd.readouterr()).err
    assert ("Installed" in shown.err, shown.out) == (True, "")


def test_another_package_called_rlmesh_is_never_installed(index):
    index.add("rlmesh", "9.0")
    index.add("plugin", "1.0", "rlmesh>=9")
    index.add("av", "99")

    installed = installed_in(prepare("plugin", "rlmesh[video]"))

    assert {"plugin", "av", "rlmesh"} & installed.keys() == {"plugin", "av"}


def test_excluded_packages_are_left_out_unless_rlmesh_needs_them(index):
    index.add("bench", "1.0", "sim", "training-stack", "tqdm")

    installed = installed_in(prepare("bench", exclude=["Training_Stack", "tqdm"]))

    assert {"bench", "sim", "tqdm"} <= installed.keys()


def test_a_pin_on_one_of_rlmeshs_own_packages_wins(index):
    index.add("tqdm", "4.66.0")

    assert installed_in(prepare("tqdm==4.66.0"))["tqdm"] == "4.66.0"


def test_a_blocks_settings_for_uv_are_honoured(index, write, tmp_path):
    Index(tmp_path / "extra").add("more", "4.0")
    index.add("bench", "1.0", "sim>=2", "training-stack")
    wheel(tmp_path / "dist", "local", "1.0")
    Index(tmp_path / "private").add("secret", "3.0")
    file = write("""
        # /// script
        # dependencies = ["bench", "local", "secret", "more"]
        # [tool.uv]
        # override-dependencies = ["sim==1.0"]
        # exclude-dependencies = ["training-stack"]
        # index = [{ name = "private", url = "private", explicit = true }, { url = "extra" }]
        # [tool.uv.sources]
        # local = { path = "dist/local-1.0-py3-none-any.whl" }
        # secret = { index = "private" }
        # ///
    """)

    installed = installed_in(Environment(inline_requirements(file)).prepare())

    assert (installed["sim"], {"local", "secret", "more"} - installed.keys()) == ("1.0", set())


@pytest.mark.parametrize(
    ("setting", "no_config", "message"),
    [
        ("exclude-newer = 'whenever'", "0", "whenever"),
        ("index = [{ name = 'mine' }]", "0", "url"),
        ("constraint-dependencies = ['sim<2']", "1", "unset UV_NO_CONFIG"),
    ],
)
def test_a_setting_that_uv_would_ignore_is_refused(setting, no_config, message, write, monkeypatch):
    monkeypatch.setenv("UV_NO_CONFIG", no_config)
    file = write(f"# /// script\n# dependencies = ['sim']\n# tool.uv.{setting}\n# ///")

    with pytest.raises(TargetError, match=message):
        Environment(inline_requirements(file)).prepare()


def test_edits_to_a_local_project_reach_its_environment(tmp_path, write):
    (project := tmp_path / "my project").mkdir()
    built = wheel(tmp_path, "mine", "1.0", files={"mine.pth": str(project)})
    write(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
        "my project/pyproject.toml",
    )
    write(
        f"""
        import shutil
        def build_editable(folder, *_, **__):
            shutil.copy({str(built)!r}, folder)
            return {built.name!r}
        """,
        "my project/backend.py",
    )
    interpreter = prepare(f"mine @ {project.as_uri()}")

    write("VERSION = 'edited'", "my project/mine.py")

    assert evaluate(interpreter, "load('mine').VERSION") == "edited"


def test_settings_that_lie_around_change_nothing(tmp_path, write, monkeypatch):
    write('override-dependencies = ["sim==1.0"]', "uv.toml")  # above the cache, too
    write('[project]\nname = "mine"\nversion = "1"\nrequires-python = "<3"', "pyproject.toml")
    write("2.7", ".python-version")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UV_CONSTRAINT", str(write("sim<2", "constraints.txt")))

    assert installed_in(prepare("sim"))["sim"] == "2.0"


def test_a_mirror_in_the_users_own_settings_is_used(index, tmp_path, write, monkeypatch):
    (tmp_path / "settings/uv").mkdir(parents=True)
    write(f'[[index]]\nurl = "{index.url}"\ndefault = true', "settings/uv/uv.toml")
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    monkeypatch.setenv("UV_OFFLINE", "1")

    assert installed_in(prepare("sim"))["sim"] == "2.0"


def test_a_folder_of_wheels_serves_without_a_network(index, tmp_path, monkeypatch):
    (folder := tmp_path / "wheels").mkdir()
    for file in index.folder.glob("*/*.whl"):
        shutil.copy(file, folder)
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    monkeypatch.setenv("UV_FIND_LINKS", str(folder))
    monkeypatch.setenv("UV_OFFLINE", "1")

    assert installed_in(prepare("sim"))["sim"] == "2.0"


def test_the_second_time_needs_no_index_and_shows_nothing(python, tmp_path):
    first = python(PREPARE)

    second = python(PREPARE, UV_DEFAULT_INDEX=(tmp_path / "gone").as_uri(), UV_NO_CACHE="1")

    assert (second.stdout, second.stderr) == (first.stdout, "")


def test_threads_that_ask_at_once_share_one_build(builds):
    with ThreadPoolExecutor(4) as threads:
        interpreters = set(threads.map(prepare, ["sim"] * 4))

    assert (len(interpreters), len(builds())) == (1, 1)


@pytest.mark.parametrize("part", ["bin/python", "lib/*/site-packages/sim-1.0.dist-info/METADATA"])
def test_an_environment_that_has_lost_its_python_or_a_pin_is_built_again(part, python, builds):
    old = Path(python(PREPARE).stdout.strip()).parents[1]
    (lost,) = old.glob(part)
    lost.unlink()
    lost.symlink_to("gone")

    interpreter = prepare("sim==1.0")

    assert (installed_in(interpreter)["sim"], old.exists(), len(builds())) == ("1.0", False, 1)


def test_a_cache_that_is_deleted_under_a_running_program_is_filled_again(tmp_path):
    prepare("sim")
    shutil.rmtree(tmp_path / "cache")

    assert evaluate(prepare("sim"), "load('sim').VERSION") == "2.0"


def test_a_killed_build_takes_uv_with_it_and_whoever_waited_builds(
    start, silent_index, builds, cli
):
    listener, url = silent_index
    builder = start(UV_DEFAULT_INDEX=url)
    with listener.accept()[0] as uv:
        (unfinished,) = builds()
        waiter = start()
        assert waiter.stderr.readline().startswith("Waiting for another process")
        assert "is being built" in cli("environments", "remove", "--all", status=1).stderr

        builder.kill()
        while uv.recv(4096):
            pass

    assert Path(waiter.stdout.readline().strip()).exists()
    assert (unfinished.exists(), len(builds())) == (False, 1)


def test_any_build_clears_what_a_killed_one_left(start, silent_index, builds):
    listener, url = silent_index
    builder = start(UV_DEFAULT_INDEX=url)
    with listener.accept()[0]:
        builder.kill()
        builder.wait()

    prepare("sim==2.0")

    assert len(builds()) == 1


def test_a_build_can_be_stopped(silent_index, builds, monkeypatch):
    listener, url = silent_index
    monkeypatch.setenv("UV_DEFAULT_INDEX", url)
    asked = []

    with ThreadPoolExecutor(1) as threads:
        building = threads.submit(Environment().prepare, lambda: bool(asked))
        with listener.accept()[0] as uv:
            asked.append(uv)
            assert isinstance(building.exception(), Cancelled)

    assert builds() == []


@pytest.mark.parametrize(
    ("requirements", "message"),
    [
        (Requirements(["simm"]), "simm was not found.*Correct the names"),
        (Requirements(["sim==3"]), "no version of sim==3.*Correct the names"),
        (Requirements(["numpy<1.20"]), "numpy>=1.26.*unsatisfiable"),
        (Requirements(python="<3.10"), "as rlmesh needs, >=3.10"),
        (Requirements(python="==3.39.*"), "needs Python ==3.39.*put it on the PATH"),
    ],
)
def test_what_cannot_be_had_is_one_error_and_leaves_nothing(
    requirements, message, builds, monkeypatch
):
    monkeypatch.setenv("PATH", os.defpath)  # uv would start each Python on a longer one

    with pytest.raises(TargetError, match=message):
        Environment(requirements).prepare()

    assert builds() == []


@pytest.mark.parametrize("variable", ["UV_OFFLINE=1", "UV_HTTP_RETRIES=0"])
def test_without_a_network_the_error_tells_of_mirrors(variable, builds, monkeypatch):
    monkeypatch.setenv(*variable.split("="))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://me:hunter2hunter2@{address}/simple")

        with pytest.raises(RLMeshException, match=r"pip's settings.*UV_DEFAULT_INDEX") as raised:
            prepare("sim")

    assert (builds(), "hunter2" in str(raised.value)) == ([], False)


@pytest.mark.parametrize("variable", ["RLMESH_CACHE_DIR", "UV_CACHE_DIR"])
def test_a_cache_that_cannot_be_written_is_named(variable, write, monkeypatch):
    monkeypatch.setenv(variable, str(write("", "file") / "cache"))

    with pytest.raises(RLMeshException, match=f"[Ss]et .*{variable}.* can be written"):
        prepare("sim")


def test_environments_are_listed_and_removed_unless_in_use(start, cli, builds, tmp_path):
    user = start()
    name = Path(user.stdout.readline()).parents[3].name
    (precious := tmp_path / "cache/environments/precious/data").mkdir(parents=True)

    _, row = cli("environments", "list").stdout.splitlines()
    assert (row.split()[0], row.split()[-1]) == (name, "sim==1.0")
    assert f"{name} is in use" in cli("environments", "remove", name, status=1).stderr
    assert f"mean {name!r}" in cli("environments", "remove", name[:-1], status=2).stderr

    user.kill()
    user.wait()
    assert f"Removed {name}" in cli("environments", "remove", "--all").stdout
    assert builds() == [precious]
