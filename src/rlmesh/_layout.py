"""A space flattened once into leaves, so that values are taken apart without walking the space."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlmesh import spaces
from rlmesh._values import (
    MAX_NESTING,
    Path,
    children,
    is_image,
    path_name,
    space_leaves,
    value_leaves,
)


@dataclass(frozen=True, slots=True)
class _Branch:
    name: str
    keys: tuple[Any, ...] | None
    """None for a Tuple."""
    children: tuple[_Branch | None, ...]
    """None for a leaf."""


def _branch(space: Any, root: str, path: Path) -> _Branch | None:
    if (inner := children(space)) is None:
        return None
    if len(path) >= MAX_NESTING:
        raise ValueError(f"the {root} space nests deeper than the limit of {MAX_NESTING}")
    keys = tuple(inner) if isinstance(space, spaces.Dict) else None
    below = tuple(_branch(child, root, (*path, key)) for key, child in inner.items())
    return _Branch(path_name(root, path), keys, below)


class Layout:
    """The order of a dict's keys is part of a value: a policy may concatenate `obs.values()`."""

    def __init__(self, root: str, space: Any) -> None:
        self._top = _branch(space, root, ())
        self.leaves = [(path_name(root, path), leaf) for path, leaf in space_leaves(space)]

    def flatten(self, value: Any) -> tuple[list[Any], list[int]]:
        """The leaves in the space's order, and the value's own key order if it is another."""
        if self._top is None:
            return [value], []
        leaves: list[Any] = []
        order: list[int] = []
        return leaves, order if _flatten(self._top, value, leaves, order) else []

    def build(self, leaves: Sequence[Any], order: Sequence[int]) -> Any:
        if self._top is None:
            return leaves[0]
        return _build(self._top, iter(leaves), iter(order) if order else None)


def _flatten(branch: _Branch, value: Any, leaves: list[Any], order: list[int]) -> bool:
    keys, shuffled = branch.keys, False
    if keys is None:
        if isinstance(value, str | Mapping) or not hasattr(value, "__len__"):
            raise ValueError(f"{branch.name} must be a tuple, got {type(value).__name__}")
        if len(value) != len(branch.children):
            raise ValueError(f"{branch.name} has {len(value)} items, not {len(branch.children)}")
        items = value
    else:
        if type(value) is not dict and not isinstance(value, Mapping):
            raise ValueError(f"{branch.name} must be a dict, got {type(value).__name__}")
        if tuple(value) == keys:
            order += range(len(keys))
            items = value.values()
        elif value.keys() == (position := {key: i for i, key in enumerate(keys)}).keys():
            order += [position[key] for key in value]
            items, shuffled = [value[key] for key in keys], True
        else:
            raise ValueError(
                f"{branch.name} has the keys {list(value)}, but its space has {list(keys)}"
            )
    for child, item in zip(branch.children, items, strict=True):
        if child is None:
            leaves.append(item)
        else:
            shuffled |= _flatten(child, item, leaves, order)
    return shuffled


def _build(branch: _Branch, leaves: Iterator[Any], order: Iterator[int] | None) -> Any:
    keys = branch.keys
    positions = None if order is None or keys is None else [next(order, -1) for _ in keys]
    items = [
        next(leaves) if child is None else _build(child, leaves, order) for child in branch.children
    ]
    if keys is None:
        return tuple(items)
    if positions is None:
        return dict(zip(keys, items, strict=True))
    if sorted(positions) != list(range(len(keys))):
        raise ValueError(f"the key order sent for {branch.name} is not a permutation")
    return {keys[i]: items[i] for i in positions}


def shape_error(name: str, shape: Sequence[int], wanted: Sequence[int]) -> ValueError:
    return ValueError(f"{name} has shape {tuple(shape)}, but its space has {tuple(wanted)}")


def refuse_transposed_frames(space: Any, observation: Any) -> None:
    """Catch a CHW frame in an HWC space, or the reverse. A local env may have other slack."""
    cameras = {path: leaf.shape for path, leaf in space_leaves(space) if is_image(leaf)}
    for path, frame in value_leaves(observation) if cameras else ():
        shape = tuple(getattr(frame, "shape", ()))
        wanted = cameras.get(path, shape)
        if shape != wanted and sorted(shape) == sorted(wanted):
            raise shape_error(path_name("observation", path), shape, wanted)
