"""A policy whose actions depend on every bit that it is shown, for plain loops and for rlmesh."""

import zlib

import numpy as np

# The part of LIBERO's observation that LeRobot's env passes on too.
LIBERO_KEYS = (
    "agentview_image",
    "robot0_eye_in_hand_image",
    "robot0_eef_pos",
    "robot0_eef_quat",
    "robot0_gripper_qpos",
    "robot0_joint_pos",
    "robot0_joint_vel",
    "instruction",
)
CENTRES_AND_SPREADS = {
    "libero": (np.zeros(7), 0.5),
    "aloha": (np.tile([0, -0.96, 1.16, 0, -0.3, 0, 0.5], 2), 0.1),
    "pusht": (np.full(2, 256.0), 150.0),
}


def digest(value):
    """A number that depends on all the keys, dtypes and bits in a value."""
    if isinstance(value, dict):
        return digest(repr({key: digest(value[key]) for key in sorted(value)}))
    array = np.asarray(value)
    return zlib.crc32(array.dtype.str.encode() + array.tobytes())


def act(kind, observation, keys=None):
    """The digest of the observation, or of those keys of it, and the action that follows."""
    seen = digest({key: observation[key] for key in keys or observation})
    centre, spread = CENTRES_AND_SPREADS[kind]
    noise = np.random.default_rng(seen).uniform(-1, 1, len(centre))
    return seen, np.float32(centre + spread * noise)
