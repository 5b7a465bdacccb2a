"""An env's config as plain data, and where it departs from the official one."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterable, Mapping
from typing import Any

from rlmesh._metadata import sanitize
from rlmesh._rlmesh import TargetError, unknown_name
from rlmesh._values import MAX_NESTING
from rlmesh.bench._protocol import Protocol
from rlmesh.results.differences import brief, differences


def as_data(value: Any, depth: int = 0) -> Any:
    """A dataclass or a like object becomes a dict of its fields."""
    if depth > MAX_NESTING:
        raise ValueError(f"a config may nest {MAX_NESTING} deep, and may not hold itself")
    if callable(value) and hasattr(value, "__qualname__"):
        return value.__qualname__
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "_asdict") or hasattr(value, "tolist"):
        value = sanitize(value, ())
    elif hasattr(value, "__dict__") and not isinstance(value, Mapping | list | enum.Enum):
        value = {name: item for name, item in vars(value).items() if not name.startswith("_")}
    if isinstance(value, Mapping):
        return {str(key): as_data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [as_data(item, depth + 1) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    spelt = isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value))
    return repr(value) if spelt else sanitize(value, ())


def shown_by(env: Any, name: str) -> dict[str, Any] | None:
    """An attribute or a method of the env, or of one inside it, if that gives fields."""
    while not hasattr(env, name) and hasattr(env, "env"):
        env = env.env
    found = getattr(env, name, None)
    data = as_data(found() if callable(found) else found)
    return data if isinstance(data, dict) else None


def refuse_unknown_fields(given: Iterable[str], config: Mapping[str, Any] | None) -> None:
    for name in given if config else ():
        if config and name.partition(".")[0] not in config:
            raise TargetError(unknown_name("field of the config", name, config))


def violations(protocol: Protocol, official: Any, actual: Any) -> list[str]:
    if actual is None or official is None:
        lacking = "config" if actual is None else "official config"
        return [f"the env cannot show its {lacking}, so nothing says that it is the official one"]
    return [
        f"{name}: official {brief(wanted)}, actual {brief(found)}"
        for name, wanted, found in differences(official, actual)
        if not protocol.exempts(name)
    ]
