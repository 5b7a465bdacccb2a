"""Looks for NaN and out-of-bounds elements, faster than NumPy can in a small array."""

from typing import Any

from numpy.typing import ArrayLike, NDArray

class Bounds:
    """The limits of an array's elements: one pair for all of them, or a pair for each."""
    def __init__(self, low: ArrayLike, high: ArrayLike) -> None: ...
    def check(self, array: NDArray[Any]) -> int:
        """Bit 0 is set if the array holds a NaN, and bit 1 if it leaves the bounds."""
