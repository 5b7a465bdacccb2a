"""Reads an env's config as plain data, and finds where it departs from the official one."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from rlmesh._bench.protocol import Protocol
from rlmesh._data.values import MAX_NESTING, sanitize
from rlmesh._identity.provenance import brief, differences, function_digest
from rlmesh._origin import qualified_name
from rlmesh._rlmesh import TargetError, unknown_name
from rlmesh._secrets import redact


def as_data(value: Any, depth: int = 0) -> Any:
    """Turn a value into JSON data. A dataclass or a like object becomes a dict of its fields."""
    if depth > MAX_NESTING:
        raise ValueError(f"a config may nest {MAX_NESTING} deep, and may not hold itself")
    if isinstance(value, functools.partial) or getattr(value, "__name__", "") == "<lambda>":
        return f"{qualified_name(value)} {function_digest(value)}"
    if callable(value) and hasattr(value, "__qualname__"):
        return value.__qualname__
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "_asdict") or hasattr(value, "tolist"):
        value = sanitize(value, ())
    elif not isinstance(value, Mapping | list | enum.Enum | os.PathLike):
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        if state := slots | getattr(value, "__dict__", {}):
            # A config's own private state is a cache. That of an object in it may be all it has.
            public = {name: item for name, item in state.items() if not name.startswith("_")}
            bare = not depth or type(value).__name__.endswith("Namespace")
            value = public if bare else {"class": type(value).__name__, **state}
        elif repr(value) == object.__repr__(value):
            return type(value).__name__
    if isinstance(value, Mapping):
        return {str(key): as_data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [as_data(item, depth + 1) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    needs_repr = isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value))
    return repr(value) if needs_repr else sanitize(value, ())


def wrapper_chain(env: Any, name: str) -> list[object]:
    """List the env and those inside it, down to the first that has the attribute as its own."""
    layers = [env]
    while inspect.getattr_static(env, name, None) is None and hasattr(env, "env"):
        layers.append(env := env.env)
    return layers


def fields_from(env: object, name: str) -> dict[str, Any] | None:
    """Read an attribute or a method of the env, or of one inside it, if that gives fields."""
    found = getattr(wrapper_chain(env, name)[-1], name, None) or getattr(env, name, None)
    data = as_data(found() if callable(found) else found)
    return data if isinstance(data, dict) else None


def refuse_unknown_fields(given: Iterable[str], config: Mapping[str, object] | None) -> None:
    """Raise for an override that names no field of the config, if the config is known."""
    for name in given:
        if config and name.partition(".")[0] not in config:
            raise TargetError(unknown_name("field of the config", name, config))


def _redacted(name: str, value: object) -> object:
    return redact({name: value})[name]


def violations(protocol: Protocol, official: object, actual: object) -> list[str]:
    """Describe each field in which the actual config differs, unless the protocol exempts it."""
    if actual is None or official is None:
        lacking = "config" if actual is None else "official config"
        return [f"the env cannot show its {lacking}, so nothing says that it is the official one"]
    return [
        f"{name}: official {brief(_redacted(name, wanted))}, actual {brief(_redacted(name, found))}"
        for name, wanted, found in differences(official, actual)
        if not protocol.exempts(name)
    ]
