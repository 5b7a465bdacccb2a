"""Writes spaces and env contracts as protobuf messages, and reads those that a peer sends.

The messages are the protobuf library's. Their classes are built at run time, so have no types.
"""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rlmesh import spaces
from rlmesh._core.meta import read_map, read_value
from rlmesh._core.wire import array_from
from rlmesh._data.contract import EnvContract, uniform_bounds
from rlmesh._data.values import MAX_NESTING
from rlmesh._envs.autoreset import DISABLED, NEXT_STEP, SAME_STEP
from rlmesh._remote.options import too_large
from rlmesh._remote.wire.schema import DTYPES, core_pb, spaces_pb
from rlmesh._remote.wire.value_codec import CodecsByRows, keep_heap_warm, meta_writer
from rlmesh.adapters._projection import ObservationProjection

_CODES = {dtype: code for code, dtype in DTYPES.items()}
_MODES = {
    NEXT_STEP: core_pb.AUTORESET_MODE_NEXT_STEP,
    SAME_STEP: core_pb.AUTORESET_MODE_SAME_STEP,
    DISABLED: core_pb.AUTORESET_MODE_DISABLED,
}
_MAX_LANES = 1 << 16
_MAX_AXES = 32
_MAX_PARTS = 1 << 14  # four bytes of a spec can stand for a space of ten thousand
_MAX_PATH_BYTES = 1 << 24
_MAX_STACKED_BYTES = 1 << 25
_LARGE_BOX_SIZE = 1 << 12
_UNSEEDABLE_KEY, _SKIPS_FRAMES_KEY = "x.unseedable.v1", "x.skip_frames.v1"
_ANY_LENGTH = 2**31 - 1


def _dtype_code(dtype: DTypeLike | None) -> int:
    if (code := _CODES.get(np.dtype(dtype))) is None:
        raise ValueError(
            f"a space of {dtype} cannot be served; the dtypes are: {list(map(str, _CODES))}"
        )
    return int(code)


def write_space(space: spaces.Space[Any], spec: Any) -> None:
    """Fill in an empty SpaceSpec message."""
    if isinstance(space, spaces.Box):
        spec.dtype, spec.box.scalar = _dtype_code(space.dtype), not space.shape
        spec.shape.extend(space.shape or [1])
        if not uniform_bounds(space):
            bounds = spec.box.elementwise
            bounds.low, bounds.high = space.low.tobytes(), space.high.tobytes()
        elif (space.low.flat[0], space.high.flat[0]) == (-np.inf, np.inf):
            spec.box.unbounded = True
        else:
            bounds = spec.box.uniform
            bounds.low, bounds.high = space.low.flat[0].tobytes(), space.high.flat[0].tobytes()
    elif isinstance(space, spaces.Discrete):
        spec.dtype = _dtype_code(space.dtype)
        spec.discrete.n, spec.discrete.start = int(space.n), int(space.start)
    elif isinstance(space, spaces.MultiBinary):
        spec.dtype = _dtype_code(np.uint8)
        spec.shape.extend(space.shape)
        spec.multi_binary.SetInParent()
    elif isinstance(space, spaces.MultiDiscrete):
        spec.dtype = _dtype_code(space.dtype)
        spec.shape.extend(space.shape)
        spec.multi_discrete.nvec.extend(space.nvec.ravel().tolist())
        spec.multi_discrete.start.extend(space.start.ravel().tolist() if space.start.any() else ())
    elif isinstance(space, spaces.Dict):
        spec.dict.SetInParent()
        plain = all(isinstance(key, str) for key in space.spaces)
        for key, child in space.spaces.items():
            spec.dict.keys.append(str(key))
            write_space(child, spec.dict.spaces.add())
            if not plain:
                encoded = meta_writer(exact=True).value(key, "key")
                spec.dict.other_keys.add().MergeFromString(bytes(encoded))
    elif isinstance(space, spaces.Tuple):
        _write_children(space.spaces, spec.tuple)
    else:
        spec.dtype, text = _dtype_code(np.uint8), spec.text
        text.min_length, text.max_length = 1, _ANY_LENGTH
        if isinstance(space, spaces.Text):
            text.min_length, text.may_be_empty = max(space.min_length, 1), space.min_length == 0
            text.max_length, text.charset = space.max_length, "".join(space.character_list)
        else:
            _write_other(space, spec.other)


def _write_children(children: Iterable[spaces.Space[Any]], message: Any) -> None:
    message.SetInParent()
    for child in children:
        write_space(child, message.spaces.add())


def _write_other(space: spaces.Space[Any], other: Any) -> None:
    """Write a space that the protocol has only as an extension."""
    if isinstance(space, spaces.Sequence):
        other.sequence.stack = space.stack
        write_space(space.feature_space, other.sequence.item)
    elif isinstance(space, spaces.Graph):
        write_space(space.node_space, other.graph.node)
        if space.edge_space is not None:
            write_space(space.edge_space, other.graph.edge)
    elif isinstance(space, spaces.OneOf):
        _write_children(space.spaces, other.one_of)
    else:
        other.custom = space.name if isinstance(space, spaces.Opaque) else type(space).__name__


