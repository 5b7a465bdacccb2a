"""Imports code that is known only by name: a user's file, or the modules of `bench`."""

from __future__ import annotations

import difflib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rlmesh._rlmesh import TargetError


@functools.cache
def public_modules(package: str) -> tuple[ModuleType, ...]:
    """Import each module of `package` whose name has no leading underscore, in order of name.

    All are imported in order to find one, so each must import its own library only on first use.
    """
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    names = sorted(module.name for module in found if not module.name.startswith("_"))
    return tuple(importlib.import_module(f"{package}.{name}") for name in names)


def _import_file(path: Path) -> ModuleType:
    given, path = path, path.resolve()
    for module in list(sys.modules.values()):  # the same file may give both env and model
        if isinstance(module, ModuleType) and vars(module).get("__file__") == str(path):
            return module
    if not path.is_file():
        raise TargetError(f"there is no file {given}")
    sys.path.insert(0, str(path.parent))
    # A file may be named after a package that it imports, as in metaworld.py.
    name = path.stem if path.stem not in sys.modules else f"_rlmesh_{len(sys.modules)}_{path.stem}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def import_module(name: str) -> ModuleType:
    """Import a file.py or a module, which may be in the working directory."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if name.endswith(".py"):
        return _import_file(Path(name).expanduser())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise TargetError(f"cannot import {name}: {error}") from None


def _attribute(module: ModuleType, name: str, word: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            close = difflib.get_close_matches(part, dir(found), 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise TargetError(f"{word}: there is no {part!r} in it{hint}")
        found = getattr(found, part)
    return found


def member(word: str) -> Any:
    """What `file.py:name` or `module:name` names."""
    place, _, name = word.rpartition(":")
    return _attribute(import_module(place), name, word)
