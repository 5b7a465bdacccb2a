"""Any frame that an env may give, as 8-bit RGB."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlmesh._data.frameworks import to_numpy

Picture = NDArray[np.uint8]
NO_FRAMES = (
    'the env has no frames: it has no camera tags, and its render_mode is not "rgb_array" '
    """(on the command line, try --env-kwargs '{"render_mode": "rgb_array"}')"""
)


def as_picture(frame: Any) -> Picture:
    """Always a copy. Levels go up to 1, or 255 in colour; depths and the like are stretched."""
    if isinstance(frame, list) and frame and np.ndim(frame[-1]) == 3:  # as "rgb_array_list" gives
        frame = frame[-1]
    array = np.atleast_3d(to_numpy(frame))
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if frame is None or array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
        raise ValueError(f"it is not a picture, but {np.shape(frame) or type(frame).__name__}")
    array = array[..., :3]
    if array.dtype != np.uint8:
        whole = array.dtype.kind in "iu" and array.shape[2] == 3
        array = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
        low, high = float(array.min()), float(array.max())
        if low >= 0 and (high <= 1 or (high <= 255 and array.shape[2] == 3)):
            low, high = 0, 1 if high <= 1 and not whole else 255
        array = (array - low) * (255 / (high - low or 1)) + 0.5
    return np.broadcast_to(array, (*array.shape[:2], 3)).astype(np.uint8, order="C")
