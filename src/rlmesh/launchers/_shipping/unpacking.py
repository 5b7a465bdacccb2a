"""Unpacks a Shipment in a worker: it imports the user's modules, and sets their variables."""

from __future__ import annotations

import contextlib
import importlib
import io
import marshal
import pickle
import sys
import threading
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import gymnasium

from rlmesh.launchers._shipping.packing import (
    Code,
    Defined,
    Held,
    Pickled,
    Place,
    Shipment,
    Unsent,
    may_be_remade,
    refusal,
)
from rlmesh.launchers._shipping.pickling import Description, Libraries, Unpicklable, describe, find
from rlmesh.launchers._shipping.sources import SourceFinder
from rlmesh.launchers._shipping.variables import Variable, assign, owner_named, variables_of

_USES = """getattr setattr call iter next bool len contains getitem setitem eq hash str format enter
    exit int float index add radd sub rsub mul rmul lt le gt ge"""


def placeholder(variable: Variable, reason: str) -> Any:
    """An object that takes the place of one that could not be sent, and says so when it is used."""

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise refusal(variable, reason)

    return type("Unsent", (), {f"__{use}__": refuse for use in _USES.split()})()


class _Loaded(NamedTuple):
    value: Any
    objects: Mapping[int, Any]
    """Those within it that other values may share, by their numbers."""


class _Values:
    """Gives each Pickled value, as this worker's own if that is equal, or else as a copy."""

    def __init__(self, pickled: list[Pickled]) -> None:
        self._pickled = pickled
        self._own: dict[int, dict[int, tuple[Any, Description]]] = {}
        self._loaded: dict[int, _Loaded] = {}
        self._errors: dict[int, Exception] = {}

    def offer(self, position: int, value: Any, libraries: Libraries) -> None:
        """An import has given `value` to a variable that should have the one at `position`."""
        if position not in self._loaded and id(value) not in self._own.setdefault(position, {}):
            self._own[position][id(value)] = value, describe(value, libraries)

    def load(self, position: int) -> _Loaded:
        if position in self._errors:
            raise self._errors[position]
        if position not in self._loaded:
            try:
                self._loaded[position] = self._equal_one(position) or self._copy(position)
            except Exception as error:
                self._errors[position] = error
                raise
            self._own.pop(position, None)
        return self._loaded[position]

    def _object_at(self, place: Place) -> Any:
        return self.load(place.position).objects[place.number]

    def _equal_one(self, position: int) -> _Loaded | None:
        pickled = self._pickled[position]
        for value, found in self._own.get(position, {}).values():
            objects = dict(enumerate(found.mutable.values()))
            if found.digest == pickled.digest and all(
                objects.get(number) is self._object_at(place)
                for number, place in pickled.borrowed.items()
            ):
                return _Loaded(value, objects)
        return None

    def _copy(self, position: int) -> _Loaded:
        pickled, object_at = self._pickled[position], self._object_at
        own = self._own.get(position, {}).values()
        spares = [spare for _, found in own for spare in found.unpicklable]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, pid: Any) -> Any:
                if isinstance(pid, tuple):
                    return object_at(pid) if isinstance(pid, Place) else find(*pid)
                held, kinds = Unpicklable(*pid), [kind for kind, _ in spares]
                if held in kinds and may_be_remade(held, pickled.variable):
                    return spares.pop(kinds.index(held))[1]
                return placeholder(pickled.variable, held.reason)

        return _Loaded(*Unpickler(io.BytesIO(pickled.data)).load())


class Unpacker:
    """There is one for the life of a worker, as a module's state lasts from task to task."""

    def __init__(self, shipment: Shipment) -> None:
        self._shipment, self._waiting = shipment, dict(shipment.modules)
        self._values = _Values(shipment.values)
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

    def _load(self, entry: Held) -> Any:
        return self._values.load(entry.position).value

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
            libraries = Libraries(self._shipment.user)
            for variable, entry in new.items():
                if isinstance(entry, Held) and variable in own:
                    self._values.offer(entry.position, own[variable], libraries)
            entries |= {key: self._value(key, entry, own) for key, entry in new.items()}
        for variable, value in entries.items():
            if own.get(variable, own) is not value:
                assign(owners[variable[:2]], variable.name, value)
        for variable in own.keys() - entries.keys():
            delattr(owners[variable[:2]], variable.name)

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
        try:
            return self._load(entry) if isinstance(entry, Held) else entry
        except Exception as error:
            return placeholder(variable, f"unpickling it failed: {error!r}")
