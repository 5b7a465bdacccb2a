"""Pickles the values of the user's variables, and summarizes them so that two can be compared."""

from __future__ import annotations

import contextlib
import contextvars
import copyreg
import ctypes
import enum
import functools
import gc
import importlib
import io
import itertools
import logging
import marshal
import os
import pickle
import re
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from multiprocessing.synchronize import SemLock
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import xxhash

from rlmesh.launchers._shipping.variables import (
    LibraryObjects,
    import_attribute,
    module_of,
    namespace_of,
    owner_named,
)

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_IMMUTABLE = (enum.Enum, logging.Logger, np.dtype, np.generic, re.Pattern, PurePath, CodeType)
_METHODS = (BuiltinFunctionType, MethodType)
_NAMED = (type, FunctionType, BuiltinFunctionType)
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
# These hold none of the user's data, so the one that a worker's own import makes is as good.
_DATALESS = (ctypes.CDLL, Executor, SemLock, threading.Thread, struct.Struct, weakref.ref)
_FUNCTION_PARTS = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__")
_CachedFunction: Any = type(functools.cache(int))
_CacheEntries = list[tuple[tuple[object, ...], object]]


class Unpicklable(NamedTuple):
    """What is sent in place of an object that cannot be pickled."""

    kind: str
    state: bytes = b""
    """A digest of as much of it as can be seen."""
    is_dataless: bool = False
    """It holds none of the user's data, as with a thread pool or a loaded C library."""
    is_stream: bool = False
    """It changes as it is used, as a generator or a database connection does."""

    @property
    def reason(self) -> str:
        return f"it holds a {self.kind}, which cannot be pickled"


@dataclass(slots=True)
class ValueSummary:
    """What pickling one value came across. Equal values have equal digests in any process."""

    digest: bytes = b""
    failure: str | None = None
    mutable: dict[int, object] = field(default_factory=dict)
    """By id, the objects in it that another value could share, in the order in which they came."""
    unpicklable: list[tuple[Unpicklable, object]] = field(default_factory=list)
    has_lock: bool = False
    code: list[Any] = field(default_factory=list)
    """Modules, functions that are pickled by value, and the user's classes and functions."""
    strings: set[str] = field(default_factory=set)


def _identity(value: object) -> object:
    return value


def _new_function(code: CodeType, module: str, cells: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, namespace_of(importlib.import_module(module)), closure=cells)


def _new_cell() -> CellType:
    return CellType()


