"""Packs and unpacks values as openpi does. Nothing that is decoded can run code."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlmesh._rlmesh import needs_extra

with needs_extra("openpi", "openpi's protocol"):
    import msgpack
    import websockets as websockets

SEED_HEADER = "X-Episode-Seed"
TURNS_KEY = "x.takes_turns.v1"
PROVENANCE_KEY = "x.provenance.v1"


def _checked_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind not in "biufSUmM":
        raise ValueError(f"openpi's protocol does not carry the dtype {dtype}")
    return dtype


def _pack_numpy(value: object) -> dict[bytes, object]:
    if isinstance(value, np.ndarray):
        dtype, flat = _checked_dtype(value.dtype), np.ascontiguousarray(value).reshape(-1)
        data = flat.view(np.uint8).data
        return {b"__ndarray__": True, b"data": data, b"dtype": dtype.str, b"shape": value.shape}
    if isinstance(value, np.generic):
        return {
            b"__npgeneric__": True,
            b"data": value.item(),
            b"dtype": _checked_dtype(value.dtype).str,
        }
    raise ValueError(f"openpi's protocol does not carry a {type(value).__name__}")


def _unpack_numpy(fields: dict[object, Any]) -> object:
    """The array or the NumPy scalar that a map stands for, or else the map itself."""
    is_array = b"__ndarray__" in fields
    if not (is_array or b"__npgeneric__" in fields):
        return fields
    if not isinstance(name := fields[b"dtype"], str) or len(name) > 32:
        raise ValueError("a dtype must be a short string, such as <f4")
    dtype, data = _checked_dtype(np.dtype(name)), fields[b"data"]
    if not is_array:
        if not isinstance(data, str | bytes if dtype.kind in "SU" else int | float):
            raise ValueError(f"a scalar of {dtype} cannot be a {type(data).__name__}")
        return dtype.type(data)
    if any(type(size) is not int or size < 0 for size in fields[b"shape"]):
        raise ValueError("a shape must be a list of sizes")
    # Copied, so that it is writable, aligned and in this machine's byte order.
    return np.frombuffer(data, dtype).reshape(fields[b"shape"]).astype(dtype.newbyteorder("="))


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, default=_pack_numpy)
    return packed


def unpack(data: bytes) -> object:
    try:
        return msgpack.unpackb(data, object_hook=_unpack_numpy)
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError) as error:
        raise ValueError(f"a malformed message: {error!r}") from None
