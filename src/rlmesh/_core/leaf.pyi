"""What the leaves of a model's payload have in common."""

from collections.abc import Callable
from typing import Any

class Episode:
    """All that an adapter remembers between steps. Each lane has its own."""
    def reset(self) -> None: ...

class Leaf:
    """One input of a model. It checks what it reads with the GIL, and then works without it."""

class HostLeaf(Leaf):
    """A leaf that `make(observation, bridge)` gives in Python: text, or a user's transform."""
    def __init__(self, name: str, make: Callable[[Any, Any], object]) -> None: ...
