"""A program that lists EGL's devices, or draws one pixel as MuJoCo's backends would.

It runs in a process of its own, without `site`, and so imports nothing of rlmesh. Its arguments are
`devices`, `egl DEVICE`, `osmesa`, or `glfw` followed by the folders in which to find that package.
The last line that it prints is JSON, with either a `result` or an `error`.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_float, c_int, c_ssize_t, c_void_p
from typing import Any

_EGL_NONE, _EGL_EXTENSIONS, _EGL_OPENGL_API = 0x3038, 0x3055, 0x30A2
_EGL_PLATFORM_DEVICE_EXT, _EGL_CUDA_DEVICE_NV, _EGL_DEVICE_UUID_EXT = 0x313F, 0x323A, 0x335C
_EGL_CONFIG = (
    *(0x3024, 8, 0x3023, 8, 0x3022, 8, 0x3021, 8),  # bits of red, green, blue and alpha
    *(0x3025, 24, 0x3026, 8),  # bits of depth and stencil
    *(0x3033, 0x1, 0x3040, 0x8, _EGL_NONE),  # off-screen surfaces, and desktop OpenGL
)
_GL_RGBA, _GL_RGBA8, _GL_UNSIGNED_BYTE, _GL_RENDERER = 0x1908, 0x8058, 0x1401, 0x1F01
_GL_FRAMEBUFFER, _GL_RENDERBUFFER, _GL_COLOR_ATTACHMENT0 = 0x8D40, 0x8D41, 0x8CE0
_GL_COLOR_BUFFER_BIT = 0x4000
_MAX_DEVICES = 256


def _load(*names: str) -> ctypes.CDLL:
    """The first of these libraries that loads, under any of the file names that PyOpenGL tries."""
    reasons = []
    for name in names:
        for version in ("", *(f".{number}" for number in range(9, -1, -1))):
            try:
                return ctypes.CDLL(f"lib{name}.so{version}", ctypes.RTLD_GLOBAL)
            except OSError as error:
                if not str(error).startswith(f"lib{name}.so{version}: cannot open"):
                    reasons.append(str(error))
    raise RuntimeError(reasons[0] if reasons else f"lib{names[0]} is not installed")


class _Functions:
    """Calls the functions of EGL or OpenGL, whose addresses a backend gives by name."""

    def __init__(self, address_of: Callable[[str], int | None]) -> None:
        self._address_of = address_of

    @classmethod
    def of(cls, get_proc_address: Any) -> _Functions:
        get_proc_address.restype = c_void_p
        return cls(lambda name: get_proc_address(name.encode()))

    def call(self, name: str, *arguments: object, returns: Any = c_int) -> Any:
        if not (address := self._address_of(name)):
            raise RuntimeError(f"no driver provides {name}")
        return ctypes.CFUNCTYPE(returns)(address)(*arguments)

    def require(self, name: str, *arguments: object) -> None:
        if not self.call(name, *arguments):
            raise RuntimeError(f"{name} failed")

    def create(self, name: str, *arguments: object) -> c_void_p:
        if not (handle := self.call(name, *arguments, returns=c_void_p)):
            raise RuntimeError(f"{name} failed")
        return c_void_p(handle)


def _draw(gl: _Functions) -> str:
    """Fill a framebuffer in the current context and read it back. Returns the renderer's name."""
    frame, color, pixel = c_int(), c_int(), ctypes.create_string_buffer(4)
    gl.call("glGenFramebuffers", 1, byref(frame))
    gl.call("glBindFramebuffer", _GL_FRAMEBUFFER, frame)
    gl.call("glGenRenderbuffers", 1, byref(color))
    gl.call("glBindRenderbuffer", _GL_RENDERBUFFER, color)
    gl.call("glRenderbufferStorage", _GL_RENDERBUFFER, _GL_RGBA8, 1, 1)
    gl.call(
        "glFramebufferRenderbuffer", _GL_FRAMEBUFFER, _GL_COLOR_ATTACHMENT0, _GL_RENDERBUFFER, color
    )
    gl.call("glClearColor", *map(c_float, (1, 0, 1, 1)))
    gl.call("glClear", _GL_COLOR_BUFFER_BIT)
    gl.call("glReadPixels", 0, 0, 1, 1, _GL_RGBA, _GL_UNSIGNED_BYTE, pixel)
    if pixel.raw != b"\xff\x00\xff\xff":
        raise RuntimeError("the frame that came out is not the one that was drawn")
    return str(gl.call("glGetString", _GL_RENDERER, returns=c_char_p).decode(errors="replace"))


