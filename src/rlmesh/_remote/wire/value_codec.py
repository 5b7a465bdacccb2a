"""Builds, once for each space, the compiled codec that writes and reads its values."""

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
from rlmesh.spaces import Space


def meta_writer(*, exact: bool, lossy: Callable[[str, str], None] | None = None) -> MetaWriter:
    """A writer of infos and options. With `exact`, it keeps types as `x.exact_values.v1` allows.

    `lossy` is called with the key and a description of each value that it has to simplify.
    """
    return MetaWriter(sanitize, exact=exact, lossy=lossy or (lambda key, what: None))


def _refuse_lossy(name: str, what: str) -> None:
    raise ValueError(f"{name} holds {what}, which is not plain data and cannot be sent")


def _leaf_specs(spec: Any) -> Iterator[Any]:
    """The SpaceSpec of each leaf, in the order of `space_leaves`."""
    arm = spec.WhichOneof("spec")
    if arm in ("dict", "tuple") and not spec.other.WhichOneof("kind"):
        for child in getattr(spec, arm).spaces:
            yield from _leaf_specs(child)
    else:
        yield spec


def value_codec(root: str, space: Space[Any], spec: Any, rows: int = 1) -> ValueCodec:
    """The codec of a space's values or, with more than one row, of batches of them.

    `root` names the value in errors. `spec` is the space's SpaceSpec, which says in what type each
    leaf travels.
    """
    leaves = [
        leaf_for(path_name(root, path), leaf, DTYPES.get(leaf_spec.dtype, np.dtype("u1")), rows)
        for (path, leaf), leaf_spec in zip(space_leaves(space), _leaf_specs(spec), strict=True)
    ]
    return ValueCodec(
        root, branch_for(space, root), leaves, meta_writer(exact=True, lossy=_refuse_lossy)
    )


class CodecsByRows(dict[int, ValueCodec]):
    """A space's codecs, by the number of rows. Each is built when it is first asked for."""

    def __init__(self, root: str, space: Space[Any], spec: Any) -> None:
        self.space, self._root, self._spec = space, root, spec
        self[1]  # so that a space which cannot be served fails now

    def __missing__(self, rows: int) -> ValueCodec:
        if len(self) > 64:
            self.clear()
        self[rows] = codec = value_codec(self._root, self.space, self._spec, rows)
        return codec


class Codecs:
    """The codecs of one env's observations and actions. `spec` is its EnvSpec message."""

    def __init__(self, contract: EnvContract, spec: Any) -> None:
        space = contract.observation_space
        self.observations = CodecsByRows("observation", space, spec.observation_space)
        self.actions = CodecsByRows("action", contract.action_space, spec.action_space)


def keep_heap_warm(message_bytes: int) -> None:
    """Stop glibc from handing the buffers of each step back to the system, and faulting them in.

    It keeps twice the largest block it has seen freed, up to 64 MiB; this block is never touched.
    Without it, the few frame-sized buffers that gRPC needs make a step three times as slow.
    """
    np.empty(min(8 * message_bytes, 31 << 20), np.uint8)
