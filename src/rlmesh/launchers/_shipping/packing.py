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
    Description,
    Libraries,
    Pickler,
    Unpicklable,
    describe,
)
from rlmesh.launchers._shipping.reach import Reach, registration
from rlmesh.launchers._shipping.sources import Source, importable_sources, imported_sources
from rlmesh.launchers._shipping.variables import UserModules, Variable, is_in_project, namespace_of

_MOST_UNUSED_BYTES = 8 << 20  # so that a policy's weights stay behind, even in the env's own file


class Place(NamedTuple):
    """One of the mutable objects in a Pickled value. Equal values number them alike."""

    position: int
    number: int


class Pickled(NamedTuple):
    """One value, which any number of variables may have."""

    variable: Variable
    """The first of those."""
    data: bytes
    """A pickle of the value, and of a dict of the objects that later values share with it."""
    digest: bytes | None
    """A worker may keep its own value if that has this digest, and shares the same objects."""
    borrowed: dict[int, Place]
    """Where to find each object that it shares with an earlier value, by its own number for it."""


class Held(NamedTuple):
    """A variable has the Pickled value at this position."""

    position: int


class Code(NamedTuple):
    marshalled: bytes


class Unsent(NamedTuple):
    reason: str


class Defined(NamedTuple):
    """The class or the function that the worker's import has made is the variable's value."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Shipment:
    user: UserModules
    sources: dict[str, Source]
    scripts: dict[str, dict[str, Any]]
    """The `__file__` and `__package__` of each."""
    imports: list[str]
    """These are imported before any variable is set, since an import may change other modules."""
    modules: dict[str, bytes]
    """For each module, a pickled dict of its owners, each with a dict of its variables."""
    values: list[Pickled]
    things: list[Held]
    registrations: list[Held]
    """Gymnasium's, which a script makes by imports that its factory does not mention."""


def refusal(what: object, reason: str) -> TypeError:
    return TypeError(
        f"{what} cannot be sent to a worker, as {reason}. Open files, connections and simulators "
        "inside make() or load(), not outside"
    )


def may_be_remade(held: Unpicklable, variable: Variable) -> bool:
    """Whether the like object that a worker's own import has made may take this one's place."""
    return held.is_tool or (not held.is_stream and is_in_project(variable.module))


def _obstacle(found: Description, variable: Variable, user: UserModules) -> str | None:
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

    def __init__(self, libraries: Libraries, places: Mapping[int, Place], position: int) -> None:
        self.file, self.borrowed = io.BytesIO(), set[int]()
        self._places, self._position = places, position
        super().__init__(self.file, libraries)

    def persistent_id(self, value: Any) -> Any:
        if (place := self._places.get(id(value))) and place.position < self._position:
            self.borrowed.add(id(value))
            return place
        return super().persistent_id(value)


class _Packer:
    def __init__(self, reach: Reach, libraries: Libraries) -> None:
        self._reach, self._libraries, self._user = reach, libraries, libraries.user
        self.values = dict(reach.values)
        self._entries: dict[int, Held | Unsent] = {}

    def add_modules(self) -> None:
        whole = self._user.importable | (self._user.scripts & self._reach.whole_scripts)
        for module in filter(whole.__contains__, sys.modules.copy()):
            for owner, variables in self._user.owners_in(module):
                for name, value in variables.items():
                    self.values.setdefault(Variable(module, owner, name), value)

    def _direct_entry(self, variable: Variable, value: Any) -> Any:
        """The entry of a value that needs no pickle, in a list that is otherwise empty."""
        if type(value) is CodeType:
            return [Code(marshal.dumps(value))]
        if variable.module and _is_constant(value):
            return [value]
        return [Defined()] if self._user.defines(variable, value) else []

    def _described(self) -> list[tuple[Variable, Description]]:
        """Each value that needs a pickle, the smallest first."""
        found: dict[int, tuple[Variable, Description]] = {}
        for variable, value in self.values.items():
            if not (id(value) in found or self._direct_entry(variable, value)):
                known = self._reach.descriptions.get(id(value))
                description = known or describe(value, self._libraries, _MOST_UNUSED_BYTES)
                found[id(value)] = variable, description
                self._entries[id(value)] = Unsent(description.failure or "")
        sent = (one for one in found.values() if not one[1].failure)
        return sorted(sent, key=lambda one: len(one[1].mutable))

    def pickle_values(self) -> list[Pickled]:
        described, places, pickled = self._described(), dict[int, Place](), list[Pickled]()
        for position, (_, found) in enumerate(described):
            for index, key in enumerate(found.mutable):
                places.setdefault(key, Place(position, index))
        lent: dict[int, dict[int, Any]] = {}
        for position, (variable, found) in reversed([*enumerate(described)]):
            pickler = _BorrowingPickler(self._libraries, places, position)
            pickler.dump((self.values[variable], lent.get(position, {})))
            borrowed = {}
            for index, (key, held) in enumerate(found.mutable.items()):
                if key in pickler.borrowed:
                    borrowed[index] = place = places[key]
                    lent.setdefault(place.position, {})[place.number] = held
            digest = None if _obstacle(found, variable, self._user) else found.digest
            pickled.append(Pickled(variable, pickler.file.getvalue(), digest, borrowed))
            self._entries[id(self.values[variable])] = Held(position)
        return pickled[::-1]

    def entry(self, variable: Variable) -> Any:
        value = self.values[variable]
        return (self._direct_entry(variable, value) or [self._entries[id(value)]])[0]

    def modules(self) -> dict[str, bytes]:
        modules: dict[str, dict[str, dict[str, Any]]] = {}
        for variable in self.values:
            owners = modules.setdefault(variable.module, {})
            owners.setdefault(variable.owner, {})[variable.name] = self.entry(variable)
        return {name: pickle.dumps(owners) for name, owners in modules.items() if name}


def pack(things: Sequence[Any], *, shares_files: bool) -> Shipment:
    """`shares_files` says whether workers can import what this process can."""
    user = UserModules.find()
    with contextlib.ExitStack() as undoing:
        for name in user.scripts - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            undoing.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return _pack(things, user, shares_files)


def _pack(things: Sequence[Any], user: UserModules, shares_files: bool) -> Shipment:
    reach = Reach(libraries := Libraries(user))
    roots = {Variable("", "", str(place)): thing for place, thing in enumerate(things)}
    reach.follow(roots)
    for variable, value in reach.values.items():
        found = reach.descriptions[id(value)]
        locked = variable in roots and found.has_lock and "it holds a lock"
        if reason := _obstacle(found, variable, user) or locked:
            raise refusal("the factory or model" if variable in roots else variable, reason)
    needed = set(reach.modules)
    specs = {registration(name): spec for name, spec in gymnasium.registry.copy().items()}
    reach.follow(specs)  # an id may be put together as the factory runs
    loaded = list(sys.modules.copy())
    imports = [name for name in loaded if name in needed and name in user]
    imports += [name for name in loaded if name in reach.modules and name not in user]
    (packer := _Packer(reach, libraries)).add_modules()
    values = packer.pickle_values()
    scripts = {name: namespace_of(sys.modules.get(name)) for name in user.scripts}
    return Shipment(
        user=user,
        sources=({} if shares_files else importable_sources(reach.modules - user.scripts))
        | imported_sources(user.importable),
        scripts={
            name: {key: members[key] for key in ("__file__", "__package__") if key in members}
            for name, members in scripts.items()
        },
        imports=imports,
        modules=packer.modules(),
        values=values,
        things=[*map(packer.entry, roots)],
        registrations=[one for one in map(packer.entry, specs) if isinstance(one, Held)],
    )
