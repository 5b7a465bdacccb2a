from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Data: TypeAlias = bytes | memoryview

class Writer:
    def __len__(self) -> int: ...
    def __bytes__(self) -> bytes: ...

def array_from(data: Data, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]: ...
