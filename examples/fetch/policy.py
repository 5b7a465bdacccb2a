"""A scripted pick-and-place policy, with the kind of spec that a learnt one would have.

rlmesh run examples/fetch/policy.py 127.0.0.1:5555 --seeds 0..9
"""

import numpy as np

import rlmesh
import rlmesh.adapters as adapt

OPEN, CLOSED = 1.0, 0.0


class Picker(rlmesh.Model):
    spec = adapt.ModelSpec(
        input={
            "image": adapt.Image(adapt.IMAGE_PRIMARY, size=224, resample="bilinear_aa"),
            "hand": adapt.State(adapt.EEF_POS),
            "fingers": adapt.State(adapt.GRIPPER_POS),
            "object": adapt.State("x/object_pos"),
            "goal": adapt.State("x/goal_pos"),
        },
        output=adapt.Action(
            adapt.Actuator(adapt.ACTION_DELTA_POS, dim=3, scale=8),
            adapt.Actuator(adapt.ACTION_GRIPPER, dim=1, range=(CLOSED, OPEN)),
        ),
    )

    def predict(self, observation):
        # A learnt policy would look at observation["image"]. This one goes by positions.
        to_object = observation["object"] - observation["hand"]
        is_open = observation["fingers"].sum() > 0.055
        if np.linalg.norm(to_object[:2]) > 0.02:
            return [*to_object[:2], to_object[2] + 0.05, OPEN]
        if is_open:
            return [*to_object, OPEN if np.linalg.norm(to_object) > 0.015 else CLOSED]
        return [*(observation["goal"] - observation["object"]), CLOSED]
