"""Steers to the red spot. It knows the env only by roles, and asks for the frame that it wants.

rlmesh run examples/reach/policy.py 127.0.0.1:5555 --seeds 0..49
"""

import numpy as np

import rlmesh
import rlmesh.adapters as adapt


class SpotSeeker(rlmesh.Model):
    spec = adapt.ModelSpec(
        input={
            "pixels": adapt.Image(
                adapt.IMAGE_PRIMARY, size=64, layout="chw", dtype="float32", normalize=True
            ),
            "position": adapt.State(adapt.EEF_POS),
        },
        output=adapt.Action(adapt.Actuator(adapt.ACTION_DELTA_POS, dim=3)),
    )

    def predict(self, observation):
        rows, columns = np.nonzero(observation["pixels"][0] > 0.5)
        spot = (np.array([columns.mean(), rows.mean()]) + 0.5) / 32 - 1
        return [*(20 * (spot - observation["position"][:2])), 0]
