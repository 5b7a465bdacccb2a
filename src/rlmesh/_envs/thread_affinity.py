"""Tells whether an env is tied to one thread, as it is when it holds an OpenGL context."""

from __future__ import annotations

import ctypes
import os
import re
import threading
import traceback

from rlmesh._rlmesh import add_note

_GETTERS = {
    "libOSMesa.so.8": "OSMesaGetCurrentContext",
    "libOSMesa.so.6": "OSMesaGetCurrentContext",
    "libEGL.so.1": "eglGetCurrentContext",
    "libGLX.so.0": "glXGetCurrentContext",
    "libGL.so.1": "glXGetCurrentContext",
    "/System/Library/Frameworks/OpenGL.framework/OpenGL": "CGLGetCurrentContext",
}
HINT = (
    "this env was made on one thread and called on another, as async calls and background servers "
    "do. If it works in a plain loop, it is tied to its thread: pass an EnvFactory instead of the "
    "env object, so that the factory makes it on the thread that steps it"
)
_SIGNS = re.compile(r"thread|event loop|\bcontext\b", re.IGNORECASE)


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


def hint_at_thread(
    error: Exception, home: threading.Thread, *, is_first_call: bool = False
) -> None:
    """Add the hint to an env's error away from `home`, where the env was made or handed over.

    A method that has worked before is suspected only if its error points to threads.
    """
    if threading.current_thread() is home or HINT in getattr(error, "__notes__", ()):
        return
    text = "".join(traceback.format_exception_only(error)) + str(error.__cause__)
    is_thread_local = isinstance(getattr(error, "obj", None), threading.local)
    if is_first_call or is_thread_local or _SIGNS.search(text):
        add_note(error, HINT)
