"""Trees of dicts and tuples, which is how tags and model inputs are arranged."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from rlmesh._data.values import value_leaves
from rlmesh.adapters import _limits

Keys = tuple[str | int, ...]


def path_name(keys: Keys) -> str:
    name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
    return name.removeprefix(".") if keys else "<root>"


def check_depth(keys: Keys) -> None:
    if len(keys) > _limits.NESTING:
        raise ValueError(f"{path_name(keys[:3])}... is nested deeper than {_limits.NESTING} levels")


def map_tree(
    node: Any,
    convert: Callable[[Keys, Any], Any],
    sequence: Callable[[Any], Any] = tuple,
    keys: Keys = (),
) -> Any:
    """A copy of the tree with each leaf converted."""
    check_depth(keys)
    if isinstance(node, Mapping):
        if not all(isinstance(key, str) for key in node):
            raise TypeError(f"the keys of {path_name(keys)} must be strings, got {list(node)}")
        return {key: map_tree(node[key], convert, sequence, (*keys, key)) for key in node}
    if isinstance(node, tuple):
        return sequence([map_tree(v, convert, sequence, (*keys, i)) for i, v in enumerate(node)])
    return convert(keys, node)


def checked_copy(tree: Any, kinds: tuple[type, ...], what: str) -> Any:
    def check(keys: Keys, leaf: Any) -> Any:
        if not isinstance(leaf, kinds):
            names = ", ".join(kind.__name__ for kind in kinds if not kind.__name__.startswith("_"))
            raise TypeError(
                f"{what} {path_name(keys)} must be a dict, a tuple or one of {names}; "
                f"got {type(leaf).__name__}"
            )
        return leaf

    return map_tree(tree, check)


def hashable(tree: Any) -> Hashable:
    return frozenset(value_leaves(tree))
