"""Where a piece of code comes from: the user's own files, or an installed package."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_LIBRARIES = (Path(os.__file__).parent, Path(__file__).parent)
_UNSTABLE_PARTS = re.compile(
    r"^_rlmesh_\d+_|^(rlmesh(?:\.[a-z]\w*)*?)(?:\._|(?<=\.results)\.)[\w.]+"
)


def definition_of(thing: object) -> Any:
    """The class or function that holds the code of an object, or of a partial."""
    while isinstance(thing, functools.partial):
        thing = thing.func
    return thing if inspect.isclass(thing) or inspect.isroutine(thing) else type(thing)


def module_name(name: object) -> str:
    """The name of a module as saved runs have it, which must not vary by process or by release.

    A user's file loses the prefix that it gets when its name is taken. One of rlmesh's private
    modules, or of those in `results`, whose contents may move, is named after its public package.
    """
    return _UNSTABLE_PARTS.sub(r"\1", re.sub(r"^rlmesh\._bench\.", "rlmesh.bench._", str(name)))


def qualified_name(thing: object) -> str:
    """The "module:name" of a thing's class or function, as saved runs have it."""
    defined = definition_of(thing)
    name = getattr(defined, "__qualname__", "").rpartition("<locals>.")[2]  # which pickling drops
    return f"{module_name(getattr(defined, '__module__', ''))}:{name}"


def package_of(instance: object) -> str:
    """The top-level package that defines its class."""
    return str(type(instance).__module__).partition(".")[0]


def source_file(thing: object) -> str | None:
    """The file that defines a thing's class or function, if it has one."""
    try:
        return inspect.getfile(inspect.unwrap(definition_of(thing)))
    except (TypeError, OSError):  # it is compiled, or a class from a notebook
        return None


def is_installed(file: str) -> bool:
    """Whether a file belongs to the standard library or to an installed package."""
    parts = Path(file).parts
    standard = Path(file).is_relative_to(_LIBRARIES[0])
    return standard or "site-packages" in parts or "dist-packages" in parts


@functools.lru_cache(maxsize=4096)
def is_users_file(file: str) -> bool:
    """Whether a file is the user's own: neither installed nor part of rlmesh."""
    ours = Path(file).is_relative_to(_LIBRARIES[1])
    return not (ours or file.startswith("<frozen") or is_installed(file))


def is_users(definition: type | types.FunctionType | types.ModuleType) -> bool:
    """Whether the user wrote it, in a file, a script or a notebook."""
    if isinstance(definition, types.FunctionType):
        file, home = definition.__code__.co_filename, definition.__globals__.get("__file__")
        # Libraries generate methods from text, as dataclasses does.
        return is_users_file(home if file == "<string>" and isinstance(home, str) else file)
    name = definition.__module__ if isinstance(definition, type) else definition.__name__
    module = sys.modules.get(name) if isinstance(definition, type) else definition
    members = getattr(module, "__dict__", {})
    place = members.get("__file__") or next(iter(members.get("__path__") or ()), None)
    return is_users_file(place) if isinstance(place, str) else name == "__main__"


def own_classes(kind: type) -> list[type]:
    """Those of a class and its ancestors that the user wrote."""
    return [ancestor for ancestor in kind.__mro__ if is_users(ancestor)]


def refers_to_package(things: Iterable[object], package: str) -> bool:
    """Whether the modules that define them, or the user's modules that those use, import it."""
    kinds = [definition_of(thing) for thing in things]
    kinds = [one for kind in kinds for one in getattr(kind, "__mro__", [kind])]
    unseen, seen = [str(getattr(kind, "__module__", "")) for kind in kinds], set[str]()
    while unseen:
        if (name := unseen.pop()) in seen:
            continue
        seen.add(name)
        for value in list(getattr(sys.modules.get(name), "__dict__", {}).values()):
            if isinstance(value, type | types.FunctionType | types.ModuleType):
                home = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
                if str(home).partition(".")[0] == package:
                    return True
                unseen += [home] * is_users(value)
    return False
