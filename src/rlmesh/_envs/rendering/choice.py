"""Finds a renderer that really draws, among those that the user's variables allow."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass

from rlmesh._envs.rendering import probe
from rlmesh._envs.rendering.devices import in_order_of_preference
from rlmesh._rlmesh import EnvironmentException

_logger = logging.getLogger("rlmesh")
_HEADLESS = ("egl", "osmesa")
_GLFW_SYNONYMS = ("glfw", "glx", "enable", "enabled", "on", "true", "1")
_FIXES = {
    "egl": "for EGL, `apt install libegl1 libopengl0` with the GPU's graphics driver (in an NVIDIA "
    "container, set NVIDIA_DRIVER_CAPABILITIES=all)",
    "osmesa": "for OSMesa, which needs no GPU, `apt install libosmesa6`",
    "glfw": "for GLFW, set DISPLAY to a screen that works",
}


@dataclass(frozen=True, slots=True)
class Renderer:
    """A backend from which a frame has come out."""

    backend: str
    name: str
    """What OpenGL calls it, such as "llvmpipe (LLVM 15.0.6, 256 bits)"."""
    device: str | None = None

    def variables(self) -> dict[str, str]:
        """What selects it. MuJoCo takes the screen by default."""
        if self.backend not in _HEADLESS:
            return {}
        device = {} if self.device is None else {"MUJOCO_EGL_DEVICE_ID": self.device}
        return {"MUJOCO_GL": self.backend, "PYOPENGL_PLATFORM": self.backend} | device


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _has_screen() -> bool:
    return bool(_setting("DISPLAY") or _setting("WAYLAND_DISPLAY"))


def _allowed_backends(*, screen_first: bool) -> list[str]:
    """The backends to try, in order."""
    backend, platform = _setting("MUJOCO_GL"), _setting("PYOPENGL_PLATFORM")
    if backend in _GLFW_SYNONYMS:
        return ["glfw"]
    if backend and backend not in _HEADLESS:
        raise EnvironmentException(
            f"MuJoCo cannot render with MUJOCO_GL={backend}; unset it, or set it to egl or osmesa"
        )
    if backend and platform not in ("", backend):
        raise EnvironmentException(
            f"MuJoCo cannot render, as MUJOCO_GL={backend} and PYOPENGL_PLATFORM={platform} "
            "disagree; unset one of them"
        )
    if backend:
        return [backend]
    if platform and platform not in _HEADLESS:
        return ["glfw"]
    implied = platform or ("egl" if _setting("MUJOCO_EGL_DEVICE_ID") else None)
    headless, screen = [implied] if implied else [*_HEADLESS], ["glfw"] if _has_screen() else []
    return screen + headless if screen_first else headless + screen


def _find_egl(worker: int) -> Renderer:
    if chosen := _setting("MUJOCO_EGL_DEVICE_ID"):
        return Renderer("egl", probe.draw("egl", chosen), chosen)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    failure = probe.ProbeError(f"none of its devices is in CUDA_VISIBLE_DEVICES={visible}")
    for device in in_order_of_preference(probe.list_devices(), visible, worker):
        try:
            return Renderer("egl", probe.draw("egl", str(device.index)), str(device.index))
        except probe.DriverHangError:
            raise  # or else every device would take as long
        except probe.ProbeError as error:
            failure = error
            if not device.is_software:
                _logger.warning("MuJoCo cannot render on EGL's device %d: %s", device.index, error)
    raise failure


def _find(backend: str, worker: int) -> Renderer:
    if backend == "glfw" and not _has_screen():
        raise probe.ProbeError("there is no screen")
    return _find_egl(worker) if backend == "egl" else Renderer(backend, probe.draw(backend))


def find_renderer(worker: int, *, screen_first: bool) -> Renderer:
    """The first renderer that draws. If none does, the error says why and what to install."""
    failures: dict[str, probe.ProbeError] = {}
    for backend in _allowed_backends(screen_first=screen_first):
        try:
            renderer = _find(backend, worker)
        except probe.ProbeError as error:
            failures[backend] = error
            continue
        for failed, reason in failures.items():
            if isinstance(reason, probe.DriverCrashError):  # other workers may have fared better
                _logger.warning("MuJoCo renders with %s, not %s: %s", backend, failed, reason)
        return renderer
    names = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "MUJOCO_EGL_DEVICE_ID")
    given = " and ".join(f"{name}={_setting(name)}" for name in names if _setting(name))
    reasons = "; ".join(f"{backend}: {error}" for backend, error in failures.items())
    fixes = [*([f"unset {given}"] if given else []), *(_FIXES[backend] for backend in failures)]
    raise EnvironmentException(
        f"MuJoCo cannot render here ({reasons}). To mend that: {'; or '.join(fixes)}"
    )
