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

from rlmesh._api.shipping.pickling import (
    SCALARS,
    Description,
    Libraries,
    Pickler,
    Unpicklable,
    describe,
)
from rlmesh._api.shipping.reach import Reach, registration
from rlmesh._api.shipping.sources import Source, importable_sources, imported_sources
from rlmesh._api.shipping.variables import UserModules, Variable, is_in_project, namespace_of

_MOST_UNUSED_BYTES = 8 << 20  # so that a policy's weights stay behind, even in the env's own file


class Pickled(NamedTuple):
    group: int
    position: int
    digest: bytes | None
    """A worker may keep its own value if that has this digest."""


class Code(NamedTuple):
    marshalled: bytes


class Unsent(NamedTuple):
    reason: str


class Defined(NamedTuple):
    """The class or the function that the worker's import has made is the variable's value."""


class Group(NamedTuple):
    """Values that share objects, pickled one after another."""

    pickles: bytes
    variables: list[Variable]
    """The first variable that has each value."""
    must_load: bool
    """Some of it is not made by any import."""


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
    groups: list[Group]
    things: list[Pickled]
    registrations: list[Pickled]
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
            return f"it holds a {held.kind}, which cannot be pickled"
    return None if remade and is_in_project(variable.module) else found.failure


def _is_constant(value: Any) -> bool:
    kind = type(value)
    return all(map(_is_constant, value)) if kind is tuple else kind in SCALARS


def _grouped(descriptions: Mapping[int, Description]) -> list[list[int]]:
    """The keys, in their order, gathered so that no two groups share a mutable object."""
    parents = {key: key for key in descriptions}

    def root(key: int) -> int:
        while parents[key] != key:
            parents[key] = parents[parents[key]]
            key = parents[key]
        return key

    holders, groups = dict[int, int](), dict[int, list[int]]()
    for key, found in descriptions.items():
        for other in {holders.setdefault(held, key) for held in found.mutable}:
            parents[root(other)] = root(key)
    for key in descriptions:
        groups.setdefault(root(key), []).append(key)
    return list(groups.values())


class _Packer:
    def __init__(self, reach: Reach, libraries: Libraries) -> None:
        self._reach, self._libraries, self._user = reach, libraries, libraries.user
        self.values, self.groups = dict(reach.values), list[Group]()
        self._entries: dict[int, Pickled | Unsent] = {}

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

    def pickle_values(self) -> None:
        first, found, forced = dict[int, Variable](), dict[int, Description](), set()
        for variable, value in self.values.items():
            if type(value) is CodeType or self._direct_entry(variable, value):
                continue
            if variable.module not in self._user.importable:
                forced.add(id(value))
            if first.setdefault(id(value), variable) == variable:
                known = self._reach.descriptions.get(id(value))
                found[id(value)] = known or describe(value, self._libraries, _MOST_UNUSED_BYTES)
        for keys in _grouped(found):
            pickler, variables = Pickler(file := io.BytesIO(), self._libraries), list[Variable]()
            for key in keys:
                variable, failure = first[key], found[key].failure
                if not failure:
                    pickler.dump(self.values[variable])
                    digest = (
                        None if _obstacle(found[key], variable, self._user) else found[key].digest
                    )
                    self._entries[key] = Pickled(len(self.groups), len(variables), digest)
                    variables.append(variable)
                else:
                    self._entries[key] = Unsent(failure)
            self.groups.append(Group(file.getvalue(), variables, not forced.isdisjoint(keys)))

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
    packer.pickle_values()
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
        groups=packer.groups,
        things=[*map(packer.entry, roots)],
        registrations=[one for one in map(packer.entry, specs) if isinstance(one, Pickled)],
    )
