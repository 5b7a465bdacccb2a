"""Choosing a renderer, against drivers compiled here and a package that poses as MuJoCo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rlmesh._envs.rendering import probe
from rlmesh._envs.rendering.choice import Renderer, find_renderer
from rlmesh._envs.rendering.devices import Device, in_order_of_preference
from rlmesh._rlmesh import EnvironmentException

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux needs a choice")

VARIABLES = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "MUJOCO_EGL_DEVICE_ID")
MACHINE = [
    Device(0, cuda=2, uuid="c2" * 16),
    Device(1, cuda=0, uuid="a0" * 16),
    Device(2, cuda=1, uuid="b1" * 16),
    Device(3),
    Device(4, is_software=True),
]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, [1, 2, 0, 1]),
        ("2", [0, 0, 0, 0]),
        ("2, 0", [0, 1, 0, 1]),
        ("GPU-b1b1b1b1-b1b1-b1b1-b1b1-b1b1b1b1b1b1,GPU-C2", [2, 0, 2, 0]),
        ("1,-1,0", [2, 2, 2, 2]),
        *((nothing, [4, 4, 4, 4]) for nothing in ("", "-1", "7", "NoDevFiles", "MIG-a0a0")),
    ],
)
def test_workers_take_turns_over_the_gpus_that_cuda_shows(visible, expected):
    assert [in_order_of_preference(MACHINE, visible, n)[0].index for n in range(4)] == expected


def test_a_worker_falls_back_on_other_visible_gpus_and_last_on_software():
    assert [one.index for one in in_order_of_preference(MACHINE, None, 1)] == [2, 0, 1, 3, 4]
    assert [one.index for one in in_order_of_preference(MACHINE, "0,1", 1)] == [2, 1, 4]


def test_gpus_without_cuda_are_shared_out_too():
    devices = [Device(0, is_software=True), Device(1), Device(2)]

    assert [in_order_of_preference(devices, None, n)[0].index for n in range(3)] == [1, 2, 1]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("gl"), Path(__file__).with_name("fake_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libEGL.so", source], check=True)
    for name in ("libOpenGL.so", "libOSMesa.so"):
        (folder / name).symlink_to("libEGL.so")
    return folder


@pytest.fixture
def machine(libraries, monkeypatch):
    """Sets variables on a machine with no screen, whose drivers are those of fake_driver.c."""
    for name in (*VARIABLES, "CUDA_VISIBLE_DEVICES", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries), prepend=os.pathsep)

    def set_variables(**variables):
        for name, text in variables.items():
            monkeypatch.setenv(name, text)

    return set_variables


def test_the_probe_lists_every_device_with_its_cuda_number_and_uuid(machine):
    machine(CUDA_VISIBLE_DEVICES="1")

    assert probe.list_devices() == [
        Device(0, cuda=1, uuid="a0" * 16),
        Device(1, cuda=0, uuid="a1" * 16),
        Device(2, is_software=True),
    ]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, Renderer("egl", "GPU", "1")),
        ({"CUDA_VISIBLE_DEVICES": "1"}, Renderer("egl", "GPU", "0")),
        ({"CUDA_VISIBLE_DEVICES": ""}, Renderer("egl", "software", "2")),
        ({"DISPLAY": "gone"}, Renderer("egl", "GPU", "1")),
        ({"MUJOCO_GL": "egl"}, Renderer("egl", "GPU", "1")),
        ({"MUJOCO_EGL_DEVICE_ID": "2"}, Renderer("egl", "software", "2")),
        ({"MUJOCO_GL": "osmesa"}, Renderer("osmesa", "software")),
        ({"PYOPENGL_PLATFORM": "osmesa"}, Renderer("osmesa", "software")),
        ({"FAULTS": "fff."}, Renderer("osmesa", "software")),
    ],
)
def test_the_choice_follows_the_machine_and_what_the_user_has_set(machine, variables, expected):
    machine(**variables)

    assert find_renderer(0, screen_first=True) == expected


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("f", "eglInitialize failed"), ("c", "crashed"), ("b", "not the one that was drawn")],
)
def test_a_gpu_that_gives_no_frame_is_passed_over_with_a_warning(machine, caplog, fault, reason):
    machine(FAULTS=f".{fault}..")

    assert find_renderer(0, screen_first=False).device == "0"
    assert "device 1" in caplog.text
    assert reason in caplog.text


def test_a_driver_that_hangs_is_given_up_on(machine, monkeypatch):
    machine(FAULTS=".h..")
    monkeypatch.setattr(probe, "TIMEOUT_SECONDS", 0.3)

    with pytest.raises(probe.DriverHangError, match=r"no answer in 0\.3 s"):
        probe.draw("egl", "1")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"FAULTS": "fffb"}, "egl: eglInitialize failed; osmesa: the frame.*libegl1.*libosmesa6"),
        ({"FAULTS": "...c", "MUJOCO_GL": "osmesa"}, "crashed.*unset MUJOCO_GL=osmesa.*libosmesa6"),
        ({"MUJOCO_EGL_DEVICE_ID": "3"}, "no such device.*unset MUJOCO_EGL_DEVICE_ID=3"),
        ({"MUJOCO_GL": "glfw"}, "there is no screen.*unset MUJOCO_GL=glfw"),
        ({"MUJOCO_GL": "off"}, "MUJOCO_GL=off; unset it"),
        ({"MUJOCO_GL": "egl", "PYOPENGL_PLATFORM": "osmesa"}, "disagree"),
    ],
)
def test_when_no_frame_can_come_out_the_error_has_the_cause_and_the_fix(
    machine, variables, message
):
    machine(**variables)

    with pytest.raises(EnvironmentException, match=message):
        find_renderer(0, screen_first=False)


@pytest.fixture
def program(machine, python, tmp_path):
    """Runs a program beside a `mujoco` that notes the variables under which it was imported."""
    (package := tmp_path / "mujoco").mkdir()
    (package / "egl.py").touch()
    (package / "__init__.py").write_text(
        f"import os, mujoco.egl\nSEEN = [os.environ.get(name) for name in {VARIABLES}]"
    )
    start = "import json, os, subprocess, sys\nfrom rlmesh._envs.rendering import *\n"
    return lambda *lines: json.loads(python(start + "\n".join(lines)).stdout)


def test_nothing_is_chosen_until_mujoco_is_imported(program):
    before, seen, facts = program(
        "choose_renderer_on_import(1); choose_renderer_on_import()",
        "import importlib.util; importlib.util.find_spec('mujoco')",
        "before = ['rlmesh._envs.rendering.probe' in sys.modules, renderer_facts()]",
        "import mujoco",
        "print(json.dumps([before, mujoco.SEEN, renderer_facts()]))",
    )

    assert (before, seen) == ([False, None], ["egl", "egl", "0"])
    assert facts == {"backend": "egl", "name": "GPU"}


@pytest.mark.parametrize(
    ("variables", "devices"), [({}, ["1", "0"]), ({"MUJOCO_EGL_DEVICE_ID": "2"}, ["2", "2"])]
)
def test_a_worker_inherits_the_users_choice_but_not_its_callers(
    program, machine, variables, devices
):
    machine(**variables)
    worker = (
        "from rlmesh._envs.rendering import *; choose_renderer_on_import(1); "
        "import mujoco; print(mujoco.SEEN[2], end='')"
    )

    assert devices == program(
        "require_renderer(); require_renderer(); import mujoco",
        f"theirs = subprocess.check_output([sys.executable, '-c', {worker!r}], cwd=sys.path[0])",
        "print(json.dumps([mujoco.SEEN[2], theirs.decode()]))",
    )


def test_the_device_is_hidden_only_from_the_part_of_robosuite_that_checks_it(program, tmp_path):
    (package := tmp_path / "robosuite" / "utils").mkdir(parents=True)
    (package / "binding_utils.py").write_text(
        "import os, mujoco\nSEEN = os.environ.get('MUJOCO_EGL_DEVICE_ID')"
    )

    assert program(
        "require_renderer(); from robosuite.utils.binding_utils import SEEN, mujoco",
        "print(json.dumps([mujoco.SEEN[2], SEEN, os.environ['MUJOCO_EGL_DEVICE_ID']]))",
    ) == ["1", None, "1"]
