"""Tensors of torch or jax on the outside, NumPy arrays on the inside."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from rlmesh._data.values import value_leaves

FRAMEWORKS = ("numpy", "torch", "jax")
_PACKAGES = {"torch": "torch", "jax": "jax", "jaxlib": "jax"}


def require(name: str) -> ModuleType:
    """Import torch or jax, or raise an ImportError that says how to install it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"rlmesh.{name} needs {name}; run `pip install {name}`") from error


def _framework_of_leaf(leaf: object) -> str | None:
    if not hasattr(leaf, "__dlpack__") or type(leaf) is np.ndarray:
        return None
    packages = (kind.__module__.partition(".")[0] for kind in type(leaf).__mro__)
    return next((_PACKAGES[package] for package in packages if package in _PACKAGES), None)


def _convert(change: Callable[[Any], object], value: Any, depth: int = 0) -> Any:
    """A copy of nested dicts, lists and tuples, with `change` applied to all else."""
    if depth > 32:  # an info may hold itself
        return value
    if isinstance(value, dict):
        return {key: _convert(change, item, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_convert(change, item, depth + 1) for item in value)
    return change(value)


def _leaf_to_numpy(leaf: Any) -> Any:
    match _framework_of_leaf(leaf):
        case "torch":
            leaf = leaf.float() if "bfloat16" in str(leaf.dtype) else leaf
            array = leaf.numpy(force=True)
        case "jax":
            array = np.asarray(leaf, np.float32 if "bfloat16" in str(leaf.dtype) else None)
            # jax shares its memory read-only. Envs write to their actions, which are small.
            array = array.copy() if array.nbytes <= 65536 else array
        case _:
            return leaf
    return array if array.ndim else array[()]  # an argmax must do as a dict's key


def _is_numeric(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"


def to_numpy(value: Any) -> Any:
    """The value with its tensors as arrays, which share their memory if that is on the CPU."""
    return _convert(_leaf_to_numpy, value)


@dataclass(frozen=True, slots=True)
class Framework:
    """torch or jax, and the device on which an env or a model wants its tensors."""

    name: str
    device: Any = None

    @classmethod
    def of(cls, name: str | None, device: Any = None) -> Framework | None:
        """The framework of this name, imported. None for NumPy, which is never converted."""
        if name not in (None, *FRAMEWORKS):
            raise ValueError(f"framework must be one of {FRAMEWORKS}, got {name!r}")
        if name is None or name == "numpy":
            if device is not None:
                raise ValueError(f"device=... requires a torch/jax framework, got {device!r}")
            return None
        module = require(name)
        if device is not None and name == "torch":
            device = module.device(device)
        elif isinstance(device, str):
            platform, _, index = device.partition(":")
            device = module.devices(platform)[int(index or 0)]
        return cls(name, device)

    @classmethod
    def found_in(cls, value: object) -> Framework | None:
        """The framework of the first tensor in a value, or None if it has none."""
        for _, leaf in value_leaves(value):
            if name := _framework_of_leaf(leaf):
                return cls(name, leaf.device if name == "torch" else None)
        return None

    def from_numpy(self, value: Any) -> Any:
        """The value with its arrays as tensors, sharing their memory where the framework can."""
        if self.name == "torch":
            return _convert(self._tensor, value)
        arrays: list[Any] = []
        _convert(lambda leaf: arrays.append(leaf) if _is_numeric(leaf) else None, value)
        put = iter(require("jax").device_put(arrays, self.device))  # a call costs more than a leaf
        return _convert(lambda leaf: next(put) if _is_numeric(leaf) else leaf, value)

    def _tensor(self, leaf: Any) -> Any:
        if not _is_numeric(leaf):
            return leaf
        module = require(self.name)
        if not (leaf.flags.writeable and leaf.dtype.isnative and min(leaf.strides, default=0) >= 0):
            leaf = np.array(leaf, leaf.dtype.newbyteorder("="), order="C")
        return module.from_numpy(leaf).to(self.device)
