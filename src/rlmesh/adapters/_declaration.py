"""What all declarations share: limits on size, canonical arguments, and arrangement in trees.

A declaration is a frozen dataclass, such as an `ImageTag` or a `State`. An env's tags and a model's
inputs are trees of dicts and tuples, with declarations at the leaves.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import fields
from numbers import Real
from typing import TYPE_CHECKING, Any, Final, TypeGuard

import numpy as np

from rlmesh._data.values import value_leaves

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

# A declaration past these sizes is refused before anything is allocated for it.
MAX_NESTING: Final = 32
MAX_AXES: Final = 16  # of a reshaped state, and of an image's lead_dims
MAX_VECTOR_WIDTH: Final = 2**24
MAX_IMAGE_SIDE: Final = 16384
MAX_IMAGE_ROW: Final = 2**20  # width times channels
MAX_LEAF_BYTES: Final = 2**31  # of a frame, a stack, or the window of frames behind a stack
MAX_STACK: Final = 64
MAX_STACK_SPAN: Final = 128
MAX_RENDER_SIDE: Final = 4096

Keys = tuple[str | int, ...]
"""The path from the root of a tree to one of its nodes."""


def is_number(value: object) -> TypeGuard[float]:
    """Whether it is a real number, and not a bool."""
    return isinstance(value, Real) and not isinstance(value, bool)


def is_int(value: object) -> TypeGuard[int]:
    """Whether it is an int, and not a bool."""
    return isinstance(value, int) and not isinstance(value, bool)


def as_tuple(value: object) -> tuple[Any, ...]:
    """An option that may be None, one choice or several, as a tuple."""
    return () if value is None else value if isinstance(value, tuple) else (value,)


def assign(declaration: object, **values: object) -> None:
    """Set fields of a frozen dataclass, while it is being constructed."""
    for name, value in values.items():
        object.__setattr__(declaration, name, value)


def freeze(declaration: DataclassInstance) -> None:
    """Put a declaration's arguments in one canonical, hashable form.

    The form goes by the name of the field. Most values of a wrong type are left as they are, for
    `_format` to refuse. It also checks that there is a label for each element.
    """
    owner = type(declaration).__name__
    for field in fields(declaration):
        value = getattr(declaration, field.name)
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if value is not None and field.name in _CANONICAL_FORMS:
            value = _CANONICAL_FORMS[field.name](value, f"{owner} {field.name}")
        object.__setattr__(declaration, field.name, value)
    labels, dim = getattr(declaration, "labels", None), getattr(declaration, "dim", None)
    if labels is not None and dim is not None and len(labels) != dim:
        raise ValueError(f"{owner} has {len(labels)} labels but dim={dim}")


def _sequence(value: object, what: str = "") -> object:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return value
    return tuple(item.item() if isinstance(item, np.generic) else item for item in value)


def _floats(value: object, what: str = "") -> object:
    value = _sequence(value)
    if isinstance(value, tuple):
        return tuple(float(item) if is_number(item) else item for item in value)
    return float(value) if is_number(value) else value


def _per_axis(value: object, what: str) -> object:
    """One float for all the elements, or a tuple with one for each."""
    value = _floats(value)
    if value == ():
        raise ValueError(f"{what} must be a number or one number for each element, not empty")
    return value


def _choices(value: object, what: str) -> object:
    """One name, or a tuple of several distinct names in order of preference."""
    value = _sequence(value)
    if not isinstance(value, tuple):
        return value
    if not all(isinstance(item, str) for item in value):
        raise ValueError(f"a list given for {what} may hold only names, got {value!r}")
    value = tuple(dict.fromkeys(value))
    return value[0] if len(value) == 1 else value


def _labels(value: object, what: str) -> object:
    value = _sequence(value)
    if not (isinstance(value, tuple) and value and all(isinstance(item, str) for item in value)):
        raise ValueError(f"{what} must be a non-empty sequence of names, got {value!r}")
    if len(set(value)) != len(value):
        raise ValueError(f"{what} must not repeat, got {value!r}")
    return value


def _dtype(value: object, what: str) -> object:
    return np.dtype(value).name if isinstance(value, type | np.dtype) else value


_CANONICAL_FORMS: dict[str, Callable[[object, str], object]] = {
    **dict.fromkeys(("encoding", "fit", "provenance"), _choices),
    **dict.fromkeys(("scale", "offset", "mean", "std"), _per_axis),
    **dict.fromkeys(("range", "clip", "normalize", "value", "threshold"), _floats),
    **dict.fromkeys(("crop", "crop_area"), _floats),
    **dict.fromkeys(("offsets", "reshape", "render"), _sequence),
    "labels": _labels,
    "dtype": _dtype,
}


def path_name(keys: Keys) -> str:
    """The path as messages show it, such as `cameras.wrist[0]`."""
    name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
    return name.removeprefix(".") if keys else "<root>"


def check_depth(keys: Keys) -> None:
    if len(keys) > MAX_NESTING:
        raise ValueError(f"{path_name(keys[:3])}... is nested deeper than {MAX_NESTING} levels")


def map_tree(
    node: object,
    convert: Callable[[Keys, Any], object],
    sequence: Callable[[list[object]], object] = tuple,
    keys: Keys = (),
) -> Any:
    """A copy of the tree with each leaf converted, and each tuple rebuilt by `sequence`."""
    check_depth(keys)
    if isinstance(node, Mapping):
        if not all(isinstance(key, str) for key in node):
            raise TypeError(f"the keys of {path_name(keys)} must be strings, got {list(node)}")
        return {key: map_tree(node[key], convert, sequence, (*keys, key)) for key in node}
    if isinstance(node, tuple):
        return sequence([map_tree(v, convert, sequence, (*keys, i)) for i, v in enumerate(node)])
    return convert(keys, node)


def checked_copy(tree: object, kinds: tuple[type, ...], what: str) -> Any:
    """A copy of the tree. Raises TypeError if a leaf is of none of these kinds."""

    def check(keys: Keys, leaf: object) -> object:
        if not isinstance(leaf, kinds):
            names = ", ".join(kind.__name__ for kind in kinds if not kind.__name__.startswith("_"))
            raise TypeError(
                f"{what} {path_name(keys)} must be a dict, a tuple or one of {names}; "
                f"got {type(leaf).__name__}"
            )
        return leaf

    return map_tree(tree, check)


def hashable_tree(tree: object) -> Hashable:
    return frozenset(value_leaves(tree))
