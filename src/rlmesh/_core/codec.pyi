from collections.abc import Callable
from typing import Any

import numpy as np

from rlmesh._core.bounds import Bounds
from rlmesh._core.meta import MetaWriter
from rlmesh._core.wire import Data, Writer

class Leaf:
    def __init__(
        self,
        rules: object,
        *,
        dtype: np.dtype[Any] | None = None,
        shape: tuple[int, ...] = (),
        bounds: Bounds | None = None,
        choices: range | None = None,
    ) -> None: ...

class Branch:
    def __init__(
        self, name: str, keys: tuple[Any, ...] | None, children: tuple[Branch | None, ...]
    ) -> None: ...

class ValueChecker:
    def __init__(
        self, top: Branch | None, leaves: list[Leaf], audit: Callable[[Any, Any], bool]
    ) -> None: ...
    def check(self, value: Any) -> None: ...

class ValueCodec:
    def __init__(
        self, name: str, top: Branch | None, leaves: list[Leaf], exact: MetaWriter
    ) -> None: ...
    def encode(
        self, value: Any, exact: bool, audit: Callable[[Any, Any], object] | None = None
    ) -> Writer: ...
    def decode(
        self, data: Data | None, audit: Callable[[Any, Any], object] | None = None
    ) -> Any: ...
