from collections.abc import Callable
from typing import Any

from rlmesh._core.leaf import Leaf

class ImageLeaf(Leaf):
    def __init__(
        self, plan: Any, decode: Callable[[bytes], Any], prepare: Callable[[Any], Any] | None = None
    ) -> None: ...
