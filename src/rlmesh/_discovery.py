"""Finds the modules of a package that grows by one module at a time, such as `bench`."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from types import ModuleType


@functools.cache
def public_modules(package: str) -> tuple[ModuleType, ...]:
    """Import each module of `package` whose name has no leading underscore, in order of name.

    All are imported in order to find one, so each must import its own library only on first use.
    """
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    names = sorted(module.name for module in found if not module.name.startswith("_"))
    return tuple(importlib.import_module(f"{package}.{name}") for name in names)
