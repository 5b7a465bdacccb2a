from typing import Any

from numpy.typing import ArrayLike, NDArray

class Bounds:
    def __init__(self, low: ArrayLike, high: ArrayLike) -> None: ...
    def check(self, array: NDArray[Any]) -> int: ...
