"""Stacking values along a first axis, and taking them apart again: batches and chunks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlmesh._data.values import map_leaves, path_name, value_leaves


def stack_rows(rows: Sequence[Any]) -> Any:
    """One value whose leaves hold every row's. Leaves that are not numbers become lists."""
    first = rows[0]
    if isinstance(first, Mapping):
        return {key: stack_rows([row[key] for row in rows]) for key in first}
    if type(first) is tuple:
        return tuple(stack_rows(column) for column in zip(*rows, strict=True))
    if isinstance(first, int | float | list) or hasattr(first, "__array__"):
        return np.array(rows)
    return list(rows)


def join_batches(batches: Sequence[Any], tree: object) -> Any:
    """One batch from several. `tree`, a spec's input, tells a list of inputs from one of rows."""
    first = batches[0]
    if isinstance(first, Mapping):
        below = tree if isinstance(tree, Mapping) else {}
        return {key: join_batches([b[key] for b in batches], below.get(key)) for key in first}
    if isinstance(first, np.ndarray):
        return np.concatenate(batches)
    if isinstance(first, list) and not isinstance(tree, tuple):
        return [row for batch in batches for row in batch]
    nodes = tree if isinstance(tree, Sequence) and tree else [None] * len(first)
    return type(first)(map(join_batches, zip(*batches, strict=True), nodes))


def split_rows(value: Any, what: str, *, tuple_is_tree: bool) -> list[Any]:
    """The rows of a list, or of a value whose leaves share a first axis."""
    if type(value) is np.ndarray and value.ndim:
        return list(value)
    if isinstance(value, list) or (isinstance(value, tuple) and not tuple_is_tree):
        return list(value)
    lengths = {}
    for path, leaf in value_leaves(value):
        if not isinstance(leaf, list) and getattr(leaf, "ndim", 0) == 0:
            raise ValueError(
                f"{what} must return a list, or arrays with a leading axis, but "
                f"{path_name('its result', path)} is {leaf!r}"
            )
        lengths[path_name("", path)] = len(leaf)
    if len(set(lengths.values())) > 1:
        raise ValueError(f"{what} returned leaves of unequal length: {lengths}")
    count = next(iter(lengths.values()), 0)
    return [map_leaves(lambda leaf: leaf[i], value) for i in range(count)]  # noqa: B023


def split_chunk(chunk: object, what: str, *, tuple_is_tree: bool) -> list[Any]:
    """The actions of a chunk, of which there must be at least one."""
    if not (actions := split_rows(chunk, what, tuple_is_tree=tuple_is_tree)):
        raise ValueError(f"{what} returned an empty chunk")
    return actions
