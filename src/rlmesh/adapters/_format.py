"""Whether a declaration is well formed, whatever it is later paired with.

Names that a later release may add to (resample modes, encodings, dtypes) only have to be strings
here, so that such a document still parses; resolution refuses the ones that it needs and lacks.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np

from rlmesh._data.values import value_leaves
from rlmesh.adapters._declaration import MAX_STACK, as_tuple, is_int, is_number, path_name
from rlmesh.adapters._inputs import Concat, Image, Text, parts_of
from rlmesh.adapters._tags import Action, Actuator, Field, Split, StateTag, _UnknownTag
from rlmesh.adapters._vocabulary import (
    ROLE_PREFIXES,
    ROTATION_DIMS,
    CustomEncoding,
    Rotation,
    role_name,
)

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

FieldRule = tuple[str, Callable[[Any], bool]]
"""What a field must be, in words for an error, and the test of that."""
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _finite(value: object) -> bool:
    return is_number(value) and abs(value) <= _FLOAT32_MAX


def _all(value: object, test: Callable[[object], bool]) -> bool:
    return isinstance(value, tuple) and all(map(test, value))


def _one_of(*names: str) -> FieldRule:
    return f"one of {list(names)}", lambda value: value in names


def _count(least: int, most: int) -> FieldRule:
    return f"an integer from {least} to {most}", lambda v: is_int(v) and least <= v <= most


def _is_rotation(value: object) -> bool:
    """Whether it is a Rotation with values of the right number, and orthonormal if 6-D."""
    if not (isinstance(value, Rotation) and _FULL_ROTATION[1](value.encoding)):
        return False
    if not _all(value.value, _finite) or len(value.value) != ROTATION_DIMS[value.encoding]:
        return False
    if len(value.value) != 6:
        return True
    pair = np.reshape(value.value, (2, 3), order="F" if value.encoding == "rot6d_rowmajor" else "C")
    lengths = np.linalg.norm(pair, axis=1)
    return bool(np.abs(lengths - 1).max() <= 1e-4 and abs(pair[0] @ pair[1]) <= 1e-4)


_STRING: FieldRule = ("a string", lambda value: isinstance(value, str))
_FLAG: FieldRule = ("True or False", lambda value: isinstance(value, bool))
_NUMBER: FieldRule = ("a finite number", _finite)
_NAMES: FieldRule = (
    "a name or a non-empty list of names",
    lambda value: bool(as_tuple(value)) and _all(as_tuple(value), _STRING[1]),
)
_PAIR: FieldRule = (
    "a finite (low, high) in that order",
    lambda value: _all(value, _finite) and len(value) == 2 and value[0] <= value[1],
)
_FULL_ROTATION = _one_of(*(name for name in ROTATION_DIMS if name != "gravity_xyz"))

_RULES: dict[str, FieldRule] = {
    "role": (
        f"a plain name, or one that begins with one of {list(ROLE_PREFIXES)}",
        lambda role: isinstance(role, str) and ("/" not in role or role.startswith(ROLE_PREFIXES)),
    ),
    **dict.fromkeys(("part", "frame", "reference", "dtype", "resample"), _STRING),
    **dict.fromkeys(("crop_mode", "channel_order", "entrypoint"), _STRING),
    **dict.fromkeys(("upside_down", "flip_vertical", "allow_upscale", "optional"), _FLAG),
    **dict.fromkeys(("binary", "invert"), _FLAG),
    **dict.fromkeys(("fill", "threshold"), _NUMBER),
    **dict.fromkeys(("fit", "provenance"), _NAMES),
    **dict.fromkeys(("range", "clip"), _PAIR),
    **dict.fromkeys(("height", "width", "channels", "dim", "index"), _count(0, 2**32 - 1)),
    **dict.fromkeys(("pad_to", "lead_dims"), _count(0, 2**32 - 1)),
    **dict.fromkeys(
        ("scale", "offset", "mean", "std"),
        ("a finite number or a list of them", lambda value: _all(as_tuple(value), _finite)),
    ),
    "encoding": (_NAMES[0], lambda value: isinstance(value, CustomEncoding) or _NAMES[1](value)),
    "normalize": (_PAIR[0], lambda value: isinstance(value, bool) or _PAIR[1](value)),
    "layout": _one_of("hwc", "chw"),
    "container": _one_of("array", "list"),
    "stack_pad": _one_of("first", "black"),
    "stack": _count(1, MAX_STACK),
    "offsets": ("a list of integers", lambda value: _all(value, is_int)),
    "reshape": (
        "a list of sizes with at most one -1",
        lambda value: _all(value, lambda n: is_int(n) and n >= -1) and value.count(-1) <= 1,
    ),
    "post_rotate": ("a true Rotation, of the width of its encoding", _is_rotation),
    "transform": ("callable", callable),
}
_ENV_STATE = {"encoding": _NAMES, "provenance": _STRING}
_OVERRIDES: dict[type, dict[str, FieldRule]] = {
    Image: {"fill": _count(0, 255)},
    Text: {"fill": _STRING, "container": _one_of("str", "list")},
    Actuator: {
        "clip": _FLAG,
        "encoding": (
            _FULL_ROTATION[0],
            lambda value: _FULL_ROTATION[1](
                value.base if isinstance(value, CustomEncoding) else value
            ),
        ),
    },
    StateTag: _ENV_STATE,
    Field: _ENV_STATE,
}


def _check_fields(declaration: DataclassInstance, where: str) -> None:
    """Apply to each field the rule for its name. An optional field may be None."""
    rules = _RULES | _OVERRIDES.get(type(declaration), {})
    for field in fields(declaration):
        value = getattr(declaration, field.name)
        if field.name in rules and not (value is None and field.default is None):
            wanted, test = rules[field.name]
            if not test(value):
                raise ValueError(f"{where}: {field.name} must be {wanted}, got {value!r}")


def check_tree(tree: object, side: str) -> None:
    """Raise ValueError at the first malformed leaf of an env's tags or a model's inputs."""
    for keys, leaf in value_leaves(tree):
        where = f"{side} {path_name(keys)!r}"
        if "type" in keys:
            raise ValueError(f"{where}: the key 'type' marks a leaf in JSON; use another name")
        if isinstance(leaf, _UnknownTag):
            continue
        _check_fields(leaf, where)
        for part in parts_of(leaf) if isinstance(leaf, Concat) else ():
            _check_fields(part, where)
        for field in leaf.fields if isinstance(leaf, Split) else ():
            _check_fields(field, where)
            if field.role is None and field != Field(dim=field.dim):
                raise ValueError(f"{where}: a Field without a role takes only dim")


def check_action(action: Action, side: str) -> None:
    """Raise ValueError at the first malformed or repeated actuator. `side` is for the message."""
    _check_fields(action, f"{side} action")
    seen = set()
    for actuator in action.components:
        where = f"{side} actuator {role_name(actuator.role, actuator.part)}"
        _check_fields(actuator, where)
        if actuator.role is not None and (actuator.role, actuator.part) in seen:
            raise ValueError(f"{where} is declared twice; give each its own part")
        seen.add((actuator.role, actuator.part))
