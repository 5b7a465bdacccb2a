from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

class Bounds:
    def __init__(self, low: ArrayLike, high: ArrayLike) -> None: ...
    def check(self, array: NDArray[Any]) -> int: ...

def array_from(data: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]: ...
