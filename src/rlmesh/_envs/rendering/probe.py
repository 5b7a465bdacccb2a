"""Asks another process what OpenGL can do here.

A driver may crash or hang, and one that has been loaded can spoil a process for any other.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlmesh._envs.rendering.devices import Device

_PROGRAM = Path(__file__).with_name("probe_program.py")
TIMEOUT_SECONDS = 30.0


class ProbeError(Exception):
    """A backend does not work, for the reason in the message."""


class DriverCrashError(ProbeError):
    """A driver has crashed, instead of saying that it does not work."""


class DriverHangError(DriverCrashError):
    """A driver has not answered in time."""


def _run(*arguments: str, variables: Mapping[str, str] = os.environ) -> Any:
    child = subprocess.Popen(
        [sys.executable, "-S", _PROGRAM, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=variables,
    )
    try:
        output, _ = child.communicate(timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise DriverHangError(f"the driver gave no answer in {TIMEOUT_SECONDS:g} s") from None
    finally:
        child.kill()  # without waiting, as a process that is stuck in a driver may never end
    try:
        report = json.loads(output.splitlines()[-1])
    except (IndexError, ValueError):
        status = child.returncode
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise DriverCrashError(f"the driver crashed ({how})") from None
    if "error" in report:
        raise ProbeError(report["error"])
    return report["result"]


def list_devices() -> list[Device]:
    """EGL's devices. None of them is opened."""
    # Without this variable, a driver gives the CUDA numbers that the variable itself refers to.
    variables = {name: text for name, text in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    found = _run("devices", variables=variables)
    return [Device(index, **facts) for index, facts in enumerate(found)]


def draw(backend: str, device: str | None = None) -> str:
    """Draw a frame with "glfw", "osmesa", or "egl" on a device. Returns the renderer's name."""
    arguments = sys.path if backend == "glfw" else [] if device is None else [device]
    return str(_run(backend, *arguments))
