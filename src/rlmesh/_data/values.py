"""Observations, actions and infos as trees: containers, with arrays, numbers or text as leaves."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, IntEnum
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import xxhash

from rlmesh import spaces

MAX_NESTING = 32
# These take whatever form the user's spaces and spec give them, so no checker can know more.
Observation: TypeAlias = Any
"""An observation as an env gives it."""
Payload: TypeAlias = Any
"""An observation as a model takes it."""
Action: TypeAlias = Any
Info: TypeAlias = dict[str, Any]
Path = tuple[Any, ...]
"""The keys and positions that lead from the root of a value, or of a space, to one leaf."""
_IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None)})
_PLAIN_TYPES: tuple[type[Any], ...] = (bool, int, float, str, bytes)


def path_name(root: str, path: Path) -> str:
    """A leaf's name in messages, such as `obs['arm'][0]`."""
    return root + "".join(f"[{key!r}]" for key in path)


def children(space: spaces.Space[Any]) -> dict[Any, spaces.Space[Any]] | None:
    """A container's spaces by key or position. None for a leaf."""
    if isinstance(space, spaces.Dict):
        return space.spaces
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def space_leaves(space: spaces.Space[Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf space with its path, depth first."""
    if (inner := children(space)) is None:
        yield path, space
    else:
        for key, child in inner.items():
            yield from space_leaves(child, (*path, key))


def value_leaves(value: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf of a value with its path. A list is a leaf: it stands for an array."""
    if isinstance(value, Mapping | tuple):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from value_leaves(child, (*path, key))
    else:
        yield path, value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of a value's mappings and tuples, with `change` applied to each leaf."""
    if isinstance(value, Mapping):
        return {key: map_leaves(change, child) for key, child in value.items()}
    if isinstance(value, tuple):
        return tuple(map_leaves(change, child) for child in value)
    return change(value)


def replace_leaves(value: Any, replacements: Mapping[Path, object], path: Path = ()) -> Any:
    """A value with other leaves at those paths. Only the containers around them are copied."""
    if path in replacements:
        return replacements[path]
    if not (keys := {one[len(path)] for one in replacements if one[: len(path)] == path}):
        return value
    inner = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
    inner |= {key: replace_leaves(inner.get(key), replacements, (*path, key)) for key in keys}
    return inner if isinstance(value, Mapping) else tuple(inner.values())


def is_image(space: spaces.Space[Any]) -> bool:
    """Whether a leaf could be a camera's: colour, depth or grey, in either layout."""
    if not isinstance(space, spaces.Box):
        return False
    return len(space.shape) >= 3 or (len(space.shape) == 2 and min(space.shape) >= 16)


def snapshot(value: Any, enclosing: tuple[int, ...] = ()) -> Any:
    """A copy that later writes to `value` cannot reach. Objects that are not data are shared."""
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind in _IMMUTABLE or id(value) in enclosing or len(enclosing) > MAX_NESTING:
        return value
    enclosing = (*enclosing, id(value))
    if isinstance(value, dict | UserDict):
        clone: Any = {} if kind is dict else copy.copy(value)
        for key, child in value.items():
            clone[key] = snapshot(child, enclosing)
        return clone
    if kind in (list, tuple) or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return getattr(kind, "_make", kind)(snapshot(child, enclosing) for child in value)
    if kind is deque:
        return deque((snapshot(child, enclosing) for child in value), value.maxlen)
    if kind is np.ndarray and value.dtype == object:
        items = (snapshot(child, enclosing) for child in value.flat)
        return np.fromiter(items, object, value.size).reshape(value.shape)
    if names := _field_names(value):
        clone = copy.copy(value)
        for name in names:  # by object's method, as a dataclass may be frozen
            object.__setattr__(clone, name, snapshot(getattr(value, name), enclosing))
        return clone
    if isinstance(value, np.ndarray | list | set | deque | bytearray):
        return value.copy()
    return value.clone() if hasattr(value, "__dlpack__") and hasattr(value, "clone") else value


def _field_names(value: Any) -> list[str]:
    if isinstance(value, SimpleNamespace):
        return list(vars(value))
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(type(value)) else ()
    return [field.name for field in fields if hasattr(value, field.name)]


def digest(value: object) -> str:
    """A short digest of a value's contents. Saved runs hold these, so it must never change.

    It is the same whether the value was served or not, so it ignores key order, the width of a lone
    integer, and objects, whose text may hold an address.
    """
    if type(value) is np.ndarray and value.ndim and not value.dtype.hasobject:
        return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(value).data)
    hasher, unseen = xxhash.xxh3_64(), [value]
    while unseen:
        item = unseen.pop()
        if isinstance(item, np.generic | np.ndarray) and (not item.ndim or item.dtype.hasobject):
            item = item.tolist()
        if isinstance(item, np.ndarray):
            hasher.update(np.ascontiguousarray(item).data)
        elif isinstance(item, Mapping):
            unseen += (item[key] for key in sorted(item, key=str, reverse=True))
        elif isinstance(item, list | tuple):
            unseen += reversed(item)
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            unseen += (getattr(item, field.name) for field in dataclasses.fields(item)[::-1])
        elif isinstance(item, int | float | str | bytes):
            hasher.update(f"{int(item) if isinstance(item, IntEnum) else item!r};".encode())
    return hasher.hexdigest()


def signature(value: object) -> str:
    """The dtypes and shapes of a value's leaves, for error messages."""
    return ", ".join(
        f"{path_name('obs', path)}: "
        + (f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "dtype") else type(leaf).__name__)
        for path, leaf in value_leaves(value)
    )


def shape_error(name: str, shape: Sequence[int], wanted: Sequence[int]) -> ValueError:
    return ValueError(f"{name} has shape {tuple(shape)}, but its space has {tuple(wanted)}")


def sanitize_metadata(info: Mapping[Any, Any]) -> dict[str, Any]:
    """A copy of `info` made of None, bools, numbers, strings, bytes, lists and str-keyed dicts.

    Named tuples become dicts, arrays lists, enums their values, and all else its `str`.
    """
    if not isinstance(info, Mapping):
        raise TypeError(f"sanitize_metadata needs a mapping, got {type(info).__name__}")
    plain: dict[str, Any] = sanitize(info, ())
    return plain


def sanitize(value: Any, path: tuple[Any, ...], enclosing: tuple[int, ...] = ()) -> Any:
    """Any value as plain data, as `sanitize_metadata` describes. `path` locates it in errors."""
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, _PLAIN_TYPES) else value.name
    if value is None or type(value) in _PLAIN_TYPES:
        return value
    if id(value) in enclosing or len(enclosing) > MAX_NESTING:
        fault = "holds itself" if id(value) in enclosing else f"nests deeper than {MAX_NESTING}"
        raise ValueError(f"metadata {fault} at {'.'.join(map(str, path))}")
    enclosing = (*enclosing, id(value))
    if isinstance(value, Mapping):
        return {str(key): sanitize(item, (*path, key), enclosing) for key, item in value.items()}
    if not isinstance(value, type):
        for method in ("_asdict", "tolist", "item"):
            try:
                unwrapped = getattr(value, method)()
            except Exception:  # it has no such method, or one that means something else
                continue
            if type(unwrapped) is not type(value):
                return sanitize(unwrapped, path, enclosing)
    if isinstance(value, list | tuple):
        return [sanitize(item, (*path, i), enclosing) for i, item in enumerate(value)]
    for kind in _PLAIN_TYPES:
        if isinstance(value, kind):
            return kind(value)
    return str(value)
