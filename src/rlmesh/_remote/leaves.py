"""One leaf of a value: its bytes, whether it fits its space, and whether it is within bounds."""

from __future__ import annotations

import struct
from typing import Any, Protocol

import numpy as np

from rlmesh import spaces
from rlmesh._contract import uniform_bounds
from rlmesh._core.codec import Bounds, array_from
from rlmesh._layout import shape_error

_NAN, _OUTSIDE = 1, 2


class Leaf(Protocol):
    name: str

    def pack(self, value: Any) -> bytes | None:
        """The bytes, if `unpack` would give this very value back. Otherwise None."""

    def unpack(self, data: bytes) -> Any: ...

    def conform(self, value: Any) -> Any:
        """Raises if the value has the wrong form. Returns it as plain data, types kept."""

    def cast(self, value: Any) -> bytes:
        """The bytes of a conforming value, converted to the space's type."""

    def audit(self, value: Any) -> tuple[str, str] | None:
        """The kind and detail of a fault that may pass. Raises for one that may not."""


def _numbers(name: str, value: Any) -> Any:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, got {repr(value)[:80]}")
    return array


class ArrayLeaf:
    def __init__(self, name: str, space: Any, wire: np.dtype[Any]) -> None:
        self.name, self._wire = name, wire
        self._dtype, self._shape = np.dtype(space.dtype), tuple(space.shape)
        self._is_box = isinstance(space, spaces.Box)
        if self._is_box:
            low, high = space.low, space.high
            if not low.size or uniform_bounds(space):
                low, high = (low.flat[0], high.flat[0]) if low.size else (0, 0)
        elif isinstance(space, spaces.MultiDiscrete):
            low, high = space.start, space.start + (space.nvec - 1)
        else:
            low, high = 0, 1
        self._bounds = Bounds(low, high)
        self._limits = f"{np.min(low)} to {np.max(high)}"
        # Any bytes are within bounds for the usual camera, so its pixels need no look.
        self._any_fits = self._dtype == np.uint8 and np.max(low) == 0 and np.min(high) == 255

    def pack(self, value: Any) -> bytes | None:
        if type(value) is np.ndarray and value.dtype == self._dtype and value.shape == self._shape:
            return np.ascontiguousarray(value, self._wire).tobytes()
        return None

    def unpack(self, data: bytes) -> Any:
        try:
            array = array_from(data, self._wire, self._shape)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None
        return array if self._wire == self._dtype else array.astype(self._dtype)

    def conform(self, value: Any) -> Any:
        array = _numbers(self.name, value)
        if array.shape != self._shape:
            raise shape_error(self.name, array.shape, self._shape)
        return value if isinstance(value, list | tuple | int | float | np.generic) else array

    def cast(self, value: Any) -> bytes:
        with np.errstate(invalid="ignore"):
            array = np.asarray(value).astype(self._wire)
        if self._wire.kind != "f" and not np.array_equal(array, value):
            raise ValueError(f"{self.name} has values that its space's {self._dtype} cannot hold")
        return array.tobytes()

    def audit(self, value: Any) -> tuple[str, str] | None:
        array = np.asarray(value)
        if self._any_fits and array.dtype == self._dtype:
            return None
        faults = self._bounds.check(array)
        if not self._is_box and (faults or (array.dtype.kind == "f" and (array % 1).any())):
            raise ValueError(f"{self.name} is {value}, but must be integers from {self._limits}")
        if faults & _NAN:
            return "nan", "holds NaN"
        if faults and self._dtype.kind == "f":  # 0.7 is not above a float32 bound of 0.7
            with np.errstate(over="ignore"):
                faults = self._bounds.check(array.astype(self._dtype))
        if faults & _OUTSIDE:
            seen = f"{array.min():g} to {array.max():g}"
            return "bounds", f"leaves its bounds ({self._limits}), with values from {seen}"
        return None


class DiscreteLeaf:
    def __init__(self, name: str, space: Any, wire: np.dtype[Any]) -> None:
        self.name, self._size, self._signed = name, wire.itemsize, wire.kind == "i"
        self._choices = range(int(space.start), int(space.start) + int(space.n))

    def pack(self, value: Any) -> bytes:
        if type(value) is not int:
            value = self.conform(value)
        self.audit(value)
        return int(value).to_bytes(self._size, "little", signed=self._signed)

    cast = pack

    def unpack(self, data: bytes) -> int:
        if len(data) != self._size:
            raise ValueError(f"{self.name} takes {self._size} bytes, got {len(data)}")
        return int.from_bytes(data, "little", signed=self._signed)

    def conform(self, value: Any) -> int:
        array = _numbers(self.name, value)
        if array.shape:
            raise shape_error(self.name, array.shape, ())
        if not float(array).is_integer():
            raise ValueError(f"{self.name} must be an integer, got {value!r}")
        return int(array)

    def audit(self, value: Any) -> None:
        if value not in self._choices:
            first, last = self._choices[0], self._choices[-1]
            raise ValueError(f"{self.name} is {value}, out of its range of {first} to {last}")


class TextLeaf:
    """Text, or any space whose values have no fixed layout. Strings travel as text in both."""

    _HEADER = struct.Struct("<QQ")

    def __init__(self, name: str, space: Any) -> None:
        self.name = name
        self._text = space if isinstance(space, spaces.Text) else None

    def pack(self, value: Any) -> bytes | None:
        if not isinstance(value, str):
            return None
        data = value.encode()
        return self._HEADER.pack(1, len(data)) + data

    def unpack(self, data: bytes) -> str:
        body = data[self._HEADER.size :]
        if not data.startswith(self._HEADER.pack(1, len(body))):
            raise ValueError(f"{self.name} is not one row of text")
        return body.decode()

    def conform(self, value: Any) -> Any:
        if self._text is not None and not isinstance(value, str):
            raise ValueError(f"{self.name} must be a string, got {type(value).__name__}")
        return value

    def cast(self, value: Any) -> bytes:
        raise ValueError(f"{self.name} has a space that only this implementation of rlmesh carries")

    def audit(self, value: Any) -> tuple[str, str] | None:
        if self._text is None or self._text.contains(value):
            return None
        return "text", f"is outside its space's length or character set: {value[:60]!r}"


def leaf_for(name: str, space: Any, wire: np.dtype[Any]) -> Leaf:
    if isinstance(space, spaces.Discrete):
        return DiscreteLeaf(name, space, wire)
    if isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        return ArrayLeaf(name, space, wire)
    return TextLeaf(name, space)
