"""Protobuf's wire format, for the messages of every step, with one copy of a frame each way."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Data: TypeAlias = bytes | memoryview

class Writer:
    """A message being written. Large arrays are read only when it is sent, so send it at once."""
    def __len__(self) -> int: ...
    def copied(self) -> Writer:
        """The same message, with its own copy of every array."""
    def __bytes__(self) -> bytes: ...

def array_from(data: Data, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]: ...