def _open_egl() -> tuple[_Functions, list[c_void_p]]:
    egl = _Functions.of(_load("EGL").eglGetProcAddress)
    devices, count = (c_void_p * _MAX_DEVICES)(), c_int()
    egl.call("eglQueryDevicesEXT", _MAX_DEVICES, devices, byref(count))
    if not count.value:
        raise RuntimeError("no driver offers a device")
    return egl, [c_void_p(device) for device in devices[: count.value]]


def _describe(egl: _Functions, device: c_void_p) -> dict[str, object]:
    extensions = egl.call("eglQueryDeviceStringEXT", device, _EGL_EXTENSIONS, returns=c_char_p)
    has = (extensions or b"").decode().split()
    cuda, uuid, size = c_ssize_t(), ctypes.create_string_buffer(16), c_int()
    has_cuda = "EGL_NV_device_cuda" in has and egl.call(
        "eglQueryDeviceAttribEXT", device, _EGL_CUDA_DEVICE_NV, byref(cuda)
    )
    has_uuid = "EGL_EXT_device_persistent_id" in has and egl.call(
        "eglQueryDeviceBinaryEXT", device, _EGL_DEVICE_UUID_EXT, len(uuid), uuid, byref(size)
    )
    return {
        "is_software": "EGL_MESA_device_software" in has,
        "cuda": cuda.value if has_cuda else None,
        "uuid": uuid.raw.hex() if has_uuid else None,
    }


def _list_devices() -> list[dict[str, object]]:
    egl, devices = _open_egl()
    return [_describe(egl, device) for device in devices]


def _draw_with_egl(index: str) -> str:
    _load("OpenGL", "GL")  # PyOpenGL needs one of them beside EGL
    egl, devices = _open_egl()
    if not (index.isdecimal() and int(index) < len(devices)):
        raise RuntimeError(f"there is no such device, as the last is {len(devices) - 1}")
    device = devices[int(index)]
    display = egl.create("eglGetPlatformDisplayEXT", _EGL_PLATFORM_DEVICE_EXT, device, None)
    egl.require("eglInitialize", display, None, None)
    wanted, config, count = (c_int * len(_EGL_CONFIG))(*_EGL_CONFIG), c_void_p(), c_int()
    egl.require("eglChooseConfig", display, wanted, byref(config), 1, byref(count))
    if not count.value:
        raise RuntimeError("it has no framebuffer of the kind that MuJoCo needs")
    egl.require("eglBindAPI", _EGL_OPENGL_API)
    context = egl.create("eglCreateContext", display, config, None, None)
    egl.require("eglMakeCurrent", display, None, None, context)
    return _draw(egl)


def _draw_with_osmesa() -> str:
    osmesa = _Functions.of(_load("OSMesa").OSMesaGetProcAddress)
    context = osmesa.create("OSMesaCreateContextExt", _GL_RGBA, 24, 8, 0, None)
    surface = ctypes.create_string_buffer(4)
    osmesa.call("OSMesaMakeCurrent", context, surface, _GL_UNSIGNED_BYTE, 1, 1)
    return _draw(osmesa)


def _draw_with_glfw(*folders: str) -> str:
    sys.path[:] = folders
    glfw: Any = __import__("glfw")
    glfw.ERROR_REPORTING = "raise"
    glfw.init()
    glfw.window_hint(glfw.VISIBLE, 0)
    glfw.make_context_current(glfw.create_window(1, 1, "rlmesh", None, None))
    return _draw(_Functions(glfw.get_proc_address))


def main(job: str, *arguments: str) -> None:
    jobs: dict[str, Callable[..., object]] = {
        "devices": _list_devices,
        "egl": _draw_with_egl,
        "osmesa": _draw_with_osmesa,
        "glfw": _draw_with_glfw,
    }
    try:
        report = {"result": jobs[job](*arguments)}
    except Exception as error:
        report = {"error": str(error)}
    os.write(1, f"\n{json.dumps(report)}\n".encode())
    os._exit(0)  # a driver may crash or hang as it is unloaded


if __name__ == "__main__":
    main(*sys.argv[1:])
