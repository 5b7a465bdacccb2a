"""Choosing a renderer for the real MuJoCo, Gymnasium and dm_control, on Mesa's EGL and OSMesa."""

import json
import os
import textwrap

import pytest

START = """
import json, os, sys, zlib
import numpy as np
from rlmesh._envs.rendering import choose_renderer_on_import, renderer_facts, require_renderer

def with_mujoco():
    import mujoco
    xml = '<mujoco><worldbody><light pos="0 0 3"/><geom size="1"/></worldbody></mujoco>'
    model = mujoco.MjModel.from_xml_string(xml)
    mujoco.mj_step(model, data := mujoco.MjData(model))
    yield
    with mujoco.Renderer(model, 64, 64) as renderer:
        renderer.update_scene(data)
        yield renderer.render()

def with_gymnasium():
    import gymnasium
    with gymnasium.make("Reacher-v5", render_mode="rgb_array", width=64, height=64) as env:
        env.reset(seed=0)
        env.step(np.zeros(2))
        yield
        yield env.render()

def with_dm_control():
    from dm_control import suite
    env = suite.load("cartpole", "balance", task_kwargs={"random": 0})
    env.reset()
    env.step([0])
    yield
    yield env.physics.render(64, 64)

def outcome(function):
    try:
        return function()
    except RuntimeError as error:
        return str(error)

def frame_from(library):
    '''Steps the simulator, which must work, and gives its frame's checksum or the error.'''
    next(stages := globals()[f"with_{library}"]())
    frame = outcome(lambda: list(stages)[0])
    return frame if isinstance(frame, str) else int(frame.std() > 0) and zlib.crc32(frame.tobytes())

def report(*values):
    print(json.dumps(values))
"""
LIBRARIES = ["mujoco", "gymnasium", "dm_control"]
NO_EGL_DRIVER = {"__EGL_VENDOR_LIBRARY_FILENAMES": os.devnull}


@pytest.fixture
def program(python, monkeypatch):
    """Runs a program with no screen, no GPU and no choice made, and gives what it reports."""
    for name in [*os.environ]:
        if name.startswith(("MUJOCO_", "PYOPENGL_")) or name.endswith("DISPLAY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def call(source, **variables):
        done = python(START + textwrap.dedent(source), **variables)
        return json.loads(done.stdout.splitlines()[-1])

    return call


@pytest.fixture
def no_gl(tmp_path):
    """Variables under which each OpenGL library is found first as an empty file."""
    (folder := tmp_path / "broken").mkdir()
    for name in ("EGL", "OSMesa", "GL", "OpenGL"):
        for version in ("", *(f".{number}" for number in range(10))):
            (folder / f"lib{name}.so{version}").touch()
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.parametrize("library", LIBRARIES)
def test_egl_is_taken_unasked_and_else_osmesa_which_draws_the_same_frame(program, library):
    source = f"choose_renderer_on_import(3); report(frame_from({library!r}), renderer_facts())"

    (frame, facts), (other_frame, other) = program(source), program(source, **NO_EGL_DRIVER)

    assert (facts["backend"], other["backend"]) == ("egl", "osmesa")
    assert "llvmpipe" in facts["name"]
    assert frame == other_frame > 0


@pytest.mark.parametrize("library", LIBRARIES)
def test_without_opengl_an_env_steps_and_only_rendering_fails(program, no_gl, library):
    rendered, required, facts = program(
        f"""
        choose_renderer_on_import()
        report(frame_from({library!r}), outcome(require_renderer), renderer_facts())
        """,
        **no_gl,
    )

    assert "apt install libosmesa6" in rendered
    assert (required, facts) == (rendered, None)


def test_without_opengl_an_envs_own_child_process_can_import_mujoco(program, no_gl):
    source = """
        choose_renderer_on_import()
        import mujoco, subprocess
        report(subprocess.call([sys.executable, "-c", "import mujoco"]))
        """

    assert program(source, **no_gl) == [0]


def test_a_choice_of_the_users_that_does_not_work_is_not_replaced(program):
    (error,) = program("report(outcome(require_renderer))", MUJOCO_GL="egl", **NO_EGL_DRIVER)

    assert "unset MUJOCO_GL=egl" in error
    assert "apt install libegl1" in error


@pytest.mark.parametrize("library", ["gymnasium", "dm_control"])
def test_a_benchmark_renders_although_mujoco_was_imported_first(program, library):
    frame, facts = program(
        f"import mujoco; require_renderer(); report(frame_from({library!r}), renderer_facts())"
    )

    assert frame > 0
    assert facts["backend"] == "egl"


@pytest.mark.parametrize("imported", ["OpenGL.GL", "dm_control.suite"])
def test_when_it_is_too_late_to_choose_the_error_says_what_to_set(program, imported):
    (error,) = program(f"import {imported}; report(outcome(require_renderer))", **NO_EGL_DRIVER)

    assert "start Python with MUJOCO_GL=osmesa" in error


def test_importing_pyopengl_before_mujoco_is_in_time(program):
    source = "choose_renderer_on_import(); import OpenGL.GL; report(frame_from('mujoco'))"

    assert program(source, **NO_EGL_DRIVER)[0] > 0


def test_a_run_resumes_on_another_renderer_and_says_so(program, tmp_path):
    source = """
        import gymnasium, rlmesh
        choose_renderer_on_import()
        env = gymnasium.make("Reacher-v5", render_mode="rgb_array")
        result = rlmesh.run(rlmesh.RANDOM_SAMPLE, env, seeds=[0, 1], out=os.environ["OUT"])
        report(len(result.episodes), result.fingerprint["env"]["renderer"], str(result.advisories))
        """
    out = str(tmp_path / "run")

    _, renderer, _ = program(source, OUT=out)
    journal = tmp_path / "run" / "episodes.jsonl"
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    episodes, _, advisories = program(source, OUT=out, **NO_EGL_DRIVER)

    assert (renderer["backend"], episodes) == ("egl", 2)
    assert "env.renderer.backend from 'egl' to 'osmesa'" in advisories


def test_the_fingerprint_of_an_env_that_draws_nothing_names_no_renderer(program):
    source = """
        import rlmesh
        choose_renderer_on_import()
        result = rlmesh.run(rlmesh.RANDOM_SAMPLE, "Reacher-v5", episodes=1, fingerprint=True)
        report(*result.fingerprint["env"])
        """

    assert {"packages", "renderer"} & {*program(source)} == {"packages"}
