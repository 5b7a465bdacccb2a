from collections.abc import Callable
from typing import Any

class Episode:
    def reset(self) -> None: ...

class Leaf: ...

class HostLeaf(Leaf):
    def __init__(self, name: str, make: Callable[[Any, Any], Any]) -> None: ...