def _inner_specs(spec: Any) -> Iterator[Any]:
    other = spec.other
    yield from itertools.chain(spec.dict.spaces, spec.tuple.spaces, other.one_of.spaces)
    for holder, name in ((other.sequence, "item"), (other.graph, "node"), (other.graph, "edge")):
        if holder.HasField(name):
            yield getattr(holder, name)


def _own_bytes(spec: Any) -> int:
    """The size of a value's own array, not counting the spaces inside it."""
    if len(spec.shape) > _MAX_AXES:
        raise ValueError(f"a space may have at most {_MAX_AXES} axes")
    width = DTYPES[spec.dtype].itemsize if spec.dtype in DTYPES else 0
    return int(abs(math.prod(spec.shape)) * width)


def fixed_bytes(spec: Any) -> int:
    """The least that one value of a space takes. It allocates nothing, so a peer's spec is safe."""
    return _own_bytes(spec) + sum(map(fixed_bytes, _inner_specs(spec)))


def _check_cost(top: Any) -> None:
    """Refuse a spec whose space and codec would take far more to build than it took to send."""
    parts = path_bytes = stacked_bytes = 0

    def visit(spec: Any, copies: int, path: int) -> None:
        nonlocal parts, path_bytes, stacked_bytes
        parts += copies
        path_bytes += path  # each leaf is named by all the keys above it
        listed = 8 * len(spec.multi_discrete.nvec) + 128 * len(spec.text.charset)
        stacked_bytes += (copies - 1) * max(_own_bytes(spec), listed)
        if parts > _MAX_PARTS:
            raise ValueError(f"a space may have at most {_MAX_PARTS:,} parts")
        if path_bytes > _MAX_PATH_BYTES:
            raise ValueError(f"the keys to a space's parts may take {_MAX_PATH_BYTES:,} bytes")
        if stacked_bytes > _MAX_STACKED_BYTES:
            raise ValueError(f"items of stacked sequences may take {_MAX_STACKED_BYTES:,} bytes")
        sizes = (key.ByteSize() for key in spec.dict.other_keys)
        keys = sizes if spec.dict.other_keys else map(len, spec.dict.keys)
        # Gymnasium keeps a second, batched copy of a stacked sequence's item, with its bounds.
        copies *= 2 if spec.other.sequence.stack else 1
        for child in _inner_specs(spec):
            visit(child, copies, path + next(keys, 0))

    visit(top, 1, 0)


def read_space(spec: Any, depth: int = 0) -> spaces.Space[Any]:
    """Build the space that a SpaceSpec message describes."""
    if depth > MAX_NESTING:
        raise ValueError(f"a space nests deeper than the limit of {MAX_NESTING}")
    if spec.other.WhichOneof("kind"):
        return _read_other(spec.other, depth + 1)
    arm = spec.WhichOneof("spec")
    if arm == "dict":
        keys = [read_value(key.SerializeToString()) for key in spec.dict.other_keys] or list(
            spec.dict.keys
        )
        if not len(set(keys)) == len(keys) == len(spec.dict.spaces):
            raise ValueError(f"a dict space's keys, {keys}, do not name its spaces one to one")
        inner = [read_space(child, depth + 1) for child in spec.dict.spaces]
        return spaces.Dict(list(zip(keys, inner, strict=True)))  # as pairs, they are not sorted
    if arm == "tuple":
        return spaces.Tuple([read_space(child, depth + 1) for child in spec.tuple.spaces])
    if arm == "text":
        least = 0 if spec.text.may_be_empty else spec.text.min_length
        charset = spec.text.charset or string.printable
        return spaces.Text(spec.text.max_length, min_length=least, charset=charset)
    if arm is None or spec.dtype not in DTYPES:
        raise ValueError(f"a space has an unknown kind, or the unknown dtype {spec.dtype}")
    dtype, shape = DTYPES[spec.dtype], tuple(spec.shape)
    if arm == "box":
        return _read_box(spec.box, dtype, () if spec.box.scalar else shape)
    if arm == "discrete":
        # Gymnasium 1.0 has no dtype argument, so pass it only for a server that has used one.
        narrow: dict[str, Any] = {} if dtype == np.int64 else {"dtype": dtype}
        return spaces.Discrete(spec.discrete.n, start=spec.discrete.start, **narrow)
    if arm == "multi_binary":
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    nvec, start = (list(part) for part in (spec.multi_discrete.nvec, spec.multi_discrete.start))
    first = np.reshape(start, shape) if start else None
    return spaces.MultiDiscrete(np.reshape(nvec, shape), dtype.type, start=first)


