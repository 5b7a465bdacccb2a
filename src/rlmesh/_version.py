"""This package's version, and those of what it runs on."""

from __future__ import annotations

import platform
import sys
from typing import Any

__version__ = "0.2.0"

_FRAMEWORKS = ("numpy", "gymnasium", "torch", "jax")


def runtime_versions() -> dict[str, Any]:
    # One that another thread is still importing has no version yet.
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _FRAMEWORKS}
    return {
        "package_version": __version__,
        "language": "python",
        "language_version": platform.python_version(),
        "os": sys.platform,
        "os_version": platform.release(),
        "arch": platform.machine(),
        "framework_versions": {name: str(version) for name, version in versions.items() if version},
    }
