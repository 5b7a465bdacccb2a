from collections.abc import Callable, Mapping
from typing import Any

from rlmesh._core.wire import Data, Writer

class MetaWriter:
    def __init__(
        self,
        sanitize: Callable[[Any, tuple[Any, ...]], Any],
        *,
        exact: bool,
        lossy: Callable[[str, str], None],
    ) -> None: ...
    def map(self, mapping: Mapping[Any, Any]) -> Writer: ...
    def value(self, value: Any, name: str) -> Writer: ...

def read_value(data: Data) -> Any: ...
def read_map(data: Data | None) -> dict[Any, Any]: ...
