"""What each leaf of a space accepts, in this process or on the wire, and how it travels.

`wire` is the dtype in which a leaf is sent, and `rows` is the number of lanes in one value.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from gymnasium.vector.utils import iterate
from numpy.typing import NDArray

from rlmesh import spaces
from rlmesh._core.bounds import Bounds
from rlmesh._core.codec import Branch, Leaf, ValueChecker
from rlmesh._core.wire import array_from
from rlmesh._data.contract import uniform_bounds
from rlmesh._data.frameworks import to_numpy
from rlmesh._data.values import MAX_NESTING, Path, children, path_name, shape_error, space_leaves

Fault = tuple[str, str]
"""The kind and the detail of something wrong with a value, which the policy may let pass."""

_NAN, _OUTSIDE = 1, 2  # the bits of `Bounds.check`
_MAX_EAGER_BOUNDS = 1024


class LeafRules(Protocol):
    """The checks and conversions for one leaf of a space.

    The compiled codec handles the usual value itself, and calls these by name for any other.
    """

    name: str

    def leaf(self) -> Leaf:
        """The compiled leaf that handles the usual value, and falls back on these rules."""

    def conform(self, value: Any) -> Any:
        """The value as plain data, with its types kept. Raises if it has the wrong form."""

    def pack(self, value: Any, exact: bool) -> Any:
        """The bytes of a conforming value or, with `exact`, None if they would change its type."""

    def unpack(self, data: bytes) -> Any: ...

    def audit(self, value: Any) -> Fault | None:
        """Look for a fault that may pass, such as being out of bounds. Raises for any other."""


def _as_numbers(name: str, value: object) -> NDArray[Any]:
    try:
        array = np.asarray(to_numpy(value) if hasattr(value, "__dlpack__") else value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, got {repr(value)[:80]}")
    return array


class _ArrayRules:
    """The rules for a Box, a MultiBinary, a MultiDiscrete, or a batch of Discrete values."""

    def __init__(self, name: str, space: Any, wire: np.dtype[Any], rows: int) -> None:
        self.name, self._wire = name, wire
        self._dtype, self._shape = np.dtype(space.dtype), (*[rows] * (rows > 1), *space.shape)
        self._is_box = isinstance(space, spaces.Box)
        if self._is_box:
            low, high = space.low, space.high
            if not low.size or uniform_bounds(space):
                low, high = (low.flat[0], high.flat[0]) if low.size else (0, 0)
        elif isinstance(space, spaces.MultiDiscrete):
            low, high = space.start, space.start + (space.nvec - 1)
        elif isinstance(space, spaces.Discrete):
            low, high = space.start, space.start + (space.n - 1)
        else:
            low, high = 0, 1
        self._low, self._high, self._rows = low, high, rows

    @functools.cached_property
    def _bounds(self) -> Bounds:
        if not np.ndim(self._low):
            return Bounds(self._low, self._high)
        return Bounds(*(np.broadcast_to(end, self._shape) for end in (self._low, self._high)))

    def leaf(self) -> Leaf:
        kinds = {self._wire.kind, self._dtype.kind}
        if self._wire != self._dtype and (kinds - set("iu") or self._wire.itemsize > 1):
            return Leaf(self)  # a foreign server's MultiBinary, in a type of its choice
        # Any bytes are within bounds for the usual camera, so its pixels need no look.
        any_fits = self._dtype == np.uint8 and np.max(self._low) == 0 and np.min(self._high) == 255
        if any_fits:
            bounds = None
        elif self._rows > 1 and self._rows * np.size(self._low) > _MAX_EAGER_BOUNDS:
            # A peer names the number of rows, so bounds for each wait until they have arrived.
            # What is not within everybody's bounds goes to `audit` for a closer look.
            bounds = Bounds(np.max(self._low), np.min(self._high))
        else:
            bounds = self._bounds
        return Leaf(self, dtype=self._dtype, shape=self._shape, bounds=bounds)

    def conform(self, value: Any) -> Any:
        array = _as_numbers(self.name, value)
        if array.shape != self._shape:
            raise shape_error(self.name, array.shape, self._shape)
        return value if isinstance(value, list | tuple | int | float | np.generic) else array

    def pack(self, value: Any, exact: bool) -> Any:
        if exact:
            return None
        with np.errstate(invalid="ignore"):
            array = np.asarray(value).astype(self._wire)
        if self._wire.kind != "f" and not np.array_equal(array, value):
            raise ValueError(f"{self.name} has values that its space's {self._dtype} cannot hold")
        return array

    def unpack(self, data: bytes) -> Any:
        return array_from(data, self._wire, self._shape).astype(self._dtype)

    def audit(self, value: Any) -> Fault | None:
        array = np.asarray(value)
        faults = self._bounds.check(array)
        if not self._is_box and (faults or (array.dtype.kind == "f" and (array % 1).any())):
            raise ValueError(
                f"{self.name} is {value}, out of its range of integers, {self._low} to {self._high}"
            )
        if faults & _NAN:
            return "nan", "holds NaN"
        if faults and self._dtype.kind == "f":  # 0.7 is not above a float32 bound of 0.7
            with np.errstate(over="ignore"):
                faults = self._bounds.check(array := array.astype(self._dtype))
        if not faults & _OUTSIDE:
            return None
        low, high, array = (x.ravel() for x in np.broadcast_arrays(self._low, self._high, array))
        i = np.argmax((array < low) | (array > high))
        detail = f"is out of bounds: element {i} is {array[i]}, not in [{low[i]}, {high[i]}]"
        return "bounds", detail


class _DiscreteRules:
    """The rules for one Discrete value, which is a Python int."""

    def __init__(self, name: str, space: spaces.Discrete[Any], wire: np.dtype[Any]) -> None:
        self.name, self._size, self._signed = name, wire.itemsize, wire.kind == "i"
        self._choices = range(int(space.start), int(space.start) + int(space.n))

    def leaf(self) -> Leaf:
        return Leaf(self, choices=self._choices if self._size == 8 and self._signed else None)

    def conform(self, value: Any) -> int:
        if not isinstance(value, int | np.integer) or isinstance(value, np.timedelta64):
            array = _as_numbers(self.name, value)
            if array.shape:
                raise shape_error(self.name, array.shape, ())
            if not float(value := array.item()).is_integer():
                raise ValueError(f"{self.name} must be an integer, got {value!r}")
        self.audit(number := int(value))
        return number

    def pack(self, value: int, exact: bool) -> bytes:
        return value.to_bytes(self._size, "little", signed=self._signed)

    def unpack(self, data: bytes) -> int:
        if len(data) != self._size:
            raise ValueError(f"{self.name} takes {self._size} bytes, got {len(data)}")
        return int.from_bytes(data, "little", signed=self._signed)

    def audit(self, value: Any) -> None:
        if value not in self._choices:
            first, last = self._choices[0], self._choices[-1]
            raise ValueError(f"{self.name} is {value}, out of its range of {first} to {last}")


class _TextRules:
    """The rules for Text, or for any space whose values have no fixed layout.

    Strings travel as text in both.
    """

    def __init__(self, name: str, space: spaces.Space[Any], rows: int) -> None:
        self.name, self._space, self._rows = name, space, rows
        self._text = space if isinstance(space, spaces.Text) else None
        self._header = struct.Struct(f"<{rows + 1}Q")

    def leaf(self) -> Leaf:
        return Leaf(self)

    def _listed(self, value: Any) -> Any:
        return [value] if self._rows == 1 else value

    def conform(self, value: Any) -> Any:
        if self._rows > 1 and not (isinstance(value, list | tuple) and len(value) == self._rows):
            raise ValueError(f"{self.name} must be a tuple of {self._rows} values")
        for item in self._listed(value):
            if self._text is not None and not isinstance(item, str):
                raise ValueError(f"{self.name} must be a string, got {type(item).__name__}")
        return value

    def pack(self, value: Any, exact: bool) -> bytes | None:
        if all(isinstance(item, str) for item in self._listed(value)):
            encoded = [item.encode() for item in self._listed(value)]
            return self._header.pack(self._rows, *map(len, encoded)) + b"".join(encoded)
        if not exact:
            raise ValueError(f"{self.name} has a space whose values the peer cannot read")
        return None

    def unpack(self, data: bytes) -> Any:
        size = self._header.size
        count, *lengths = self._header.unpack(data[:size].ljust(size, b"\0"))
        if count != self._rows or size + sum(lengths) != len(data):
            raise ValueError(f"{self.name} is not {self._rows} row(s) of text")
        ends = list(itertools.accumulate(lengths, initial=size))
        texts = tuple(data[start:end].decode() for start, end in itertools.pairwise(ends))
        return texts[0] if self._rows == 1 else texts

    def audit(self, value: Any) -> Fault | None:
        for item in self._listed(value):
            if self._text is None and (fault := _audit_parts(self.name, self._space, item)):
                return fault
            if self._text is not None and not self._text.contains(item):
                return "text", f"is outside its space's length or character set: {item[:60]!r}"
        return None


def _rules(name: str, space: spaces.Space[Any], wire: np.dtype[Any], rows: int) -> LeafRules:
    if isinstance(space, spaces.Discrete) and rows == 1:
        return _DiscreteRules(name, space, wire)
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete):
        return _ArrayRules(name, space, wire, rows)
    return _TextRules(name, space, rows)


def leaf_for(name: str, space: spaces.Space[Any], wire: np.dtype[Any], rows: int) -> Leaf:
    """The compiled leaf for this space, with the rules for its kind."""
    return _rules(name, space, wire, rows).leaf()


def branch_for(space: spaces.Space[Any], root: str, path: Path = ()) -> Branch | None:
    """The compiled shape of a space's containers, or None if it is a leaf."""
    if (inner := children(space)) is None:
        return None
    if len(path) >= MAX_NESTING:
        raise ValueError(f"the {root} space nests deeper than the limit of {MAX_NESTING}")
    keys = tuple(inner) if isinstance(space, spaces.Dict) else None
    below = tuple(branch_for(child, root, (*path, key)) for key, child in inner.items())
    return Branch(path_name(root, path), keys, below)


