"""The vocabulary that envs and models share: roles, body parts, options and rotation encodings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal

import numpy as np
from numpy.typing import ArrayLike

from rlmesh.adapters._declaration import as_tuple, freeze

IMAGE_PRIMARY: Final = "image/primary"
IMAGE_SECONDARY: Final = "image/secondary"
IMAGE_WRIST: Final = "image/wrist"
INSTRUCTION: Final = "text/instruction"
JOINT_POS: Final = "proprio/joint_pos"
JOINT_VEL: Final = "proprio/joint_vel"
EEF_POS: Final = "proprio/eef_pos"
EEF_ROT: Final = "proprio/eef_rot"
EEF_WRENCH: Final = "proprio/eef_wrench"
GRIPPER_POS: Final = "proprio/gripper"
BASE_ANG_VEL: Final = "proprio/base_ang_vel"
BASE_ROT: Final = "proprio/base_rot"
COMMAND_BASE_VEL: Final = "command/base_vel"
ACTION_DELTA_POS: Final = "action/delta_eef_pos"
ACTION_DELTA_ROT: Final = "action/delta_eef_rot"
ACTION_EEF_POS: Final = "action/eef_pos"
ACTION_EEF_ROT: Final = "action/eef_rot"
ACTION_GRIPPER: Final = "action/gripper"
ACTION_JOINT_POS: Final = "action/joint_pos"
ACTION_JOINT_VEL: Final = "action/joint_vel"

LEFT_ARM: Final = "left_arm"
RIGHT_ARM: Final = "right_arm"
HEAD: Final = "head"
TORSO: Final = "torso"
BASE: Final = "base"
LEFT_LEG: Final = "left_leg"
RIGHT_LEG: Final = "right_leg"
PARTS: Final = (LEFT_ARM, RIGHT_ARM, HEAD, TORSO, BASE, LEFT_LEG, RIGHT_LEG)

ENV_METADATA_KEY: Final = "rlmesh.adapters.v1.env_tags"
MODEL_METADATA_KEY: Final = "rlmesh.adapters.v1.model_spec"
ENV_BRANCH_METADATA_KEY: Final = "rlmesh.adapters.v1.env_branch"

ImageLayout = Literal["hwc", "chw"]
FitMode = Literal["stretch", "crop", "pad", "pad_floor"]
Resample = Literal["bilinear", "bilinear_aa", "bicubic_aa", "lanczos3_aa", "area"]
StackPad = Literal["first", "black"]
Frame = Literal["world", "robot_base", "tool"]
Reference = Literal["current", "target"]
Provenance = Literal["sensed", "estimated", "privileged"]

Range = tuple[float, float]
"""The lowest and the highest value."""

ROLE_PREFIXES: Final = ("image/", "proprio/", "text/", "action/", "command/", "x/")
ROLE_WIDTHS: Final[dict[str, int]] = {
    EEF_POS: 3,
    EEF_WRENCH: 6,
    BASE_ANG_VEL: 3,
    COMMAND_BASE_VEL: 3,
    ACTION_DELTA_POS: 3,
    ACTION_EEF_POS: 3,
}
"""The number of elements, for the roles that fix it."""
_REGISTERED: Final = frozenset(ROLE_WIDTHS) | {
    *(IMAGE_PRIMARY, IMAGE_SECONDARY, IMAGE_WRIST, INSTRUCTION),
    *(JOINT_POS, JOINT_VEL, EEF_ROT, GRIPPER_POS, BASE_ROT),
    *(ACTION_DELTA_ROT, ACTION_EEF_ROT, ACTION_GRIPPER, ACTION_JOINT_POS, ACTION_JOINT_VEL),
}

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


def is_ad_hoc(role: str) -> bool:
    """Whether a role is neither registered nor marked private by `x/`, and so may be a typo."""
    return role not in _REGISTERED and not role.startswith("x/")


def role_name(role: str | None, part: str | None) -> str:
    """A role and its part as messages show them."""
    return repr(role) if part is None else f"{role!r} (part {part!r})"


@dataclass(frozen=True, slots=True, kw_only=True)
class Rotation:
    """A fixed rotation, such as a sensor's mounting, for `State(post_rotate=...)`."""

    encoding: RotationEncoding
    value: Sequence[float]

    def __post_init__(self) -> None:
        freeze(self)

    @classmethod
    def from_matrix(cls, rows: ArrayLike) -> Rotation:
        """The rotation that a 3x3 matrix stands for."""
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
        directions = [
            direction for direction in (self.from_base, self.to_base) if direction is not None
        ]
        if not directions:
            raise ValueError("a CustomEncoding needs from_base, to_base or both")
        if not (
            all(map(callable, directions))
            or all(isinstance(direction, str) for direction in directions)
        ):
            raise ValueError("from_base and to_base must be both callables or both strings")

    @property
    def width(self) -> int:
        return ROTATION_DIMS[self.base]

    @property
    def is_entrypoint(self) -> bool:
        """Whether its functions are given by name, as they are once it has been read from JSON."""
        return isinstance(self.from_base, str) or isinstance(self.to_base, str)


EncodingChoice = str | Sequence[str] | CustomEncoding | None
"""What the `encoding` of a declaration may be."""


def known_encodings(encoding: EncodingChoice) -> list[str]:
    """The built-in encodings that it names, in order of preference.

    Names from a later release are skipped.
    """
    if isinstance(encoding, CustomEncoding):
        return [encoding.base]
    return [name for name in as_tuple(encoding) if name in ROTATION_DIMS]
