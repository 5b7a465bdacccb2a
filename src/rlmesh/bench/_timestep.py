"""A timestep as plain data, in which form it comes from a worker, and the timestep again."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

from rlmesh._envs.foreign import fields_of

_PACKED = "x.timestep.v1"


class StepType(enum.IntEnum):
    """Where in its episode a timestep is, with dm_env's numbers."""

    FIRST, MID, LAST = range(3)

    def first(self) -> bool:
        return self is StepType.FIRST

    def mid(self) -> bool:
        return self is StepType.MID

    def last(self) -> bool:
        return self is StepType.LAST


class Timestep(tuple[Any, ...]):
    """One that has come from a worker: a named tuple of its fields, which also takes `[name]`."""

    _fields: tuple[str, ...]
    _place: StepType

    def __new__(cls, fields: Mapping[str, Any], place: StepType) -> Timestep:
        timestep = super().__new__(cls, fields.values())
        vars(timestep).update(fields, _fields=tuple(fields), _place=place)
        return timestep

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self._asdict(), self._place

    def __getitem__(self, key: Any) -> Any:
        return getattr(self, key) if isinstance(key, str) else super().__getitem__(key)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, **changes: Any) -> Timestep:
        return Timestep(self._asdict() | changes, self._place)

    def first(self) -> bool:
        return self._place.first()

    def mid(self) -> bool:
        return self._place.mid()

    def last(self) -> bool:
        return self._place.last()


def packed(timestep: Any, place: StepType) -> tuple[Any, ...]:
    """Its names and its place are keys, which a digest ignores, so it has the timestep's own."""
    fields = fields_of(timestep)
    values = (int(x) if isinstance(x, enum.IntEnum) else x for x in fields.values())
    return {_PACKED: {place.name: None}, **dict.fromkeys(fields)}, *values


def unpacked(observation: Any) -> Any:
    """Anything that is not a packed timestep is returned as it is."""
    names = observation[0] if type(observation) is tuple and observation else None
    if not (type(names) is dict and _PACKED in names):
        return observation
    place = StepType[next(iter(names[_PACKED]))]
    fields = dict(zip((name for name in names if name != _PACKED), observation[1:], strict=True))
    if fields.get("step_type") in (place, place.name):  # an enum crosses as a number or a name
        fields["step_type"] = place
    return Timestep(fields, place)
