"""Meta-World's scripted experts, as one model. `noise` weakens them.

They are part of Meta-World, so this model needs it too: `pip install metaworld==3.1.2`.

    rlmesh suite examples/metaworld/experts.py metaworld-mt50 --workers 8
"""

import warnings

import numpy as np
from metaworld.policies import ENV_POLICY_MAP

import rlmesh

warnings.filterwarnings("ignore", message="Constant.s. may be too high")


class Experts(rlmesh.Model):
    def load(self, noise: float = 0.0):
        self.noise = noise

    def predict(self, observation, context):
        state = context["state"]
        if not state:  # the reset's info names the task
            state["expert"] = ENV_POLICY_MAP[context["info"]["task"]]()
            state["random"] = np.random.default_rng(context["predict_seed"])
        action = np.clip(state["expert"].get_action(observation[:39]), -1, 1)  # without a one-hot
        return np.clip(action + self.noise * state["random"].normal(size=4), -1, 1).astype("f4")
