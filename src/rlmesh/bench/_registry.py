"""Protocols by name: ours, and those that installed packages declare."""

from __future__ import annotations

from importlib.metadata import entry_points

from rlmesh._rlmesh import TargetError, unknown_name
from rlmesh._targets.lookup import member
from rlmesh.bench._protocol import Protocol
from rlmesh.bench.bigym2 import BIGYM2
from rlmesh.bench.metaworld import METAWORLD_MT10

_GROUP = "rlmesh.protocols"
_SHIPPED = {protocol.name: protocol for protocol in (BIGYM2, METAWORLD_MT10)}


def protocol_names() -> list[str]:
    return sorted({*_SHIPPED, *entry_points(group=_GROUP).names})


def get_protocol(name: str | Protocol) -> Protocol:
    """By its name, or as `module:attribute`."""
    if isinstance(name, Protocol):
        return name
    if name.lower() in _SHIPPED:
        return _SHIPPED[name.lower()]
    if declared := entry_points(group=_GROUP, name=name):
        found = declared[name].load()
    elif ":" in name:
        found = member(name)
    else:
        raise TargetError(unknown_name("protocol", name, protocol_names()))
    if not isinstance(found, Protocol):
        raise TargetError(f"{name} is not a rlmesh.bench.Protocol, but {found!r}")
    return found
