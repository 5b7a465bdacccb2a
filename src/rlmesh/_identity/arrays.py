"""Digests of arrays and tensors."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import xxhash

_SAMPLES = 1024


def bytes_digest(data: bytes) -> str:
    return "#" + xxhash.xxh3_64_hexdigest(data)


def array_digest(array: np.ndarray[Any, Any]) -> str:
    hasher = xxhash.xxh3_64(f"{array.dtype}{array.shape}".encode())
    hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return "#" + hasher.hexdigest()


def is_tensor(value: object) -> bool:
    """Of torch or jax."""
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return hasattr(type(value), "__dlpack__") and bool(packages & {"torch", "jax", "jaxlib"})


def _tensor_digest(tensor: Any) -> str:
    if not hasattr(tensor, "detach"):
        return array_digest(np.asarray(tensor))
    import torch  # type: ignore[import-not-found, unused-ignore]

    plain = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    raw = plain.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return array_digest(raw) + f"{tensor.dtype}{tuple(tensor.shape)}".replace("torch.", " ")


class TensorDigests:
    """Reads each large tensor only once, as a run asks about its model for every task."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], object, str]] = {}

    def __call__(self, tensor: Any) -> str:
        if np.prod(tensor.shape) <= 64 * _SAMPLES:
            return _tensor_digest(tensor)
        stamp = None  # jax's arrays never change
        if hasattr(tensor, "detach"):  # torch does not count writes through `.data`
            sample = tensor.detach().to_dense().flatten()[:: tensor.numel() // _SAMPLES]
            stamp = tensor.is_inference() or tensor._version, _tensor_digest(sample)
        known = self._known.get(id(tensor))
        if known is None or known[0]() is not tensor or known[1] != stamp:
            known = self._known[id(tensor)] = weakref.ref(tensor), stamp, _tensor_digest(tensor)
        return known[2]
