"""Rotation encodings: the built-in ones, fixed rotations, and encodings of a user's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal

import numpy as np

from rlmesh.adapters._freeze import freeze, listed

RotationEncoding = Literal[
    "quat_xyzw",
    "quat_wxyz",
    "axis_angle",
    "axis_angle_shortest",
    "euler_xyz",
    "gravity_xyz",
    "rot6d",
    "rot6d_rowmajor",
    "rot6d_rows",
]
RotationTransform = Callable[[Any], Any]

ROTATION_DIMS: Final[dict[str, int]] = {
    "quat_xyzw": 4,
    "quat_wxyz": 4,
    "axis_angle": 3,
    "axis_angle_shortest": 3,
    "euler_xyz": 3,
    "gravity_xyz": 3,
    "rot6d": 6,
    "rot6d_rowmajor": 6,
    "rot6d_rows": 6,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Rotation:
    """A fixed rotation, such as a sensor's mounting, for `State(post_rotate=...)`."""

    encoding: RotationEncoding
    value: Sequence[float]

    def __post_init__(self) -> None:
        freeze(self)

    @classmethod
    def from_matrix(cls, rows: Any) -> Rotation:
        matrix = np.asarray(rows, float)
        if matrix.shape != (3, 3):
            raise ValueError(f"a rotation matrix must be 3x3, got shape {matrix.shape}")
        # Only two columns are kept, so a mirror image would silently become a rotation.
        if not np.allclose(np.cross(matrix[:, 0], matrix[:, 1]), matrix[:, 2], atol=1e-3):
            raise ValueError("the third column of a rotation must be the first cross the second")
        return cls(encoding="rot6d", value=matrix[:, :2].T.ravel().tolist())


@dataclass(frozen=True, slots=True)
class CustomEncoding:
    """A model's own form of the `base` encoding, of the same width.

    `from_base` is needed for an observation and `to_base` for an action.
    """

    base: RotationEncoding
    from_base: RotationTransform | str | None = None
    to_base: RotationTransform | str | None = None
    name: str = "custom"

    def __post_init__(self) -> None:
        if not isinstance(self.base, str) or self.base not in ROTATION_DIMS:
            raise ValueError(f"base must be one of {list(ROTATION_DIMS)}, got {self.base!r}")
        arms = [arm for arm in (self.from_base, self.to_base) if arm is not None]
        if not arms:
            raise ValueError("a CustomEncoding needs from_base, to_base or both")
        if not (all(map(callable, arms)) or all(isinstance(arm, str) for arm in arms)):
            raise ValueError("from_base and to_base must be both callables or both strings")

    @property
    def width(self) -> int:
        return ROTATION_DIMS[self.base]

    @property
    def is_entrypoint(self) -> bool:
        return isinstance(self.from_base, str) or isinstance(self.to_base, str)


def known_encodings(encoding: Any) -> list[str]:
    """In order of preference. Names from a later release are skipped."""
    if isinstance(encoding, CustomEncoding):
        return [encoding.base]
    return [name for name in listed(encoding) if name in ROTATION_DIMS]