def _set_attributes(target: object, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def _set_members(target: object, members: dict[str, object]) -> None:
    object.__getattribute__(target, "__dict__").update(members)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle that sends libraries' objects by name, and notes in `found` what it meets.

    An object that cannot be pickled is replaced by an Unpicklable, and does not fail the whole
    value.
    """

    def __init__(
        self, file: io.BytesIO | _Hasher, libraries: LibraryObjects, max_bytes: int | None = None
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.libraries, self.found, self.max_bytes = libraries, ValueSummary(), max_bytes
        self.globals_ref = libraries.namespaces

    def persistent_id(self, value: Any) -> object:
        if type(value) is Unpicklable:
            return list(value)
        return self.libraries.per_process.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        kind, user = type(value), self.libraries.user
        if issubclass(kind, ModuleType):
            name = namespace_of(value).get("__name__", "")
            if sys.modules.get(name) is value:
                self.found.code.append(value)
                return importlib.import_module, (name,)
        elif user.is_made_by_import(value):
            self.found.code.append(value)
            return NotImplemented
        try:
            reduced = None if issubclass(kind, _DATALESS) else self._reduce(value)
        except Exception:
            reduced = None
        if reduced is NotImplemented:
            return reduced
        if isinstance(reduced, str):  # pickle would search every module for this name
            module, _, path = reduced.partition(".")
            is_full = path and module in sys.modules and owner_named(module, path) is value
            known = (module, path) if is_full else self.libraries.names.get(id(value))
            return (import_attribute, known) if known else reduced
        # An object with no state is likely a sentinel, which is compared by identity.
        is_bare = (
            reduced and reduced[0] is vars(copyreg)["__newobj__"] and reduced[2:] == (None,) * 3
        )
        if (reduced is None or is_bare or issubclass(kind, _NAMED)) and (
            known := self.libraries.names.get(id(value))
        ):
            return import_attribute, known
        if not (issubclass(kind, _IMMUTABLE + _METHODS) or kind.__module__ == "typing"):
            self.found.mutable[id(value)] = value
        if reduced is None:
            self.found.unpicklable.append((placeholder := self._placeholder(value), value))
            return _identity, (placeholder,)
        return reduced

    def _reduce(self, value: Any) -> Any:
        """Return pickle's reduce value for an object, or None if it cannot be pickled."""
        kind: Any = type(value)
        if kind is FunctionType:
            return self._reduce_function(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if kind is CellType:  # cloudpickle would give each function a cell of its own
            held = {}
            with contextlib.suppress(ValueError):  # it is empty
                held["cell_contents"] = value.cell_contents
            return _new_cell, (), held, None, None, _set_attributes
        if kind is CodeType:  # cloudpickle would drop its file's name, which tracebacks show
            return marshal.loads, (marshal.dumps(value),)
        if kind is BuiltinFunctionType and "pybind11" in type(value.__self__).__module__:
            return None  # its pickle cannot be loaded
        if kind in _LOCKS:
            self.found.has_lock = True
            return _LOCKS[kind], ()
        if kind is threading.local:
            return kind, (), dict(vars(value)), None, None, _set_attributes
        if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
            return kind, (), None, None, iter(list(value.items()))
        if kind is _CachedFunction and not self._is_in_library(value):
            # An entry that cannot be sent is computed again.
            entries = [one for one in _cache_entries(value) if self._can_send(one[1], value)]
            settings = value.__wrapped__, *value.cache_parameters().values()
            return _new_cache, settings, entries, None, None, _fill_cache
        if kind in self.dispatch_table:
            return self.dispatch_table[kind](value)
        reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        # Loading would look up `__setstate__` on an empty object, where many a `__getattr__` fails.
        forwards = hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__")
        if forwards and len(reduced) == 5 and type(reduced[2]) is dict:
            return (*reduced, _set_members)
        return reduced

    def _is_in_library(self, cached: Any) -> bool:
        module, name = cached.__module__, getattr(cached, "__qualname__", "")
        return module not in self.libraries.user and owner_named(module, name) is cached

    def _reduce_class(self, value: type) -> Any:
        return super().reducer_override(value)

    def _reduce_function(self, function: FunctionType) -> Any:
        module, user = module_of(function), self.libraries.user
        usual = super().reducer_override
        if not (function.__module__ in user or module in user) and (
            usual(function) is NotImplemented
        ):
            return NotImplemented
        self.found.code.append(function)
        if module is None:
            return self._dynamic_function_reduce(function)
        parts = {name: getattr(function, name) for name in _FUNCTION_PARTS}
        arguments = function.__code__, module, function.__closure__
        return _new_function, arguments, parts, None, None, _set_attributes

    def _summarize_part(self, part: object, whole: object) -> ValueSummary:
        if id(whole) in (summarizing := self.libraries.summarizing):  # it holds itself
            return ValueSummary()
        summarizing.add(id(whole))
        try:
            return summarize(part, self.libraries, self.max_bytes)
        finally:
            summarizing.remove(id(whole))

    def _can_send(self, result: object, cached: object) -> bool:
        found = self._summarize_part(result, cached)
        return not (found.failure or found.unpicklable)

    def _placeholder(self, value: Any) -> Unpicklable:
        """Describe an object that cannot be pickled, so that a worker can match it with its own."""
        kind = type(value)
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        if isinstance(value, _DATALESS) or (
            isinstance(value, io.IOBase) and (value.closed or not value.readable())
        ):
            label = vars(value)["_name"] if isinstance(value, ctypes.CDLL) else ""
            return Unpicklable(name, os.fsencode(str(label or getattr(value, "name", ""))), True)
        is_variable = isinstance(value, contextvars.ContextVar)
        state = value.get(None) if is_variable else getattr(value, "__dict__", None)
        is_stream = isinstance(value, Iterator) or kind.__module__ in ("sqlite3", "socket")
        is_dataless = is_variable or (callable(value) and not is_stream)
        return Unpicklable(name, self._summarize_part(state, value).digest, is_dataless, is_stream)


class _DigestPickler(Pickler):
    """Leaves out what differs between processes, so its output is for hashing, not loading."""

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind is str:
            self.found.strings.add(value)
            return sys.intern(value)  # else the output depends on which strings are one object
        if kind in SCALARS:
            return None
        if known := super().persistent_id(value):
            return known
        if kind in (list, dict, set, bytearray):
            self.found.mutable[id(value)] = value
        if kind in (set, frozenset):
            return [kind, *sorted(value, key=lambda one: repr(one) if type(one) in SCALARS else "")]
        if kind is CodeType:
            return [value.co_code, value.co_names, *value.co_consts]
        return None

    def _reduce_class(self, value: type) -> Any:
        if (reduced := super()._reduce_class(value)) is NotImplemented or len(reduced) < 3:
            return reduced
        members = {
            k: v for k, v in reduced[2][0].items() if k not in ("__slotnames__", "_abc_impl")
        }
        return (
            _identity,
            (value.__qualname__, value.__bases__),
            members,
            None,
            None,
            _set_attributes,
        )


class _TooLarge(BaseException):
    """Stops a pickle at its limit. It is no Exception, so no object's pickling code catches it."""


class _Hasher:
    """A file that only hashes what is written to it, up to a limit."""

    def __init__(self, max_bytes: int | None) -> None:
        self.hash, self._left = xxhash.xxh3_128(), max_bytes or sys.maxsize

    def write(self, data: bytes | memoryview | pickle.PickleBuffer) -> None:
        data = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self._left -= len(data)
        if self._left < 0:
            raise _TooLarge
        self.hash.update(data)


def summarize(
    value: object, libraries: LibraryObjects, max_bytes: int | None = None
) -> ValueSummary:
    """Pickle a value without keeping the bytes, to learn its digest and what it holds."""
    pickler = _DigestPickler(hasher := _Hasher(max_bytes), libraries, max_bytes)
    try:
        pickler.dump(value)
    except _TooLarge:
        return ValueSummary(failure="it is large, and no code was seen to refer to it by name")
    except Exception as error:
        return ValueSummary(failure=f"pickling it failed: {error}")
    pickler.found.digest = hasher.hash.digest()
    return pickler.found


def _cache_entries(cached: Any) -> _CacheEntries:
    """Read the entries of a `functools.lru_cache`, which Python has no interface for.

    Each key is a call's arguments, with `...` before the names and values of its keywords.
    """
    held, size = gc.get_referents(cached), cached.cache_info().currsize
    tables = (one for one in held if type(one) is dict and one is not vars(cached))
    table = next((one for one in reversed([*tables]) if len(one) == size), {})
    if cached.cache_parameters()["maxsize"] is not None:  # each result is listed after its key
        results = {id(key): result for key, result in reversed([*itertools.pairwise(held)])}
        table = {key: results[id(key)] for key in table}
    keys = (key if isinstance(key, tuple) else (key,) for key in table)
    marked = (tuple(... if type(part) is object else part for part in key) for key in keys)
    return list(zip(marked, table.values(), strict=True))


def _new_cache(function: Callable[..., object], maxsize: int | None, typed: bool) -> Any:
    """Make a cached function that first looks among `inherited` entries, as none can be set."""
    inherited: dict[tuple[object, ...], object] = {}

    def call(*arguments: object, **keywords: object) -> object:
        key = (*arguments, *[...] * bool(keywords), *itertools.chain(*keywords.items()))
        key += tuple(map(type, (*arguments, *keywords.values()))) if typed else ()
        return inherited.pop(key) if key in inherited else function(*arguments, **keywords)

    def cache_clear() -> None:
        inherited.clear()
        _CachedFunction.cache_clear(cached)

    cached = functools.update_wrapper(functools.lru_cache(maxsize, typed)(call), function)
    vars(cached).update(inherited=inherited, cache_clear=cache_clear)
    return cached


def _fill_cache(cached: Any, entries: _CacheEntries) -> None:
    cached.inherited.update(entries)
