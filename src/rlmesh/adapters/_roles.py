"""The vocabulary that envs and models share: roles, body parts and the names of options."""

from typing import Final, Literal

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

ROLE_PREFIXES: Final = ("image/", "proprio/", "text/", "action/", "command/", "x/")
ROLE_WIDTHS: Final[dict[str, int]] = {
    EEF_POS: 3,
    EEF_WRENCH: 6,
    BASE_ANG_VEL: 3,
    COMMAND_BASE_VEL: 3,
    ACTION_DELTA_POS: 3,
    ACTION_EEF_POS: 3,
}
_REGISTERED: Final = frozenset(ROLE_WIDTHS) | {
    *(IMAGE_PRIMARY, IMAGE_SECONDARY, IMAGE_WRIST, INSTRUCTION),
    *(JOINT_POS, JOINT_VEL, EEF_ROT, GRIPPER_POS, BASE_ROT),
    *(ACTION_DELTA_ROT, ACTION_EEF_ROT, ACTION_GRIPPER, ACTION_JOINT_POS, ACTION_JOINT_VEL),
}


def is_ad_hoc(role: str) -> bool:
    """Neither registered nor marked as private with `x/`, and so perhaps a typo."""
    return role not in _REGISTERED and not role.startswith("x/")


def role_name(role: str | None, part: str | None) -> str:
    return repr(role) if part is None else f"{role!r} (part {part!r})"
