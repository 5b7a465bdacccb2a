"""Observations and actions as the SpaceValue message of spaces.proto."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlmesh._core.bounds import Bounds
from rlmesh._core.meta import MetaWriter
from rlmesh._core.wire import Data, Writer

class Leaf:
    """One leaf of a space. Any value but the usual kind goes to its `rules`, a `LeafRules`.

    With `dtype` it is an array; with `choices`, a range of integers sent as int64.
    """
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
    """A Dict or, with no keys, a Tuple. Its children are branches, and None for each leaf."""
    def __init__(
        self, name: str, keys: tuple[Any, ...] | None, children: tuple[Branch | None, ...]
    ) -> None: ...

class ValueChecker:
    """The checks of a `ValueCodec`, for values that stay in this process."""
    def __init__(
        self, top: Branch | None, leaves: list[Leaf], audit: Callable[[Any, Any], bool]
    ) -> None: ...
    def check(self, value: object) -> None: ...

class ValueCodec:
    """Encodes and decodes the values of one space. A misfit is a ValueError naming the leaf.

    `audit(rules, value)` is called for each leaf that may be out of bounds.
    """
    def __init__(
        self, name: str, top: Branch | None, leaves: list[Leaf], exact: MetaWriter
    ) -> None: ...
    def encode(
        self, value: object, exact: bool, audit: Callable[[Any, Any], object] | None = None
    ) -> Writer:
        """With `exact`, types and key order are kept. Without it, they become the space's."""
    def decode(
        self, data: Data | None, audit: Callable[[Any, Any], object] | None = None
    ) -> Any: ...
