"""Reads live objects into a tree of digests: the user's code, and the data that it can reach.

The tree must be the same for the same model in any process. So installed code counts by its name
alone, and clocks, random generators, devices, locks and the like do not count.
"""

from __future__ import annotations

import argparse
import contextlib
import enum
import inspect
import marshal
import os
import re
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from rlmesh._identity import kinds
from rlmesh._identity.code import absolute_name, imported_files, read_code
from rlmesh._identity.digests import (
    TensorDigests,
    array_digest,
    bytes_digest,
    holds_data,
    is_tensor,
    path_digest,
)
from rlmesh._identity.kinds import SCALARS, SoftValue
from rlmesh._identity.tree import (
    MAX_CHILDREN,
    SOFT,
    Content,
    Node,
    Parameters,
    branch,
    digest_of,
    hard_part,
    text_digest,
)
from rlmesh._origin import is_users, module_name, own_classes, package_of, qualified_name
from rlmesh._secrets import is_secret, redact

_MAX_DEPTH, _MAX_OBJECTS, _MAX_ITEMS = 60, 1_000_000, 200
_NOTHING = "None"  # as a generator or a lock is often None until it is first needed
_PLAIN_WORDS = re.compile(r"_?[A-Za-z][a-z_-]{0,30}([A-Z][a-z_-]{2,20}){0,2}\d{0,3}")
_CONTAINERS = (dict, types.MappingProxyType, list, tuple, deque, set, frozenset)
_SPACE_PARTS = ("shape", "dtype", "low", "high", "n", "nvec", "spaces")
_ANY_NAME = {"getattr", "vars", "__dict__", "asdict"}  # with these, code may read any attribute


def _numbered(items: Iterable[object]) -> dict[str, object]:
    return {f"[{place}]": item for place, item in enumerate(items)}


