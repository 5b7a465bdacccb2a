"""Observations and actions on the wire."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from rlmesh._layout import Layout
from rlmesh._remote.leaves import Leaf, leaf_for
from rlmesh._remote.meta import MetaWriter, read_value
from rlmesh._remote.space_codec import DTYPES

Audit = Callable[[Leaf, Any], None]


def _leaf_specs(spec: Any) -> Iterator[Any]:
    arm = spec.WhichOneof("spec")
    if arm in ("dict", "tuple"):
        for child in getattr(spec, arm).spaces:
            yield from _leaf_specs(child)
    else:
        yield spec


def _refuse(name: str, what: str) -> None:
    raise ValueError(f"{name} holds {what}, which is not plain data and cannot be sent")


_EXACT = MetaWriter(exact=True, lossy=_refuse)


class ValueCodec:
    """For the values of one space. Anything that does not fit is a ValueError naming the leaf."""

    def __init__(self, root: str, space: Any, spec: Any) -> None:
        self._root, self._layout = root, Layout(root, space)
        self._leaves = [
            leaf_for(name, leaf, DTYPES.get(leaf_spec.dtype, DTYPES[1]))
            for (name, leaf), leaf_spec in zip(self._layout.leaves, _leaf_specs(spec), strict=True)
        ]

    def write(self, value: Any, message: Any, *, exact: bool, audit: Audit | None = None) -> None:
        """With `exact`, types and key order are kept. Without, they become the space's."""
        values, order = self._layout.flatten(value)
        packed: list[bytes] = []
        for leaf, item in zip(self._leaves, values, strict=True):
            if (data := leaf.pack(item)) is None:
                item = leaf.conform(item)
                if exact:
                    _EXACT.write(item, message.exact[len(packed)], (leaf.name,), (0, 0))
                data = b"" if exact else leaf.cast(item)
            if audit is not None:
                audit(leaf, item)
            packed.append(data)
        message.SetInParent()
        message.leaves.extend(packed)
        if exact and order:
            message.key_order.extend(order)

    def read(self, message: Any, audit: Audit | None = None) -> Any:
        packed, exact = message.leaves, message.exact
        if len(packed) != len(self._leaves):
            raise ValueError(
                f"the {self._root} has {len(packed)} leaves, but its space has {len(self._leaves)}"
            )
        values: list[Any] = []
        for leaf, data in zip(self._leaves, packed, strict=True):
            if not data and len(values) in exact:
                item = leaf.conform(read_value(exact[len(values)]))
            else:
                item = leaf.unpack(data)
            if audit is not None:
                audit(leaf, item)
            values.append(item)
        return self._layout.build(values, message.key_order)
