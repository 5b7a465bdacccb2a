"""Finds the user's own modules and their variables, and tells their objects from libraries'."""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import operator
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from rlmesh._origin import is_installed

_FUNCTION_VARIABLES = ("__code__", "__defaults__", "__kwdefaults__")
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # CPython's flags of a type
# Each process has its own of these, and a copy would be cut off from the library that uses it.
_PER_PROCESS = {
    "random": ["_inst"],
    "numpy.random.mtrand": ["_rand", "_rand._bit_generator"],
    "torch": ["default_generator"],
    "gymnasium": ["registry"],
    "os": ["environ"],
    "sys": ["argv", "modules", "path", "stdin", "__stdout__", "__stderr__", "stdout", "stderr"],
}


class Variable(NamedTuple):
    """Names one variable of a module, of a class or of a function."""

    module: str
    owner: str
    """The qualified name of a class or a function, or empty for the module itself."""
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))


@dataclass(frozen=True, slots=True)
class UserModules:
    """The names of the imported modules that are the user's own, and not installed."""

    importable: frozenset[str]
    scripts: frozenset[str]
    """These are being run now, so a worker must not import them."""

    @classmethod
    def find(cls) -> UserModules:
        importable, scripts = set[str](), {"__main__"}
        for name, module in sys.modules.copy().items():
            members = namespace_of(module)
            file = members.get("__file__")
            if members.get("__name__") != name or name.partition(".")[0] in ("rlmesh", "__main__"):
                continue
            if isinstance(file, str) and file.endswith(".py") and not is_installed(file):
                running = getattr(members.get("__spec__"), "_initializing", False)
                is_script = (running and "__path__" not in members) or not Path(file).is_file()
                (scripts if is_script or name == "__mp_main__" else importable).add(name)
        return cls(frozenset(importable), frozenset(scripts))

    def __contains__(self, name: object) -> bool:
        return name in self.importable or name in self.scripts

    def is_made_by_import(self, value: Any) -> bool:
        """Whether it is a class or a function that a worker finds under its own name."""
        if not issubclass(type(value), type | FunctionType):
            return False
        if not isinstance(module := value.__module__, str) or module not in self.importable:
            return False
        if type(value) is FunctionType and not (  # else a decorator, or a script, has replaced it
            value.__globals__ is namespace_of(sys.modules.get(module))
            and value.__code__.co_name == value.__name__
            and value.__code__.co_freevars in ((), ("__class__",))
        ):
            return False
        return owner_named(module, value.__qualname__) is value

    def owners_in(self, module: str, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield a module's variables, and then those of each class and function that it defines."""
        yield path, (variables := variables_of(owner_named(module, path)))
        for name, value in variables.items():
            if self.defines(Variable(module, path, name), value):
                yield from self.owners_in(module, value.__qualname__)

    def defines(self, variable: Variable, value: Any) -> bool:
        """Whether this is the variable that the `def` or `class` statement of `value` sets."""
        if not self.is_made_by_import(value):
            return False
        return f"{value.__module__}.{value.__qualname__}" == str(variable)


def namespace_of(module: object) -> dict[str, Any]:
    """Return a module's variables. Unlike `vars`, this does not make a lazy module load."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def module_of(function: FunctionType) -> str | None:
    """Name the imported module whose variables are this function's globals, if there is one."""
    name = function.__globals__.get("__name__")
    found = isinstance(name, str) and namespace_of(sys.modules.get(name)) is function.__globals__
    return name if found else None


def owner_named(module: str, path: str) -> Any:
    """Look up a dotted path in a module without importing or running anything, or give None."""
    owner: Any = sys.modules.get(module)
    for name in filter(None, path.split(".")):
        owner = (vars(owner) if issubclass(type(owner), type) else namespace_of(owner)).get(name)
    return owner


def variables_of(owner: Any) -> dict[str, Any]:
    """Return the variables of a module, a class or a function.

    Those that Python itself keeps are left out, as the import in a worker sets them again.
    """
    if type(owner) is FunctionType:
        return {name: getattr(owner, name) for name in _FUNCTION_VARIABLES} | vars(owner)
    is_class = issubclass(type(owner), type)
    if is_class and owner.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
        return {}  # it is compiled
    members = dict(vars(owner) if is_class else namespace_of(owner))
    return {
        name: value
        for name, value in members.items()
        if isinstance(name, str)
        and (
            type(value) is FunctionType
            or not (
                (name.startswith("__") and name.endswith("__"))
                or name == "_abc_impl"
                or type(value) in (MemberDescriptorType, GetSetDescriptorType)
                or (is_class and issubclass(owner, enum.Enum))
                or (value is sys.modules.get(f"{members.get('__name__')}.{name}", members))
            )
        )
    }


def assign(owner: object, name: str, value: object) -> None:
    """Sets a variable, without running any `__setattr__` of a module."""
    if issubclass(type(owner), ModuleType):
        namespace_of(owner)[name] = value
    else:
        setattr(owner, name, value)


@functools.cache
def is_in_project(module: str) -> bool:
    """Whether a module is part of a package that can be installed, as an editable install is."""
    file = namespace_of(sys.modules.get(module.partition(".")[0])).get("__file__")
    if not (isinstance(file, str) and Path(file).name == "__init__.py"):
        return False
    folders = Path(file).parents[1:3]  # the second is for a layout with `src`
    return any((one / name).exists() for one in folders for name in ("pyproject.toml", "setup.py"))


def import_attribute(module: str, path: str) -> Any:
    return operator.attrgetter(path)(importlib.import_module(module))


class LibraryObjects:
    """Knows the objects that belong to installed libraries, which are sent by name."""

    def __init__(self, user: UserModules) -> None:
        self.user = user
        self.per_process: dict[int, tuple[str, str]] = {}
        """By id, the module and the name of each object of which every process has its own."""
        self.summarizing: set[int] = set()
        """The ids of the objects whose parts are being summarized, in case one holds itself."""
        self.namespaces: dict[int, dict[str, Any]] = {}
        """cloudpickle's stand-ins for the globals of functions that belong to no module."""
        for module, paths in _PER_PROCESS.items():
            for path in paths if module in sys.modules else ():
                with contextlib.suppress(AttributeError):
                    self.per_process[id(import_attribute(module, path))] = module, path

    @functools.cached_property
    def names(self) -> dict[int, tuple[str, str]]:
        """By id, the module and the name of each variable's value in an imported library."""
        return {
            id(value): (module, name)
            for module, held in reversed(sys.modules.copy().items())
            if module not in self.user and namespace_of(held).get("__name__") == module
            for name, value in namespace_of(held).copy().items()
        }
