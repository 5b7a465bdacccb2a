from collections.abc import Sequence
from typing import Any

from rlmesh._core.wire import Data, Writer

class Slot:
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
    def __init__(self, record: type, slots: Sequence[Slot]) -> None: ...
    def encode(self, fields: dict[str, Any]) -> Writer: ...
    def decode(self, data: Data) -> Any: ...
