"""Works out the space of an observation's leaf from one of its values."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from rlmesh import spaces


def box_for(value: ArrayLike) -> spaces.Box:
    """The space of all arrays with this value's shape and dtype."""
    array = np.asarray(value)
    if array.dtype.kind in "iu":
        limits = np.iinfo(array.dtype)
        return spaces.Box(limits.min, limits.max, array.shape, array.dtype.type)
    low, high = (0, 1) if array.dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, array.shape, array.dtype.type)
