"""Finds a benchmark by its name, which may go on to name a convention and a task.

The shipped benchmarks are the modules of `rlmesh.bench`. Other packages declare theirs in an
entry-point group.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from rlmesh._bench.protocol import Protocol
from rlmesh._bench.referee import RefereeFactory, RefereeSettings
from rlmesh._discovery import member, public_modules
from rlmesh._rlmesh import TargetError, unknown_name

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints


def _declared() -> EntryPoints:
    from importlib.metadata import entry_points  # which is slow to import

    return entry_points(group="rlmesh.protocols")


def _shipped() -> dict[str, Protocol]:
    """Find the Protocols in the variables of `rlmesh.bench`'s modules, alone or in tuples."""
    found: dict[str, Protocol] = {}
    for module in public_modules("rlmesh.bench"):
        values = vars(module).values()
        for one in itertools.chain(values, *(x for x in values if isinstance(x, tuple))):
            if isinstance(one, Protocol) and found.setdefault(one.name, one) is not one:
                raise RuntimeError(f"{module.__name__} has a second protocol named {one.name}")
    return found


def protocol_names() -> list[str]:
    """List the shipped protocols, and those that installed packages declare."""
    return sorted({*_shipped(), *_declared().names})


def _installed(name: str) -> Protocol:
    return _shipped().get(name) or _checked(_declared()[name].load(), name)


def _checked(found: object, name: str) -> Protocol:
    if not isinstance(found, Protocol):
        raise TargetError(f"{name} is not a rlmesh.bench.Protocol, but {found!r}")
    return found


def _family(name: str) -> list[str]:
    """The names of that benchmark's conventions, the default one first."""
    benchmark = name.partition("@")[0].lower()
    return [known for known in protocol_names() if known.partition("@")[0].lower() == benchmark]


def get_protocol(name: str | Protocol) -> Protocol:
    """Find a protocol as `name`, `name@convention` or `module:attribute`."""
    if isinstance(name, Protocol):
        return name
    if not (family := _family(name)):
        if ":" in name:
            return _checked(member(name), name)
        raise TargetError(unknown_name("protocol", name, protocol_names()))
    for known in family:
        if known.lower() == name.lower():
            return _installed(known)
    conventions = {one.convention: one for one in map(_installed, family) if one.convention}
    benchmark, _, convention = name.partition("@")
    if not conventions:
        raise TargetError(f"{benchmark} has no conventions, so leave out @{convention}")
    if convention.lower() not in conventions:
        raise TargetError(unknown_name(f"convention of {benchmark}", convention, conventions))
    return conventions[convention.lower()]


def impersonation(protocol: Protocol) -> tuple[str, ...]:
    """The violation of a protocol that has an installed one's name, but is not that one."""
    is_altered = protocol.name in protocol_names() and _installed(protocol.name) != protocol
    return (f"protocol: it is not the installed one named {protocol.name}",) * is_altered


def factory_for(protocol: Protocol, task: str | None = None) -> RefereeFactory:
    """The factory with which `run` and the like play a protocol, or one of its tasks."""
    settings = RefereeSettings(protocol=protocol, violations=impersonation(protocol))
    return RefereeFactory(settings, task=task)


def named_benchmark(word: str) -> RefereeFactory | None:
    """The factory for a word like `libero-goal@openpi/3`, or None if it names no benchmark."""
    name, slash, task = word.strip().partition("/")
    return factory_for(get_protocol(name), task if slash else None) if _family(name) else None
