"""Turns arbitrary infos and metadata into plain data."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

import gymnasium

from rlmesh._data.values import MAX_NESTING

_PLAIN: tuple[type[Any], ...] = (bool, int, float, str, bytes)


def sanitize_metadata(info: Mapping[Any, Any]) -> dict[str, Any]:
    """A copy of `info` made of None, bools, numbers, strings, bytes, lists and str-keyed dicts.

    Named tuples become dicts, arrays lists, enums their values, and all else its `str`.
    """
    if not isinstance(info, Mapping):
        raise TypeError(f"sanitize_metadata needs a mapping, got {type(info).__name__}")
    plain: dict[str, Any] = sanitize(info, ())
    return plain


def sanitize(value: Any, path: tuple[Any, ...], enclosing: tuple[int, ...] = ()) -> Any:
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, _PLAIN) else value.name
    if value is None or type(value) in _PLAIN:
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
    for kind in _PLAIN:
        if isinstance(value, kind):
            return kind(value)
    return str(value)


def metadata_of(env: Any) -> dict[str, Any]:
    """A copy of the env's metadata, without a mode that another env may have left there.

    Some vector envs write their mode into the dict that all envs inherit from Gymnasium's classes.
    """
    metadata = getattr(env, "metadata", None) or {}
    inherited = (
        metadata is gymnasium.Env.metadata or metadata is gymnasium.vector.VectorEnv.metadata
    )
    return {k: v for k, v in metadata.items() if not (inherited and k == "autoreset_mode")}
