"""Unpacks a Shipment in a worker: it imports the user's modules, and sets their variables."""

from __future__ import annotations

import contextlib
import importlib
import io
import marshal
import pickle
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn

import gymnasium

from rlmesh._api.shipping.packing import (
    Code,
    Defined,
    Group,
    Pickled,
    Shipment,
    Unsent,
    may_be_remade,
    refusal,
)
from rlmesh._api.shipping.pickling import Libraries, Unpicklable, describe, find
from rlmesh._api.shipping.sources import SourceFinder
from rlmesh._api.shipping.variables import Variable, assign, owner_named, variables_of

_USES = """getattr setattr call iter next bool len contains getitem setitem eq hash str format enter
    exit int float index add radd sub rsub mul rmul lt le gt ge"""


def placeholder(variable: Variable, reason: str) -> Any:
    """An object that takes the place of one that could not be sent, and says so when it is used."""

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise refusal(variable, reason)

    return type("Unsent", (), {f"__{use}__": refuse for use in _USES.split()})()


class _GroupReader(pickle.Unpickler):
    """Loads the values of a group in order, and only as far as they are asked for."""

    def __init__(self, group: Group) -> None:
        super().__init__(io.BytesIO(group.pickles))
        self.spares: dict[Unpicklable, list[Any]] = {}
        """The objects that cannot be pickled, as this worker's own imports have made them."""
        self._variables, self._values = group.variables, list[Any]()
        self._error: Exception | None = None

    def persistent_load(self, pid: Any) -> Any:
        if isinstance(pid, tuple):
            return find(*pid)
        held, variable = Unpicklable(*pid), self._variables[len(self._values)]
        if may_be_remade(held, variable) and self.spares.get(held):
            return self.spares[held].pop(0)
        return placeholder(variable, f"it holds a {held.kind}, which cannot be pickled")

    def value(self, position: int) -> Any:
        while len(self._values) <= position:
            if self._error is not None:
                raise self._error
            try:
                self._values.append(self.load())
            except Exception as error:
                self._error = error
        return self._values[position]


class Unpacker:
    """There is one for the life of a worker, as a module's state lasts from task to task."""

    def __init__(self, shipment: Shipment) -> None:
        self._shipment, self._waiting = shipment, dict(shipment.modules)
        self._readers: dict[int, _GroupReader] = {}
        self._replaced: set[int] = set()
        self._values: dict[tuple[int, int], Any] = {}
        self._lock, self._depth = threading.Lock(), 0
        self._own_main = sys.modules["__main__"]  # it is still running
        for name, members in shipment.scripts.items():
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(members)
        sys.meta_path.insert(0, SourceFinder(shipment.sources, self._importing))
        specs = []
        with self._importing():
            for name in shipment.imports:
                with contextlib.suppress(Exception):  # it is raised again if the module is needed
                    importlib.import_module(name)
            for entry in shipment.registrations:
                with contextlib.suppress(Exception):  # most are of no use to this env
                    specs.append(self._load(entry))
        gymnasium.registry.update({spec.id: spec for spec in specs})

    def thing(self, index: int) -> Any:
        with self._importing():
            return self._load(self._shipment.things[index])

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        """Variables are set once the outermost import has ended, so that no import sees them."""
        with self._lock:
            self._depth += 1
        try:
            yield
            if self._depth == 1:
                self._restore()
        finally:
            with self._lock:
                self._depth -= 1

    def _reader(self, group: int) -> _GroupReader:
        if group not in self._readers:
            self._readers[group] = _GroupReader(self._shipment.groups[group])
        return self._readers[group]

    def _load(self, entry: Pickled) -> Any:
        return self._reader(entry.group).value(entry.position)

    def _restore(self) -> None:
        entries: dict[Variable, Any] = {}
        own: dict[Variable, Any] = {}
        owners: dict[tuple[str, str], Any] = {}
        # Loading a value may import more modules.
        while modules := [name for name in self._waiting if name in sys.modules]:
            new: dict[Variable, Any] = {}
            for module in modules:
                for path, variables in pickle.loads(self._waiting.pop(module)).items():
                    if (owner := owner_named(module, path)) is not None:
                        owners[module, path] = owner
                        new |= {Variable(module, path, k): v for k, v in variables.items()}
                        own |= {
                            Variable(module, path, k): v for k, v in variables_of(owner).items()
                        }
            self._compare(new, own)
            entries |= {key: self._value(key, entry, own) for key, entry in new.items()}
        for variable, value in entries.items():
            if own.get(variable, own) is not value:
                assign(owners[variable[:2]], variable.name, value)
        for variable in own.keys() - entries.keys():
            delattr(owners[variable[:2]], variable.name)

    def _compare(self, entries: dict[Variable, Any], own: dict[Variable, Any]) -> None:
        """Keeps this worker's own values, in each group where all of them are as they should be."""
        libraries, equal = Libraries(self._shipment.user), dict[tuple[int, int], Any]()
        for variable, entry in entries.items():
            if not isinstance(entry, Pickled) or entry[:2] in self._values:
                continue
            if equal.get(entry[:2], equal) is own.get(variable, own):
                continue
            found = describe(own[variable], libraries) if variable in own else None
            for held, spare in found.unpicklable if found else ():
                self._reader(entry.group).spares.setdefault(held, []).append(spare)
            if found and found.digest == entry.digest:
                equal.setdefault(entry[:2], own[variable])
            elif variable in own or entry[:2] not in equal:
                self._replaced.add(entry.group)
        for (group, position), value in equal.items():
            if not (group in self._replaced or self._shipment.groups[group].must_load):
                self._values[group, position] = value

    def _value(self, variable: Variable, entry: Any, own: dict[Variable, Any]) -> Any:
        if isinstance(entry, Defined):
            if variable in own:
                return own[variable]
            return placeholder(variable, "importing its module no longer defines it")
        if isinstance(entry, Code):  # which differs if the file was edited after its import
            code = marshal.loads(entry.marshalled)
            return own[variable] if own.get(variable) == code else code
        if isinstance(entry, Unsent):
            return placeholder(variable, entry.reason)
        if not isinstance(entry, Pickled):
            return entry
        if entry[:2] not in self._values:
            try:
                self._values[entry[:2]] = self._load(entry)
            except Exception as error:
                return placeholder(variable, f"unpickling it failed: {error!r}")
        return self._values[entry[:2]]
