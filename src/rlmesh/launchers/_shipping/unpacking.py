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
    DefinedByImport,
    MarshalledCode,
    PickledValue,
    SharedObject,
    Shipment,
    Unsent,
    ValueRef,
    cannot_send_error,
    may_be_remade,
)
from rlmesh.launchers._shipping.pickling import Unpicklable, ValueSummary, summarize
from rlmesh.launchers._shipping.sources import SourceFinder
from rlmesh.launchers._shipping.variables import (
    LibraryObjects,
    Variable,
    assign,
    import_attribute,
    owner_named,
    variables_of,
)

_SPECIAL_METHODS = """getattr setattr call iter next bool len contains getitem setitem eq hash str
    format enter exit int float index add radd sub rsub mul rmul lt le gt ge"""


def placeholder(variable: Variable, reason: str) -> object:
    """Make a stand-in for a value that could not be sent, which says so when it is used."""

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise cannot_send_error(variable, reason)

    return type("Unsent", (), {f"__{use}__": refuse for use in _SPECIAL_METHODS.split()})()


class _Loaded(NamedTuple):
    """A PickledValue as this worker now has it."""

    value: object
    objects: Mapping[int, object]
    """Those within it that other values may share, by their numbers."""


class _ValueLoader:
    """Gives each PickledValue, as this worker's own if that is equal, or else as a copy."""

    def __init__(self, pickled: list[PickledValue]) -> None:
        self._pickled = pickled
        self._own: dict[int, dict[int, tuple[object, ValueSummary]]] = {}
        self._loaded: dict[int, _Loaded] = {}
        self._errors: dict[int, Exception] = {}

    def offer(self, position: int, value: object, libraries: LibraryObjects) -> None:
        """Note that an import gave `value` to a variable that should have the one at `position`."""
        if position not in self._loaded and id(value) not in self._own.setdefault(position, {}):
            self._own[position][id(value)] = value, summarize(value, libraries)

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

    def _object_at(self, place: SharedObject) -> object:
        return self.load(place.position).objects[place.number]

    def _equal_one(self, position: int) -> _Loaded | None:
        """Find an offered value that is equal to the one sent, and shares the same objects."""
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
        """Unpickle a value, using this worker's own objects for unpicklable ones where it may."""
        pickled, object_at = self._pickled[position], self._object_at
        own = self._own.get(position, {}).values()
        spares = [spare for _, found in own for spare in found.unpicklable]

        class Unpickler(pickle.Unpickler):
            """Resolves shared objects, each process's own objects, and unpicklable ones."""

            def persistent_load(self, pid: Any) -> object:
                if isinstance(pid, tuple):
                    return (
                        object_at(pid) if isinstance(pid, SharedObject) else import_attribute(*pid)
                    )
                held, kinds = Unpicklable(*pid), [kind for kind, _ in spares]
                if held in kinds and may_be_remade(held, pickled.variable):
                    return spares.pop(kinds.index(held))[1]
                return placeholder(pickled.variable, held.reason)

        return _Loaded(*Unpickler(io.BytesIO(pickled.data)).load())


class Unpacker:
    """Imports the user's modules in a worker, and gives it the shipped factories and models.

    There is one for the life of a worker, as a module's state lasts from task to task.
    """

    def __init__(self, shipment: Shipment) -> None:
        self._shipment, self._unrestored = shipment, dict(shipment.modules)
        self._values = _ValueLoader(shipment.values)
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

    def load_root(self, index: int) -> Any:
        """Load the factory or the model at that index of what was packed."""
        with self._importing():
            return self._load(self._shipment.roots[index])

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        """Set variables once the outermost import has ended, so that no import sees them."""
        with self._lock:
            self._depth += 1
        try:
            yield
            if self._depth == 1:
                self._restore()
        finally:
            with self._lock:
                self._depth -= 1

    def _load(self, entry: ValueRef) -> Any:
        return self._values.load(entry.position).value

    def _restore(self) -> None:
        """Give the variables of each newly imported module the values that they have in the run."""
        entries: dict[Variable, object] = {}
        own: dict[Variable, object] = {}
        owners: dict[tuple[str, str], object] = {}
        # Loading a value may import more modules.
        while modules := [name for name in self._unrestored if name in sys.modules]:
            new: dict[Variable, object] = {}
            for module in modules:
                for path, variables in pickle.loads(self._unrestored.pop(module)).items():
                    if (owner := owner_named(module, path)) is not None:
                        owners[module, path] = owner
                        new |= {Variable(module, path, k): v for k, v in variables.items()}
                        own |= {
                            Variable(module, path, k): v for k, v in variables_of(owner).items()
                        }
            libraries = LibraryObjects(self._shipment.user)
            for variable, entry in new.items():
                if isinstance(entry, ValueRef) and variable in own:
                    self._values.offer(entry.position, own[variable], libraries)
            entries |= {key: self._value(key, entry, own) for key, entry in new.items()}
        for variable, value in entries.items():
            if own.get(variable, own) is not value:
                assign(owners[variable[:2]], variable.name, value)
        for variable in own.keys() - entries.keys():
            delattr(owners[variable[:2]], variable.name)

    def _value(self, variable: Variable, entry: object, own: dict[Variable, object]) -> object:
        """Turn a variable's entry into its value. `own` has the values that the import gave."""
        if isinstance(entry, DefinedByImport):
            if variable in own:
                return own[variable]
            return placeholder(variable, "importing its module no longer defines it")
        if isinstance(entry, MarshalledCode):  # it differs if the file was edited after its import
            code = marshal.loads(entry.marshalled)
            return own[variable] if own.get(variable) == code else code
        if isinstance(entry, Unsent):
            return placeholder(variable, entry.reason)
        try:
            return self._load(entry) if isinstance(entry, ValueRef) else entry
        except Exception as error:
            return placeholder(variable, f"unpickling it failed: {error!r}")
