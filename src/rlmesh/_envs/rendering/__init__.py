"""Chooses how MuJoCo renders on Linux, where its default needs a screen.

MuJoCo and the libraries on it read environment variables as they are imported, so this module sets
those just before, with an `import_hook`. `choice` finds a backend that draws, by a `probe` that
runs `probe_program` in another process, and `devices` spreads workers over the GPUs.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import logging
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from rlmesh._envs.rendering.import_hook import ImportHook
from rlmesh._rlmesh import EnvironmentException

if TYPE_CHECKING:
    from rlmesh._envs.rendering.choice import Renderer

_DEVICE = "MUJOCO_EGL_DEVICE_ID"
_OURS = "MUJOCO_SET_BY_RLMESH"
"""Lists the variables that the user did not set, so that a worker that inherits them chooses again.

With this prefix it goes to Ray's workers whenever they do.
"""
_OSMESA_CONTEXTS = {
    "mujoco.osmesa": "GLContext",
    "dm_control._render.pyopengl.osmesa_renderer": "OSMesaContext",
    "robosuite.renderers.context.osmesa_context": "OSMesaGLContext",
}
# In this order, as the libraries on MuJoCo may load a headless backend after it has loaded GLFW.
_BACKEND_MODULES = {
    "mujoco.egl": "egl",
    "mujoco.osmesa": "osmesa",
    "dm_control._render.pyopengl.egl_renderer": "egl",
    "dm_control._render.pyopengl.osmesa_renderer": "osmesa",
    "mujoco.cgl": "cgl",
    "mujoco.glfw": "glfw",
}


@dataclass(slots=True)
class _State:
    """What this process has found out about rendering."""

    worker: int = 0
    is_settled: bool = False
    """Whether imports have nothing more to choose."""
    renderer: Renderer | None = None
    was_late: bool = False
    """Whether another device than the renderer's may have been opened before it was chosen."""
    refusal: str | None = None
    """Why nothing renders, once contexts have been made to fail with that."""


_state, _lock = _State(), threading.RLock()


def _set_missing(variables: Mapping[str, str]) -> None:
    if missing := {name: text for name, text in variables.items() if not os.environ.get(name)}:
        os.environ.update(missing | {_OURS: json.dumps(missing)})


def _unset_inherited() -> None:
    """Undo what rlmesh has chosen in the process that started this one, unless it is in use."""
    if not _state.is_settled and _backends_left() is None:
        for name, text in json.loads(os.environ.pop(_OURS, "{}")).items():
            if os.environ.get(name) == text:
                del os.environ[name]


def _backends_left() -> list[str] | None:
    """What can still be used once dm_control or PyOpenGL has been loaded. Before that, None."""
    dm_control = sys.modules.get("dm_control._render")
    if hasattr(dm_control, "Renderer"):
        return [getattr(dm_control, "BACKEND", "")]
    if platform := getattr(sys.modules.get("OpenGL.platform"), "PLATFORM", None):
        return ["glfw", *(name.lower() for name in ("EGL", "OSMesa") if name in dir(platform))]
    return None


def _choose(*, screen_first: bool) -> None:
    from rlmesh._envs.rendering.choice import find_renderer

    left = _backends_left()
    renderer = find_renderer(_state.worker, screen_first=screen_first)
    if left is not None and renderer.backend not in left:
        raise EnvironmentException(
            "MuJoCo cannot render, as OpenGL was imported before a backend was chosen; start "
            f"Python with MUJOCO_GL={renderer.backend} PYOPENGL_PLATFORM={renderer.backend}"
        )
    _set_missing(renderer.variables())
    _state.renderer, _state.was_late, _state.is_settled = renderer, left is not None, True


def _refuse_contexts(reason: str) -> None:
    """Let simulators be imported without OpenGL, and fail with `reason` if they come to render.

    OSMesa is the only backend that all of them accept, so its contexts are the ones replaced.
    """

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise EnvironmentException(reason)

    for name, context in _OSMESA_CONTEXTS.items():
        sys.modules[name] = ModuleType(name)
        setattr(sys.modules[name], context, type(context, (), {"__init__": refuse}))
    _set_missing({"MUJOCO_GL": "osmesa"})
    os.unsetenv("MUJOCO_GL")  # for a child process, which would look for the real OSMesa
    _state.refusal = reason


@contextlib.contextmanager
def _choosing_first() -> Iterator[None]:
    with _lock:
        # PyOpenGL has other users than MuJoCo.
        has_mujoco = "mujoco" in sys.modules or importlib.util.find_spec("mujoco")
        if has_mujoco and not _state.is_settled:
            _state.is_settled = True
            try:
                _choose(screen_first=True)
            except EnvironmentException as error:
                if not (os.environ.get("MUJOCO_GL") or os.environ.get("PYOPENGL_PLATFORM")):
                    _refuse_contexts(str(error))
                elif os.environ.get("MUJOCO_GL") in ("egl", "osmesa"):
                    # The import may be about to fail, with an error that names no cause.
                    logging.getLogger("rlmesh").warning("%s", error)
    yield


@contextlib.contextmanager
def _hiding_device() -> Iterator[None]:
    """Get past robosuite's check that EGL's number for the device is in CUDA_VISIBLE_DEVICES.

    The two count differently. robosuite reads the device again when it makes a context.
    """
    importlib.import_module("mujoco")  # which may open the device as it is imported
    device = os.environ.pop(_DEVICE, None)
    try:
        yield
    finally:
        if device is not None:
            os.environ[_DEVICE] = device


_hook = ImportHook(
    dict.fromkeys(("mujoco", "dm_control._render", "OpenGL.platform"), _choosing_first)
    | {"robosuite.utils.binding_utils": _hiding_device}
)


def choose_renderer_on_import(worker: int | None = None) -> None:
    """Have a renderer chosen if MuJoCo is ever imported, on the GPU of the worker with this index.

    A screen that works is left to MuJoCo. If nothing can render, only rendering fails.
    """
    if sys.platform == "linux":
        with _lock:
            _state.worker = _state.worker if worker is None else worker
            _unset_inherited()
            _hook.install()


def require_renderer() -> None:
    """Make sure that MuJoCo can render off screen here. Call this before importing it.

    Called afterwards, it is still in time for Gymnasium, and for dm_control and robosuite if they
    have not been imported, but not for `mujoco.Renderer`.
    """
    choose_renderer_on_import()
    with _lock:
        if _state.refusal is not None:
            raise EnvironmentException(_state.refusal)
        if sys.platform == "linux" and _state.renderer is None:
            _choose(screen_first="mujoco" in sys.modules)


def renderer_facts() -> dict[str, str] | None:
    """The backend that MuJoCo has loaded, if any, and the renderer's name where that is known."""
    loaded = [backend for name, backend in _BACKEND_MODULES.items() if name in sys.modules]
    if not loaded or _state.refusal is not None:
        return None
    chosen = _state.renderer
    # Gymnasium loads the backend that was chosen only when it first renders.
    if chosen is not None and loaded[0] in (chosen.backend, "glfw"):
        return {"backend": chosen.backend} | ({} if _state.was_late else {"name": chosen.name})
    # On Linux MuJoCo loads GLFW by default, also where there is no screen for it.
    return None if loaded[0] == "glfw" and sys.platform == "linux" else {"backend": loaded[0]}
