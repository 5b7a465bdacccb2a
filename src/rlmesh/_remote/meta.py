"""Infos, options and metadata on the wire."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlmesh._core.codec import array_from
from rlmesh._metadata import sanitize
from rlmesh._values import MAX_NESTING, Path
from rlmesh.spaces import GraphInstance

_DTYPE = re.compile(r"[<>|](?:[biufcSU][1-9][0-9]{0,6}|[mM]8(?:\[\w{1,8}\])?)")
_SCALAR_ARMS = {bool: "bool", int: "integer", float: "number", str: "text", bytes: "bytes"}
_SELF_DESCRIBING = frozenset(_SCALAR_ARMS.values())


class MetaWriter:
    """Fills messages. `lossy(key, what)` hears of each value that cannot go as it is.

    With `exact`, the peer knows our extra arms, and types and order are kept. Without it, arrays
    and tuples become lists, and keys strings.
    """

    def __init__(self, *, exact: bool, lossy: Callable[[str, str], None]) -> None:
        self._exact, self._lossy = exact, lossy

    def write_map(
        self, mapping: Mapping[Any, Any], message: Any, path: Path = (), above: tuple[int, ...] = ()
    ) -> None:
        above = (*above, id(mapping))
        for key, value in mapping.items():
            if not self._exact:
                self.write(value, message.entries[str(key)], (*path, key), above)
                continue
            entry = message.ordered.add()
            if type(key) is str and key.isascii():
                entry.key = key
            else:
                self.write(key, entry.other_key, (*path, key), above)
                entry.other_key.SetInParent()
            self.write(value, entry.value, (*path, key), above)

    def write(self, value: Any, message: Any, path: Path, above: tuple[int, ...] = ()) -> None:
        if arm := _SCALAR_ARMS.get(type(value)):
            try:
                setattr(message, arm, value)
            except ValueError:  # an integer beyond int64, or a string that is not Unicode
                if self._exact and arm == "integer":
                    size = value.bit_length() // 8 + 1
                    message.big_integer = value.to_bytes(size, "little", signed=True)
                else:
                    self._note(path, f"an unencodable {type(value).__name__}")
                    message.text = str(value).encode(errors="backslashreplace").decode()
        elif value is None:
            pass
        elif isinstance(value, np.ndarray | np.generic) and _DTYPE.fullmatch(value.dtype.str):
            self._write_array(value, message, path, above)
        elif id(value) in above or len(above) >= MAX_NESTING:
            fault = "holds itself" if id(value) in above else f"nests deeper than {MAX_NESTING}"
            self._note(path, f"a value that {fault}")
            message.text = f"<{fault}>"
        elif isinstance(value, Mapping):
            message.map.SetInParent()
            self.write_map(value, message.map, path, above)
        elif type(value) in (list, tuple, GraphInstance):
            arm = {tuple: "tuple", GraphInstance: "graph"}.get(type(value)) if self._exact else None
            items = getattr(message, arm or "list")
            items.SetInParent()
            for item in value:
                self.write(item, items.items.add(), path, (*above, id(value)))
        else:
            self._note(path, f"a {type(value).__name__}")
            try:
                plain = sanitize(value, path)
            except ValueError as error:
                plain = f"<{error}>"
            self.write(plain, message, path, above)

    def _write_array(self, value: Any, message: Any, path: Path, above: tuple[int, ...]) -> None:
        if self._exact:
            array = message.array if isinstance(value, np.ndarray) else message.scalar
            array.dtype, array.data = value.dtype.str, np.ascontiguousarray(value).tobytes()
            array.shape.extend(value.shape)
        else:
            self.write(sanitize(value, path), message, path, above)

    def _note(self, path: Path, what: str) -> None:
        self._lossy(".".join(map(str, path)), what)


def read_map(message: Any) -> dict[Any, Any]:
    if not (ordered := message.ordered):
        entries = message.entries
        return {key: read_value(entries[key]) for key in sorted(entries)}
    try:
        return {
            entry.key or (read_value(entry.other_key) if entry.HasField("other_key") else ""): (
                read_value(entry.value)
            )
            for entry in ordered
        }
    except TypeError as error:
        raise ValueError(f"a map has a key that cannot be one: {error}") from None


def read_value(message: Any) -> Any:
    arm = message.WhichOneof("kind")
    if arm is None or arm == "null":
        return None
    content = getattr(message, arm)
    if arm in _SELF_DESCRIBING:
        return content
    if arm == "map":
        return read_map(content)
    if arm == "big_integer":
        return int.from_bytes(content, "little", signed=True)
    if arm in ("array", "scalar"):
        array = array_from(content.data, _read_dtype(content.dtype), tuple(content.shape))
        return array if arm == "array" else array[()]
    items = [read_value(item) for item in content.items]
    if arm != "graph":
        return items if arm == "list" else tuple(items)
    if len(items) != len(GraphInstance._fields):
        raise ValueError(f"a graph has nodes, edges and edge links, not {len(items)} parts")
    return GraphInstance(*items)


def _read_dtype(text: str) -> np.dtype[Any]:
    try:
        if _DTYPE.fullmatch(text):
            return np.dtype(text)
    except TypeError:
        pass
    raise ValueError(f"{text[:40]!r} is not an array type that can be sent")
