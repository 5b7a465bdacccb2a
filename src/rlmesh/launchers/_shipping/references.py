"""Follows a factory's code to the variables and the modules that it refers to."""

from __future__ import annotations

import dis
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rlmesh.launchers._shipping.pickling import ValueSummary, summarize
from rlmesh.launchers._shipping.variables import (
    LibraryObjects,
    Variable,
    module_of,
    namespace_of,
    owner_named,
    variables_of,
)

_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}
_SET_BY_IMPORT = {*vars(ModuleType("")), "__builtins__", "__cached__", "__file__", "__path__"}
_ANY_GLOBAL = {"globals", "eval", "exec"}


def registry_variable(env_id: str) -> Variable:
    """Name an entry of Gymnasium's registry as a variable, so that it is sent like one."""
    return Variable("", "gymnasium.registry", env_id)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


class ReferenceTracer:
    """Gathers, in `values` and `modules`, all that some objects refer to by data or by code."""

    def __init__(self, libraries: LibraryObjects) -> None:
        self.values: dict[Variable, object] = {}
        self.summaries: dict[int, ValueSummary] = {}
        """By the id of each value."""
        self.modules: set[str] = set()
        """Those that a worker needs, including some that this process has not imported."""
        self.whole_scripts: set[str] = set()
        """Scripts whose variables may be looked up by names that cannot be foreseen."""
        self._libraries, self._user = libraries, libraries.user
        self._unfollowed: list[Variable] = []
        self._followed: dict[int, object] = {}
        self._attributes: set[str] = set()
        self._held_modules: set[str] = set()
        self._specs: dict[str, list[EnvSpec]] = {}
        for spec in gymnasium.registry.copy().values():
            for name in (spec.id, spec.name):
                self._specs.setdefault(name, []).append(spec)

    def follow(self, roots: Mapping[Variable, object]) -> None:
        """Add these variables, and everything that can be reached from them."""
        for variable, value in roots.items():
            self._add(variable, value)
        while self._unfollowed:
            while self._unfollowed:
                self._follow_value(self.values[self._unfollowed.pop()])
            self._follow_attributes()

    def _add(self, variable: Variable, value: object) -> None:
        if variable not in self.values:
            self.values[variable] = value
            self._unfollowed.append(variable)

    def _add_global(self, module: str, name: str) -> None:
        if name in _SET_BY_IMPORT or module not in self._user:
            return
        if name in (members := namespace_of(sys.modules.get(module))):
            self._add(Variable(module, "", name), members[name])

    def _follow_value(self, value: object) -> None:
        if id(value) not in self.summaries:
            self.summaries[id(value)] = found = summarize(value, self._libraries)
            for one in found.code:
                self._follow_code(one)
            for text in found.strings:
                self._follow_text(text)

    def _follow_code(self, held: Any) -> None:
        """Follow a module, a class or a function."""
        if id(held) in self._followed:
            return
        self._followed[id(held)] = held
        if issubclass(type(held), ModuleType):
            self._hold_module(namespace_of(held)["__name__"])
            return
        if self._user.is_made_by_import(held):
            self.modules.add(held.__module__)
            for name, value in variables_of(held).items():
                self._add(Variable(held.__module__, held.__qualname__, name), value)
        if type(held) is not FunctionType:
            for parent in filter(self._user.is_made_by_import, (*held.__mro__, type(held))):
                self._follow_code(parent)
        elif (module := module_of(held)) is None or module in self._user:
            self._follow_function(held, module or "")

    def _follow_function(self, function: FunctionType, module: str) -> None:
        """Follow the globals and the imports that a function's bytecode names."""
        self.modules.add(module)
        package = str(function.__globals__.get("__package__") or "").split(".")
        for code in _with_nested(function.__code__):
            self._attributes.update(code.co_names)
            for instruction in dis.get_instructions(code):
                if instruction.opname in _GLOBAL:
                    self._add_global(module, instruction.argval)
                    if instruction.argval in _ANY_GLOBAL:
                        self.whole_scripts.add(module)
                elif instruction.opname == "IMPORT_NAME":
                    for depth in range(len(package) + 1):  # it may be relative
                        self._import([*package[:depth], *instruction.argval.split(".")])
            if "modules" in code.co_names:  # as in sys.modules[__name__]
                self.whole_scripts.add(module)

    def _import(self, parts: list[str]) -> None:
        for name in itertools.accumulate(filter(None, parts), "{}.{}".format):
            members = namespace_of(sys.modules.get(name))
            if name in self._user or (members and not members.get("__file__")):
                self._hold_module(name)
            elif not members and "." not in name:
                self.modules.add(name)

    def _hold_module(self, module: str) -> None:
        """Note that code has the module itself, and so may read any of its attributes."""
        self.modules.add(module)
        self._held_modules.add(module)
        self.whole_scripts.add(module)

    def _follow_text(self, text: str) -> None:
        """Follow a string that is a Gymnasium id, or an entry point such as `module:Class`."""
        module, colon, name = text.rpartition(":")
        for spec in self._specs.get(name, ()):
            self._add(registry_variable(spec.id), spec)
        if colon and all(map(str.isidentifier, module.split("."))):
            self._add_global(module, name.partition(".")[0])
            if module not in self._user.scripts:
                self._import(module.split("."))

    def _follow_attributes(self) -> None:
        """Follow each attribute of a held module whose name any code so far has used."""
        modules = list(self._held_modules)
        for module in modules:
            for name in self._attributes & namespace_of(sys.modules.get(module)).keys():
                if owner_named(module, name) is not sys.modules.get(inner := f"{module}.{name}", 0):
                    self._add_global(module, name)
                elif inner not in self._held_modules:
                    self._hold_module(inner)
                    modules.append(inner)
