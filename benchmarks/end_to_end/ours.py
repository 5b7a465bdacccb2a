"""The model that `rlmesh suite` is given. The variable RACE_ROW says which row it plays."""

import json
import os

import numpy as np
from policies import noted_act, policy_for
from rows import Row

import rlmesh
import rlmesh.adapters as adapt

ROW = Row(**json.loads(os.environ["RACE_ROW"]))
if ROW.checkpoint:
    noted_act()  # a policy's file imports its framework at the top
STATE = "observation.state"
LIBERO_CAMERAS = {
    "observation.images.image": adapt.Image(adapt.IMAGE_PRIMARY),
    "observation.images.image2": adapt.Image(adapt.IMAGE_WRIST),
}
LIBERO_ACTION = adapt.Action(
    adapt.Actuator(adapt.ACTION_DELTA_POS, 3),
    adapt.Actuator(adapt.ACTION_DELTA_ROT, 3, "axis_angle"),
    adapt.Actuator(adapt.ACTION_GRIPPER, 1),
)
SPECS = {
    "libero": adapt.ModelSpec(
        input=LIBERO_CAMERAS
        | {
            STATE: adapt.Concat(
                adapt.EEF_POS, adapt.State(adapt.EEF_ROT, encoding="quat_xyzw"), adapt.GRIPPER_POS
            )
        },
        output=LIBERO_ACTION,
    ),
    "libero-formula": adapt.ModelSpec(
        input=LIBERO_CAMERAS | {STATE: adapt.State(adapt.EEF_POS)}, output=LIBERO_ACTION
    ),
    "aloha": adapt.ModelSpec(
        input={
            "observation.images.top": adapt.Image(adapt.IMAGE_PRIMARY),
            STATE: adapt.State(adapt.JOINT_POS),
        },
        output=adapt.Action(adapt.Actuator(adapt.ACTION_JOINT_POS, 14)),
    ),
    "pusht": adapt.ModelSpec(
        input={
            "observation.image": adapt.Image(adapt.IMAGE_PRIMARY),
            STATE: adapt.State("x/agent_pos"),
        },
        output=adapt.Action(adapt.Actuator("x/agent_target", 2)),
    ),
}


def with_rotation_vector(state):
    """In single precision, as LeRobot does it. An adapter's last digits would differ."""
    position, axis, w, gripper = np.split(state, [3, 6, 7])
    return np.concatenate([position, axis * (2 * np.arccos(w) / np.sqrt(1 - w * w)), gripper])


class Policy(rlmesh.Model):
    """The row's policy."""

    spec = SPECS[ROW.name]
    stateless = True

    def load(self, checkpoints: str):
        self.inner = policy_for(ROW, checkpoints)

    def predict_chunk(self, observation):
        if ROW.name == "libero":
            observation = {**observation, STATE: with_rotation_vector(observation[STATE])}
        return self.inner.chunk(observation)