class ContentWalk:
    """One reading of some objects into a tree.

    Classes and globals go at the top of the tree under their own names, which keeps it shallow.
    """

    def __init__(self, tensors: TensorDigests, files: Mapping[str, str | None]) -> None:
        self._tensors, self._files = tensors, files
        self._seen: dict[int, tuple[object, str]] = {}  # the object is kept so that its id is too
        self._definitions: dict[str, Node] = {}
        self._queued: dict[tuple[str, int], object] = {}
        self._unvisited: deque[tuple[str, Callable[[], Node]]] = deque()
        self._settings: deque[tuple[str, Callable[[], Node]]] = deque()  # these are read last
        self._names_in_code: set[str] = set()
        self._imported: set[str] = set()
        self._unread: set[str] = set()
        self._depth, self._in_parameters, self._simulators = 0, False, set[str]()

    def read(self, roots: Mapping[str, object]) -> Content:
        children = {name: self._node(value) for name, value in roots.items() if value is not None}
        while queue := self._unvisited or self._settings:
            name, visit = queue.popleft()
            node = visit()
            while name in self._definitions:  # as for several lambdas
                name += "'"
            self._definitions[name] = node
        tree = branch(children | self._definitions, whole=True)
        return Content(tree=tree, unread=sorted(self._unread))

    def _define(
        self, name: str, owner: object, visit: Callable[[], Node], *, last: bool = False
    ) -> None:
        """Queue a class or a global, to be read once and put at the top of the tree.

        With `last`, it waits until all the code has been read.
        """
        if (name, id(owner)) not in self._queued:
            self._queued[name, id(owner)] = owner
            (self._settings if last else self._unvisited).append((name, visit))

    @contextlib.contextmanager
    def _inside(self, *, parameters: bool, simulators: set[str]) -> Iterator[None]:
        """Set how the values within are read.

        With `parameters`, any text may name a file. Objects of the `simulators` packages count by
        their class alone.
        """
        outer = self._in_parameters, self._simulators
        self._in_parameters, self._simulators = parameters, simulators
        try:
            yield
        finally:
            self._in_parameters, self._simulators = outer

    def _node(self, value: Any) -> Node:
        """The node for any value. An object that has been met before gives only its digest."""
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            value = value.item()
        if type(value) in SCALARS or isinstance(value, os.PathLike):
            return self._scalar(value)
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        if self._depth > _MAX_DEPTH or len(self._seen) > _MAX_OBJECTS:
            return self._unreadable(value)
        self._seen[id(value)] = value, "(encloses this)"
        self._depth += 1
        try:
            node = self._compound(value)
        except Exception:  # reading an object can run its code, which may do anything
            node = self._unreadable(value)
        finally:
            self._depth -= 1
        self._seen[id(value)] = value, hard_part(digest_of(node)) or _NOTHING
        return node

    def _unreadable(self, value: object) -> str:
        self._unread.add(name := qualified_name(value))
        return f"({name})"

    def _scalar(self, value: Any) -> str:
        if isinstance(value, str | os.PathLike):
            return self._text(os.fsdecode(value))
        if type(value) is bytes:
            return bytes_digest(value)
        if type(value) in (int, float) and kinds.is_clock_reading(value):
            return _NOTHING
        if type(value) is int and abs(value) >= 10**5:  # it could be a secret
            return text_digest(hex(value))
        return repr(value)

    def _text(self, text: str) -> str:
        if "://" in text and (shown := redact(text)) != text:
            return SOFT + text_digest(shown) + text_digest(text)[-4:]
        if found := self._file(text, named=self._in_parameters):
            return found
        return SOFT * kinds.is_made_for_this_run(text) + text_digest(text)

    def _file(self, text: str, *, named: bool) -> str | None:
        """The digest of the file or folder that a text names, if that counts.

        Any path counts if it is `named` as a parameter. A Gymnasium id queues the code behind it.
        """
        if text in self._files:
            return self._files[text]
        if (spec := gymnasium.registry.get(text)) is not None:
            self._define(f"the id {text}", spec, lambda: self._node(kinds.entry_point(spec)))
        return path_digest(text) if 0 < len(text) < 4096 and (named or holds_data(text)) else None

    def _named(self, name: object, value: object) -> Node:
        """As `_node`, for a value whose name may show it to be a secret, a pid or a timer."""
        if is_secret(name) and isinstance(value, str | bytes | int | list | tuple | dict):
            # Four digits tell that it has changed, and are too few to give it away.
            return SOFT + text_digest(digest_of(self._node(value)))[-4:]
        return _NOTHING if kinds.is_about_this_process(str(name), value) else self._node(value)

    def _members(self, members: Mapping[str, object], **more: Node) -> Node:
        """A branch of named values, and of the nodes in `more`."""
        named = {name: self._named(name, members[name]) for name in sorted(members)}
        if more:  # they are attributes, which may as well be missing as None
            named = {name: node for name, node in named.items() if node != _NOTHING}
        return branch(named | more, whole=bool(more))

    def _compound(self, value: Any) -> Node:
        if isinstance(value, _CONTAINERS):
            return self._container(value)
        if isinstance(value, Parameters):
            with self._inside(parameters=True, simulators=self._simulators):
                return self._members(value.values)
        if isinstance(value, SoftValue):
            with self._inside(parameters=False, simulators=set()):
                return SOFT + text_digest(digest_of(self._node(value.value)))
        if kinds.is_physics_model(value):
            return SOFT + bytes_digest(value.__getstate__())
        if isinstance(value, np.memmap) and value.filename and value.mode == "r":
            return text_digest(f"{path_digest(value.filename)} {value.offset} {value.shape}")
        if isinstance(value, np.ndarray):
            return self._node(value.tolist()) if value.dtype.hasobject else array_digest(value)
        if is_tensor(value):
            return self._tensors(value)
        if kinds.is_process_state(value):
            return _NOTHING
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            return self._definition(value)
        if isinstance(value, np.dtype):
            return text_digest(str(value))
        if isinstance(value, gymnasium.Space):  # its other attributes change by release
            parts = {name: getattr(value, name, None) for name in _SPACE_PARTS}
            return digest_of(self._members(parts))
        if isinstance(value, enum.Enum):
            return text_digest(f"{qualified_name(value)}.{value.name}")
        if isinstance(value, types.MethodType | types.BuiltinFunctionType):
            function = getattr(value, "__func__", value.__name__)
            return self._members({"function": function, "self": value.__self__})
        if isinstance(value, partial):
            given = Parameters(_numbered(value.args) | value.keywords)
            return self._members({"function": value.func, "arguments": given})
        if isinstance(value, property):
            return self._node((value.fget, value.fset))
        if isinstance(value, staticmethod | classmethod):
            return self._node(value.__func__)
        if isinstance(value, argparse.Namespace):
            self._define("the arguments", value, partial(self._script_settings, value), last=True)
            return "(the arguments)"
        return self._instance(value)

    def _container(self, value: Any) -> Node:
        is_mapping = isinstance(value, Mapping)
        items = list(value.items() if is_mapping else value)
        if isinstance(value, set | frozenset):
            return text_digest(repr(sorted(digest_of(self._node(item)) for item in items)))
        if len(items) > (MAX_CHILDREN if is_mapping else _MAX_ITEMS):
            with contextlib.suppress(ValueError):  # unless it is plain data, read it item by item
                return bytes_digest(marshal.dumps(items, 2))
        if not is_mapping:
            return self._members(_numbered(items))
        return branch({self._key_name(key): self._named(key, item) for key, item in items})

    def _key_name(self, key: object) -> str:
        """The name in the tree for a dict's key: itself if it cannot be a secret, else a digest."""
        if isinstance(key, str) and _PLAIN_WORDS.fullmatch(key):
            return key
        return f"[{text_digest(key) if isinstance(key, str) else digest_of(self._node(key))}]"

    def _instance(self, value: object) -> Node:
        """The node for an object of no special kind: its class, and the attributes that count."""
        kind, members, looks_like_env = (
            type(value),
            kinds.attributes(value),
            kinds.looks_like_env(value),
        )
        if own_classes(kind):
            members.pop("_rlmesh_state", None)  # that of a Model, whose reader names its parts
            members = kinds.compiled_parts(value) or members
        elif "__wrapped__" in members:  # a decorator, whose other attributes are caches
            return self._node(members["__wrapped__"])
        elif package_of(value) == "rlmesh":
            return self._node(list(kinds.users_objects_in(value, set())))
        elif looks_like_env:
            members = kinds.simulator_parts(members)
        elif package_of(value) in self._simulators and not kinds.is_settings_object(value):
            members = {}
        else:
            members = kinds.compiled_parts(value) or members
        for name in kinds.constructor_arguments(kind):
            for kept in {name, f"_{name}"} & members.keys():
                if isinstance(members[kept], str | os.PathLike):  # it may name any file or folder
                    members[kept] = Parameters({"path": members[kept]})
        simulators = kinds.simulator_packages(value) if looks_like_env else self._simulators
        parameters = self._in_parameters and kinds.is_settings_object(value)
        with self._inside(parameters=parameters, simulators=simulators):
            return self._members(members, **{"<class>": self._node(kind)})

    def _script_settings(self, record: object) -> Node:
        """The node for a script's settings, less the plain ones that none of the code names.

        Such a setting, like `--workers`, is seldom the model's.
        """
        members = kinds.attributes(record)
        if not self._names_in_code & _ANY_NAME:
            unnamed = members.keys() - self._names_in_code
            plain = (*SCALARS, os.PathLike)
            members = {
                k: x for k, x in members.items() if not (k in unnamed and isinstance(x, plain))
            }
        with self._inside(parameters=True, simulators=set()):
            return self._members(members, **{"<class>": self._node(type(record))})

    def _definition(self, value: type | types.FunctionType | types.ModuleType) -> Node:
        """The node for a module, a class or a function. Installed ones count by name alone."""
        if isinstance(value, types.ModuleType):
            self._use_module(value, None)
            return text_digest(module_name(value.__name__))
        name = qualified_name(value)
        if isinstance(value, type):
            for ancestor in own_classes(value):
                self._define(qualified_name(ancestor), ancestor, partial(self._class, ancestor))
            return text_digest(name)
        if not is_users(value) and hasattr(value, "__wrapped__"):
            return self._node(value.__wrapped__)
        if not (is_users(value) or "<locals>" in value.__qualname__):
            return text_digest(name)
        return self._function(value)

    def _class(self, kind: type) -> Node:
        def counts(name: str, value: object) -> bool:
            if name.startswith("__"):  # but for methods that dataclasses and the like generate
                written = isinstance(value, types.FunctionType) and is_users(value)
                return written and inspect.unwrap(value).__code__.co_filename != "<string>"  # type: ignore[arg-type]
            slots = types.MemberDescriptorType | types.GetSetDescriptorType
            is_default = name in getattr(kind, "__dataclass_fields__", ())
            return not (isinstance(value, slots) or is_default or name == "_is_protocol")

        members = {name: value for name, value in vars(kind).items() if counts(name, value)}
        return self._members(members, **{"<bases>": self._node(kind.__bases__)})

    def _function(self, function: types.FunctionType) -> Node:
        """The node for a function's code, closure and defaults. The globals it reads are queued."""
        captured = {}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with contextlib.suppress(ValueError):  # it has no value yet
                captured[name] = cell.cell_contents
        if not is_users(function):
            return self._members(captured, **{"<code>": text_digest(qualified_name(function))})
        code, scope = read_code(function.__code__), function.__globals__
        self._names_in_code |= code.names
        used = None if code.names & _ANY_NAME else code.names
        for name in sorted(scope if "globals" in code.globals else code.globals & scope.keys()):
            self._use_global(scope, name, used)
        for level, name in sorted(code.imports):
            wanted = absolute_name(level, name, scope.get("__package__"))
            self._definitions.update(imported_files(wanted, self._imported))
        if function.__defaults__ or function.__kwdefaults__:
            defaults = _numbered(function.__defaults__ or ())
            captured["<defaults>"] = defaults | (function.__kwdefaults__ or {})
        found = ((text, self._file(text, named=False)) for text in sorted(code.texts))
        files = {text: digest for text, digest in found if digest}
        more = {"<files>": branch(files)} if files else {}
        return self._members(captured | vars(function), **{"<code>": code.digest}, **more)

    def _use_global(self, scope: dict[str, Any], name: str, used: frozenset[str] | None) -> None:
        """Queue a global that some code reads. `used` is as for `_use_module`."""
        value, path = scope[name], f"{module_name(scope.get('__name__'))}.{name}"
        if isinstance(value, types.ModuleType):
            self._use_module(value, used)
        elif kinds.is_settings_object(value) and own_classes(type(value)) and not callable(value):
            self._define(path, value, partial(self._script_settings, value), last=True)
        elif not name.startswith("__"):
            self._define(path, value, partial(self._named, name, value))

    def _use_module(self, module: types.ModuleType, used: frozenset[str] | None) -> None:
        """Queue the members of a user's module that have the `used` names, or all with None."""
        key = f"module, for {used and sorted(used)}", id(module)
        if is_users(module) and key not in self._queued:
            self._queued[key], scope = module, vars(module)
            for name in sorted(scope if used is None else used & scope.keys()):
                self._use_global(scope, name, used)
