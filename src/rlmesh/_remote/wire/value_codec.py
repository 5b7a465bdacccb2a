"""Builds the compiled codec for a space, once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rlmesh._core.codec import ValueCodec
from rlmesh._core.meta import MetaWriter
from rlmesh._data.contract import EnvContract
from rlmesh._data.values import path_name, sanitize, space_leaves
from rlmesh._envs.leaf_rules import branch_for, leaf_for
from rlmesh._remote.wire.schema import DTYPES


def meta_writer(*, exact: bool, lossy: Callable[[str, str], None] | None = None) -> MetaWriter:
    return MetaWriter(sanitize, exact=exact, lossy=lossy or (lambda key, what: None))


def _refuse(name: str, what: str) -> None:
    raise ValueError(f"{name} holds {what}, which is not plain data and cannot be sent")


def _leaf_specs(spec: Any) -> Iterator[Any]:
    arm = spec.WhichOneof("spec")
    if arm in ("dict", "tuple") and not spec.other.WhichOneof("kind"):
        for child in getattr(spec, arm).spaces:
            yield from _leaf_specs(child)
    else:
        yield spec


def value_codec(root: str, space: Any, spec: Any, rows: int = 1) -> ValueCodec:
    """`spec` is the space's SpaceSpec, which says in what type each leaf travels.

    With more than one row, values are batches.
    """
    leaves = [
        leaf_for(path_name(root, path), leaf, DTYPES.get(leaf_spec.dtype, np.dtype("u1")), rows)
        for (path, leaf), leaf_spec in zip(space_leaves(space), _leaf_specs(spec), strict=True)
    ]
    return ValueCodec(root, branch_for(space, root), leaves, meta_writer(exact=True, lossy=_refuse))


class ByRows(dict[int, ValueCodec]):
    """A space's codecs, by the number of rows."""

    def __init__(self, root: str, space: Any, spec: Any) -> None:
        self.space, self._root, self._spec = space, root, spec
        self[1]  # so that a space which cannot be served fails now

    def __missing__(self, rows: int) -> ValueCodec:
        if len(self) > 64:
            self.clear()
        self[rows] = codec = value_codec(self._root, self.space, self._spec, rows)
        return codec


class Codecs:
    def __init__(self, contract: EnvContract, spec: Any) -> None:
        space = contract.observation_space
        self.observations = ByRows("observation", space, spec.observation_space)
        self.actions = ByRows("action", contract.action_space, spec.action_space)


def keep_heap_warm(message_bytes: int) -> None:
    """Stop glibc from handing the buffers of each step back to the system, and faulting them in.

    It keeps twice the largest block it has seen freed, up to 64 MiB; this block is never touched.
    Without it, the few frame-sized buffers that gRPC needs make a step three times as slow.
    """
    np.empty(min(8 * message_bytes, 31 << 20), np.uint8)
