"""Infos, options and metadata as the MetaMap and MetaValue messages of meta.proto."""

from collections.abc import Callable, Mapping
from typing import Any

from rlmesh._core.wire import Data, Writer

class MetaWriter:
    """Writes such values. With `exact`, the peer knows our extra arms, and types are kept.

    What is not plain data goes as `sanitize(value, path)` gives it, and `lossy(key, what)` hears of
    it.
    """
    def __init__(
        self,
        sanitize: Callable[[Any, tuple[Any, ...]], Any],
        *,
        exact: bool,
        lossy: Callable[[str, str], None],
    ) -> None: ...
    def map(self, mapping: Mapping[Any, Any]) -> Writer: ...
    def value(self, value: object, name: str) -> Writer: ...

def read_value(data: Data) -> Any: ...
def read_map(data: Data | None) -> dict[Any, Any]:
    """Read a MetaMap. An absent map is an empty one."""
