"""Writes dicts as protobuf messages, and reads them back as plain objects, by a field table."""

from collections.abc import Sequence
from typing import Any

from rlmesh._core.wire import Data, Writer

class Slot:
    """One field. A message given as "bytes" is left for the caller to encode and decode."""
    def __init__(
        self,
        name: str,
        number: int,
        kind: str,
        repeated: bool,
        oneof: str | None,
        table: Table | None,
    ) -> None: ...

class Table:
    """One type of message. `record` is the class that it is read into, and holds the defaults."""
    def __init__(self, record: type, slots: Sequence[Slot]) -> None: ...
    def encode(self, fields: dict[str, Any]) -> Writer:
        """Write a message. A field that is None is left out."""
    def decode(self, data: Data) -> Any:
        """Read a message. A oneof's name is an attribute that holds the name of its arm."""
