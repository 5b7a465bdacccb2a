"""Notices when an object, or anything that it holds, changes. It is quick enough for every step."""

from __future__ import annotations

import gc
import io
import operator
import random
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash

from rlmesh._data.values import digest
from rlmesh._origin import is_users, own_classes, package_of

_MOST_OBJECTS = 200_000
_WHOLE_BYTES, _SAMPLES = 1 << 20, 4096
_NOT_STATE = (
    *(int, float, complex, str, bytes, np.generic, np.dtype, type, type(None)),
    *(types.ModuleType, types.CodeType, types.FrameType, io.IOBase, weakref.ref),
)
_PLUMBING = {"rlmesh", "logging", "threading", "asyncio", "concurrent", "jax", "jaxlib"}


class ChangeDetector:
    """Remembers what each reachable object refers to, and the contents of arrays and generators."""

    def __init__(self, roots: Sequence[object]) -> None:
        self._roots = roots
        self._record: tuple[list[object], list[object], list[Callable[[], Any]], list[Any]] | None
        self._record = None

    def changed(self) -> bool:
        """Whether anything differs from the latest `refresh`."""
        if self._record is None:
            return True
        holders, held, readers, readings = self._record
        try:
            if gc.get_referents(*holders) != held:
                return True
            return bool(readers) and [read() for read in readers] != readings
        except (ValueError, RuntimeError, TypeError):  # an array has been replaced by another
            return True

    def refresh(self) -> None:
        if self.changed():
            holders, readers = _survey(self._roots)
            self._record = holders, gc.get_referents(*holders), readers, [r() for r in readers]


def _survey(roots: Sequence[object]) -> tuple[list[object], list[Callable[[], Any]]]:
    """The objects that hold others, and a function for each piece of state that C code keeps."""
    holders: list[object] = []
    readers: list[Callable[[], Any]] = []
    seen, unseen = {id(np.random.mtrand._rand), id(vars(random)["_inst"])}, list(roots)
    while unseen and len(seen) < _MOST_OBJECTS:
        item: Any = unseen.pop()
        if isinstance(item, _NOT_STATE) or id(item) in seen:
            continue
        seen.add(id(item))
        if package_of(item) in _PLUMBING and not any(item is root for root in roots):
            continue
        if reader := _reader_of(item):
            readers.append(reader)
        elif isinstance(item, types.FunctionType):
            unseen += (item.__closure__ or ()) if is_users(item) else ()
        elif isinstance(item, types.BuiltinFunctionType | types.MethodType):
            unseen.append(item.__self__)
        else:
            # Asking for __dict__ may create it, which would later look like a change.
            attributes: Any = getattr(item, "__dict__", None)
            if "__wrapped__" in (attributes or ()) and not own_classes(type(item)):
                unseen.append(attributes["__wrapped__"])  # the rest is a cache
                continue
            holders.append(item)
            if isinstance(item, Iterator) and package_of(item) in ("builtins", "itertools"):
                _position(item)  # asking for a generator's frame creates it
                readers.append(partial(_position, item))
            unseen += gc.get_referents(item)
            unseen.append(attributes)
            for kind in own_classes(type(item)):
                if id(kind) not in seen:
                    seen.add(id(kind))
                    holders += gc.get_referents(vars(kind))  # the dict behind that view
                    unseen += _class_data(kind)
    return holders, readers


def _class_data(kind: type) -> Iterator[object]:
    for name, value in vars(kind).items():
        if not (name.startswith("__") or hasattr(type(value), "__get__")):  # as methods have
            yield value


def _reader_of(item: Any) -> Callable[[], Any] | None:
    if isinstance(item, np.ndarray | bytearray):
        return partial(_contents, item)
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return item.getstate
    if isinstance(item, np.random.Generator | np.random.RandomState):
        return lambda: digest(item._bit_generator.state)  # type: ignore[union-attr]
    if package_of(item) == "torch" and hasattr(item, "manual_seed"):
        return lambda: item.get_state().numpy().tobytes()
    if hasattr(type(item), "is_inference") and hasattr(type(item), "_version"):  # a torch tensor
        if item.is_inference():  # torch does not count the writes to these
            return lambda: repr(item.flatten()[:_SAMPLES].tolist())
        return lambda: item._version
    return None


def _position(iterator: Iterator[Any]) -> object:
    if (frame := getattr(iterator, "gi_frame", None)) is not None:  # a generator
        return frame.f_lasti, [*map(id, frame.f_locals.values())]
    return repr(iterator), operator.length_hint(iterator)


def _contents(array: Any) -> int:
    """Reading all of a large array would take as long as the prediction, so it is sampled."""
    if isinstance(array, np.ndarray):
        if array.nbytes > _WHOLE_BYTES:
            array = array.flat[:: array.size // _SAMPLES + 1]
        array = array.tobytes()
    return xxhash.xxh3_64_intdigest(array)
