"""Gymnasium's spaces, which are the ones that rlmesh uses, and a stand-in for custom ones."""

from __future__ import annotations

from typing import Any

from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    GraphInstance,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Space,
    Text,
    Tuple,
)

__all__ = [
    "Box",
    "Dict",
    "Discrete",
    "Graph",
    "GraphInstance",
    "MultiBinary",
    "MultiDiscrete",
    "OneOf",
    "Opaque",
    "Sequence",
    "Space",
    "Text",
    "Tuple",
]


class Opaque(Space[Any]):
    """A served env's custom space. Its values travel, but its class stays on the server."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        raise NotImplementedError(f"only the server can sample its custom space {self.name}")

    def contains(self, x: Any) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.name == self.name

    def __repr__(self) -> str:
        return f"Opaque({self.name})"
