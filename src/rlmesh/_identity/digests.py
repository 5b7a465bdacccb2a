"""Digests of data: arrays, tensors, and the files and folders that parameters name."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from rlmesh._identity.tree import text_digest

_SAMPLES = 1024
WEIGHT_SUFFIXES = {
    ".bin",
    ".ckpt",
    ".msgpack",
    ".npz",
    ".onnx",
    ".pkl",
    ".pt",
    ".pth",
    ".safetensors",
}
_DATA_SUFFIXES = {
    *WEIGHT_SUFFIXES,
    *(".bddl", ".h5", ".hdf5", ".joblib", ".json", ".keras", ".npy", ".parquet", ".toml", ".urdf"),
    *(".xml", ".yaml", ".yml", ".zip"),
}
_NOT_DATA = re.compile(r"\..*|__pycache__|wandb|events\.out\..*|.*(\.log|\.out|monitor\.csv)")
_MAX_FILES, _MAX_BYTES, _LARGE_FILE = 20_000, 64 << 30, 1 << 20


def bytes_digest(data: bytes) -> str:
    return "#" + xxhash.xxh3_64_hexdigest(data)


def array_digest(array: np.ndarray[Any, Any]) -> str:
    hasher = xxhash.xxh3_64(f"{array.dtype}{array.shape}".encode())
    hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return "#" + hasher.hexdigest()


def is_tensor(value: object) -> bool:
    """Whether it is a tensor of torch or an array of jax. Neither is imported to tell."""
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
    """Gives the digest of a tensor, and reads a large one again only if it seems to have changed.

    A run asks about its model for every task.
    """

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


def holds_data(text: str) -> bool:
    """Whether a path looks like data or weights, and so counts even if it is no parameter.

    Other paths may be logs or markers.
    """
    if os.path.splitext(text)[1] in _DATA_SUFFIXES:
        return True
    with contextlib.suppress(OSError, ValueError):
        if os.sep in text and os.path.isdir(text):
            return any(Path(name).suffix in WEIGHT_SUFFIXES for name in os.listdir(text))
    return False


def path_digest(text: str) -> str | None:
    """A digest of the bytes in the file or folder that `text` names. None if there are none."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        path = Path(text).expanduser()
        if path.is_file() and path.suffix not in (".log", ".out"):
            return _file_digest(path) if path.stat().st_size else None
        # The working directory, or one above it, holds much that is not the model's.
        if path.is_dir() and not Path.cwd().is_relative_to(path.resolve()):
            return _folder_digest(path)
    return None


def _files_in(folder: Path) -> Iterator[Path]:
    """The files below a folder, in a fixed order, without logs, caches and saved runs."""
    for home, folders, names in os.walk(folder):
        if "episodes.jsonl" in names or "suite.json" in names:  # a saved run
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not _NOT_DATA.fullmatch(name))
        yield from (Path(home, name) for name in sorted(names) if not _NOT_DATA.fullmatch(name))


def _folder_digest(folder: Path) -> str | None:
    """A digest of a folder's files and their names.

    A data set would take too long to read, so past the limits only names and sizes count.
    """
    files = itertools.islice(_files_in(folder), _MAX_FILES)
    sizes = {file: size for file in files if file.is_file() and (size := file.stat().st_size)}
    reads = len(sizes) < _MAX_FILES and sum(sizes.values()) <= _MAX_BYTES
    found = [
        (str(file.relative_to(folder)), _file_digest(file) if reads else size)
        for file, size in sizes.items()
    ]
    return text_digest(repr(found)) if found else None


def _file_digest(path: Path) -> str:
    status = path.stat()
    if status.st_size < _LARGE_FILE:  # it could be written twice within one tick of the clock
        return _hash_file(path)
    return _hash_file_once(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _hash_file(path: Path) -> str:
    hasher = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while block := file.read(_LARGE_FILE):
            hasher.update(block)
    return "#" + hasher.hexdigest()


@functools.lru_cache(maxsize=4096)
def _hash_file_once(path: Path, *stamp: int) -> str:
    """As `_hash_file`, but cached for as long as the file's size and times stay the same."""
    return _hash_file(path)
