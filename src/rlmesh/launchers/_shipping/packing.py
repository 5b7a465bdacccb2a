"""Builds the Shipment that a run sends to each of its workers."""

from __future__ import annotations

import contextlib
import io
import marshal
import pickle
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import gymnasium

from rlmesh.launchers._shipping.pickling import (
    SCALARS,
    Pickler,
    Unpicklable,
    ValueSummary,
    summarize,
)
from rlmesh.launchers._shipping.references import ReferenceTracer, registry_variable
from rlmesh.launchers._shipping.sources import Source, importable_sources, imported_sources
from rlmesh.launchers._shipping.variables import (
    LibraryObjects,
    UserModules,
    Variable,
    is_in_project,
    namespace_of,
)

_MAX_UNUSED_BYTES = 8 << 20  # so that a policy's weights stay behind, even in the env's own file


class SharedObject(NamedTuple):
    """Locates a mutable object: the position of its PickledValue, and its number within that.

    Equal values number their objects alike.
    """

    position: int
    number: int


class PickledValue(NamedTuple):
    """One value, which any number of variables may have."""

    variable: Variable
    """The first of those."""
    data: bytes
    """A pickle of the value, and of a dict of the objects that later values share with it."""
    digest: bytes | None
    """A worker may keep its own value if that has this digest, and shares the same objects."""
    borrowed: dict[int, SharedObject]
    """Where to find each object that it shares with an earlier value, by its own number for it."""


class ValueRef(NamedTuple):
    """Says that a variable has the PickledValue at this position."""

    position: int


class MarshalledCode(NamedTuple):
    """A variable's value is this code object."""

    marshalled: bytes


class Unsent(NamedTuple):
    """A variable's value cannot be sent, so a worker gets a placeholder that gives the reason."""

    reason: str


class DefinedByImport(NamedTuple):
    """A variable's value is the class or the function that the worker's own import has made."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Shipment:
    """All that a worker needs to rebuild some factories and models, with the user's modules."""

    user: UserModules
    sources: dict[str, Source]
    scripts: dict[str, dict[str, object]]
    """The `__file__` and `__package__` of each."""
    imports: list[str]
    """These are imported before any variable is set, since an import may change other modules."""
    modules: dict[str, bytes]
    """For each module, a pickled dict of its owners, each with a dict of its variables."""
    values: list[PickledValue]
    roots: list[ValueRef]
    """The factories and models that were packed, in order."""
    registrations: list[ValueRef]
    """Gymnasium's, which a script makes by imports that its factory does not mention."""


def cannot_send_error(what: object, reason: str) -> TypeError:
    """Make the error for something that a worker needs, but that cannot be pickled."""
    return TypeError(
        f"{what} cannot be sent to a worker, as {reason}. Open files, connections and simulators "
        "inside make() or load(), not outside"
    )


def may_be_remade(held: Unpicklable, variable: Variable) -> bool:
    """Whether an unpicklable object may be replaced by the one that a worker's import makes."""
    return held.is_dataless or (not held.is_stream and is_in_project(variable.module))


def _why_unsendable(found: ValueSummary, variable: Variable, user: UserModules) -> str | None:
    """Say why a value cannot be sent, or return None if it can be, or a worker can remake it."""
    remade = variable.module in user.importable
    for held, _ in found.unpicklable:
        if not (remade and may_be_remade(held, variable)):
            return held.reason
    return None if remade and is_in_project(variable.module) else found.failure


def _is_constant(value: Any) -> bool:
    kind = type(value)
    return all(map(_is_constant, value)) if kind is tuple else kind in SCALARS


class _BorrowingPickler(Pickler):
    """Refers to the objects that an earlier value holds, and notes which those were."""

    def __init__(
        self, libraries: LibraryObjects, places: Mapping[int, SharedObject], position: int
    ) -> None:
        self.file, self.borrowed = io.BytesIO(), set[int]()
        self._places, self._position = places, position
        super().__init__(self.file, libraries)

    def persistent_id(self, value: object) -> object:
        if (place := self._places.get(id(value))) and place.position < self._position:
            self.borrowed.add(id(value))
            return place
        return super().persistent_id(value)