def _read_box(box: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> spaces.Box:
    arm = box.WhichOneof("bounds")
    if arm is None:
        raise ValueError("a box space has no bounds")
    ends: list[Any] = [-np.inf, np.inf] if dtype.kind == "f" else [False, True]
    if arm != "unbounded":
        bounds, each = getattr(box, arm), shape if arm == "elementwise" else ()
        ends = [array_from(end, dtype, each) for end in (bounds.low, bounds.high)]
    elif dtype.kind in "iu":
        ends = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    if arm == "elementwise" or math.prod(shape) < _LARGE_BOX_SIZE:
        low, high = (np.broadcast_to(np.asarray(end, dtype), shape) for end in ends)
        return spaces.Box(low, high, shape, dtype.type)
    # Gymnasium would fill four arrays of this size, so give it views of one element instead.
    low, high = (np.full(1, end, dtype) for end in ends)
    large = spaces.Box(low, high, dtype=dtype.type)
    for name in ("low", "high", "bounded_below", "bounded_above"):
        setattr(large, name, np.broadcast_to(getattr(large, name), shape))
    large._shape = shape
    return large


def _read_other(other: Any, depth: int) -> spaces.Space[Any]:
    match other.WhichOneof("kind"):
        case "sequence":
            item = read_space(other.sequence.item, depth)
            return spaces.Sequence(item, stack=other.sequence.stack)
        case "graph":
            node: Any = read_space(other.graph.node, depth)
            edge: Any = (
                read_space(other.graph.edge, depth) if other.graph.HasField("edge") else None
            )
            return spaces.Graph(node, edge)
        case "one_of":
            return spaces.OneOf([read_space(child, depth) for child in other.one_of.spaces])
    return spaces.Opaque(other.custom)


def write_contract(contract: EnvContract, *, exact: bool) -> Any:
    """The EnvContract message. `exact` says that the peer has `x.exact_values.v1`."""
    message = core_pb.EnvContract(
        num_envs=contract.num_envs,
        render_mode=contract.render_mode or "",
        autoreset_mode=_MODES[contract.autoreset_mode],
        takes_reset_mask=exact and contract.resets_lanes,
    )
    spec = message.spec
    spec.id = contract.id
    for side in ("observation_space", "action_space"):
        if getattr(contract, side) is None:
            raise ValueError(f"an env needs an {side} to be used across a socket")
        write_space(getattr(contract, side), getattr(spec, side))
    flags = {_UNSEEDABLE_KEY: not contract.seedable, _SKIPS_FRAMES_KEY: contract.skips_frames}
    metadata = contract.metadata | {key: True for key, is_set in flags.items() if exact and is_set}
    spec.metadata.MergeFromString(bytes(meta_writer(exact=exact).map(metadata)))
    return message


def projection_codecs(projection: ObservationProjection) -> CodecsByRows:
    """The codecs of observations that have been cut down by a projection."""
    write_space(projection.space, spec := spaces_pb.SpaceSpec())
    return CodecsByRows("observation", projection.space, spec)


def check_size(spec: Any, rows: int, limit: int) -> None:
    """Refuse an EnvSpec whose values, in batches of `rows`, cannot fit in a message.

    It also prepares the heap for messages of that size.
    """
    for side in ("observation", "action"):
        if (size := fixed_bytes(getattr(spec, f"{side}_space")) * rows) > limit:
            raise too_large(f"an {side}", size, limit)
        keep_heap_warm(size)


def read_contract(message: Any, limit: int, *, lanes_alone: bool) -> EnvContract:
    """Build the contract that a peer has sent, or raise ValueError.

    `limit` is that of a message's size. `lanes_alone` says that the peer steps each lane by itself.
    """
    spec, count = message.spec, message.num_envs or 1
    modes = {code: mode for mode, code in _MODES.items()} | {0: DISABLED}
    if message.autoreset_mode not in modes or count > _MAX_LANES:
        raise ValueError(f"it has an unknown autoreset mode, or over {_MAX_LANES} lanes")
    _check_cost(spec.observation_space)
    _check_cost(spec.action_space)
    check_size(spec, 1, limit)
    try:
        observation, action = read_space(spec.observation_space), read_space(spec.action_space)
    except (AssertionError, TypeError, OverflowError) as error:  # Gymnasium's own checks
        raise ValueError(f"a space is not valid: {error}") from None
    metadata = read_map(spec.metadata.SerializeToString())
    seedable = metadata.pop(_UNSEEDABLE_KEY, None) is not True
    skips_frames = metadata.pop(_SKIPS_FRAMES_KEY, None) is True
    return EnvContract(
        id=spec.id,
        metadata=metadata,
        observation_space=observation,
        action_space=action,
        num_envs=count,
        render_mode=message.render_mode or None,
        autoreset_mode=modes[message.autoreset_mode],
        resets_lanes=count == 1 or lanes_alone or message.takes_reset_mask,
        seedable=seedable,
        skips_frames=skips_frames,
    )
