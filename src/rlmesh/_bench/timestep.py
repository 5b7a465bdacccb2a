"""Carries a dm_env-style timestep from a worker as plain data, and rebuilds it for the policy."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

from rlmesh._data.values import Observation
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
    """A timestep that has come from a worker: a named tuple that also takes `[name]`."""

    _fields: tuple[str, ...]
    _place: StepType

    def __new__(cls, fields: Mapping[str, object], place: StepType) -> Timestep:
        timestep = super().__new__(cls, fields.values())
        vars(timestep).update(fields, _fields=tuple(fields), _place=place)
        return timestep

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self._asdict(), self._place

    def __getitem__(self, key: Any) -> Any:
        return getattr(self, key) if isinstance(key, str) else super().__getitem__(key)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, **changes: object) -> Timestep:
        return Timestep(self._asdict() | changes, self._place)

    def first(self) -> bool:
        return self._place.first()

    def mid(self) -> bool:
        return self._place.mid()

    def last(self) -> bool:
        return self._place.last()


def pack_timestep(timestep: object, place: StepType) -> tuple[Any, ...]:
    """Turn a timestep into a plain tuple that has the same digest as the timestep itself.

    Its names and its place in the episode travel as the keys of a dict, which a digest ignores.
    """
    fields = fields_of(timestep)
    values = (int(x) if isinstance(x, enum.IntEnum) else x for x in fields.values())
    return {_PACKED: {place.name: None}, **dict.fromkeys(fields)}, *values


def unpack_timestep(observation: Observation) -> Observation:
    """Rebuild a packed timestep. Any other observation is returned as it is."""
    names = observation[0] if type(observation) is tuple and observation else None
    if not (type(names) is dict and _PACKED in names):
        return observation
    place = StepType[next(iter(names[_PACKED]))]
    fields = dict(zip((name for name in names if name != _PACKED), observation[1:], strict=True))
    if fields.get("step_type") in (place, place.name):  # an enum crosses as a number or a name
        fields["step_type"] = place
    return Timestep(fields, place)