class _Packer:
    """Pickles the variables that a worker is to get, so that they share objects as they do here."""

    def __init__(self, tracer: ReferenceTracer, libraries: LibraryObjects) -> None:
        self._tracer, self._libraries, self._user = tracer, libraries, libraries.user
        self.values = dict(tracer.values)
        self._entries: dict[int, ValueRef | Unsent] = {}

    def add_modules(self) -> None:
        """Add every variable of the user's modules, as code may reach one in ways not traced."""
        whole = self._user.importable | (self._user.scripts & self._tracer.whole_scripts)
        for module in filter(whole.__contains__, sys.modules.copy()):
            for owner, variables in self._user.owners_in(module):
                for name, value in variables.items():
                    self.values.setdefault(Variable(module, owner, name), value)

    def _direct_entry(self, variable: Variable, value: object) -> list[object]:
        """Return a list with the entry of a value that needs no pickle, or else an empty list."""
        if type(value) is CodeType:
            return [MarshalledCode(marshal.dumps(value))]
        if variable.module and _is_constant(value):
            return [value]
        return [DefinedByImport()] if self._user.defines(variable, value) else []

    def _summarized(self) -> list[tuple[Variable, ValueSummary]]:
        """List each value that needs a pickle, with its summary, the smallest first."""
        found: dict[int, tuple[Variable, ValueSummary]] = {}
        for variable, value in self.values.items():
            if not (id(value) in found or self._direct_entry(variable, value)):
                known = self._tracer.summaries.get(id(value))
                summary = known or summarize(value, self._libraries, _MAX_UNUSED_BYTES)
                found[id(value)] = variable, summary
                self._entries[id(value)] = Unsent(summary.failure or "")
        sent = (one for one in found.values() if not one[1].failure)
        return sorted(sent, key=lambda one: len(one[1].mutable))

    def pickle_values(self) -> list[PickledValue]:
        """Pickle each value. An object that several share goes in the first of them."""
        summarized, places, pickled = (
            self._summarized(),
            dict[int, SharedObject](),
            list[PickledValue](),
        )
        for position, (_, found) in enumerate(summarized):
            for index, key in enumerate(found.mutable):
                places.setdefault(key, SharedObject(position, index))
        lent: dict[int, dict[int, object]] = {}
        for position, (variable, found) in reversed([*enumerate(summarized)]):
            pickler = _BorrowingPickler(self._libraries, places, position)
            pickler.dump((self.values[variable], lent.get(position, {})))
            borrowed = {}
            for index, (key, held) in enumerate(found.mutable.items()):
                if key in pickler.borrowed:
                    borrowed[index] = place = places[key]
                    lent.setdefault(place.position, {})[place.number] = held
            digest = None if _why_unsendable(found, variable, self._user) else found.digest
            pickled.append(PickledValue(variable, pickler.file.getvalue(), digest, borrowed))
            self._entries[id(self.values[variable])] = ValueRef(position)
        return pickled[::-1]

    def entry(self, variable: Variable) -> Any:
        """Return what is sent for a variable: a constant itself, or where to get its value."""
        value = self.values[variable]
        return (self._direct_entry(variable, value) or [self._entries[id(value)]])[0]

    def modules(self) -> dict[str, bytes]:
        """Pickle the entries of each module's variables, for `Shipment.modules`."""
        modules: dict[str, dict[str, dict[str, object]]] = {}
        for variable in self.values:
            owners = modules.setdefault(variable.module, {})
            owners.setdefault(variable.owner, {})[variable.name] = self.entry(variable)
        return {name: pickle.dumps(owners) for name, owners in modules.items() if name}


def pack(roots: Sequence[object], *, shares_files: bool) -> Shipment:
    """Pack factories and models. `shares_files` says that workers can import what we can."""
    user = UserModules.find()
    with contextlib.ExitStack() as undoing:
        for name in user.scripts - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            undoing.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return _pack(roots, user, shares_files)


def _pack(roots: Sequence[object], user: UserModules, shares_files: bool) -> Shipment:
    tracer = ReferenceTracer(libraries := LibraryObjects(user))
    root_variables = {Variable("", "", str(place)): root for place, root in enumerate(roots)}
    tracer.follow(root_variables)
    for variable, value in tracer.values.items():
        found = tracer.summaries[id(value)]
        locked = variable in root_variables and found.has_lock and "it holds a lock"
        if reason := _why_unsendable(found, variable, user) or locked:
            raise cannot_send_error(
                "the factory or model" if variable in root_variables else variable, reason
            )
    needed = set(tracer.modules)
    specs = {registry_variable(name): spec for name, spec in gymnasium.registry.copy().items()}
    tracer.follow(specs)  # an id may be put together as the factory runs
    loaded = list(sys.modules.copy())
    imports = [name for name in loaded if name in needed and name in user]
    imports += [name for name in loaded if name in tracer.modules and name not in user]
    (packer := _Packer(tracer, libraries)).add_modules()
    values = packer.pickle_values()
    scripts = {name: namespace_of(sys.modules.get(name)) for name in user.scripts}
    return Shipment(
        user=user,
        sources=({} if shares_files else importable_sources(tracer.modules - user.scripts))
        | imported_sources(user.importable),
        scripts={
            name: {key: members[key] for key in ("__file__", "__package__") if key in members}
            for name, members in scripts.items()
        },
        imports=imports,
        modules=packer.modules(),
        values=values,
        roots=[*map(packer.entry, root_variables)],
        registrations=[one for one in map(packer.entry, specs) if isinstance(one, ValueRef)],
    )
