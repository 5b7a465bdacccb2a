"""Asks the OpenGL libraries that are already loaded whether this thread has a context."""

from __future__ import annotations

import ctypes
import os

_GETTERS = {
    "libOSMesa.so.8": "OSMesaGetCurrentContext",
    "libOSMesa.so.6": "OSMesaGetCurrentContext",
    "libEGL.so.1": "eglGetCurrentContext",
    "libGLX.so.0": "glXGetCurrentContext",
    "libGL.so.1": "glXGetCurrentContext",
    "/System/Library/Frameworks/OpenGL.framework/OpenGL": "CGLGetCurrentContext",
}


def has_current_context() -> bool:
    for library, name in _GETTERS.items():
        try:
            getter = ctypes.CDLL(library, mode=os.RTLD_NOLOAD)[name]
        except (OSError, AttributeError):
            continue
        getter.restype = ctypes.c_void_p
        if getter():
            return True
    return False