def checker_for(
    root: str, space: spaces.Space[Any] | None, rows: int, audit: Callable[[LeafRules, Any], bool]
) -> Callable[[Any], None] | None:
    """A function that checks a value as the wire would. None if there is no space to go by."""
    if space is None:
        return None
    leaves = []
    for path, leaf in space_leaves(space):
        is_choice = isinstance(leaf, spaces.Discrete) and rows == 1
        dtype = np.dtype(np.int64 if is_choice else getattr(leaf, "dtype", None))
        leaves.append(leaf_for(path_name(root, path), leaf, dtype, rows))
    return ValueChecker(branch_for(space, root), leaves, audit).check


def _audit_parts(name: str, space: spaces.Space[Any], value: Any) -> Fault | None:
    """Audit the parts of a Sequence, a OneOf or a Graph, each as any leaf is checked."""
    parts: list[tuple[Any, Any]] = []
    try:
        if (inner := children(space)) is not None:
            if len(value) != len(inner):
                raise ValueError(f"it has {len(value)} items, not {len(inner)}")
            parts = [(child, value[key]) for key, child in inner.items()]
        elif isinstance(space, spaces.Sequence):
            items = iterate(space.stacked_feature_space, value) if space.stack else value
            parts = [(space.feature_space, item) for item in items]
        elif isinstance(space, spaces.OneOf):
            parts = [(dict(enumerate(space.spaces))[int(value[0])], value[1])]
        elif isinstance(space, spaces.Graph):
            edges = () if value.edges is None else value.edges
            parts = [(space.node_space, node) for node in value.nodes]
            parts += [(space.edge_space, edge) for edge in edges]
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"{name} does not have the form of its space, {space}: {error}") from None
    rules: dict[int, LeafRules] = {}
    for child, item in parts:
        if id(child) not in rules:
            rules[id(child)] = _rules(name, child, np.dtype(np.int64), 1)
        if fault := rules[id(child)].audit(rules[id(child)].conform(item)):
            return fault
    return None
