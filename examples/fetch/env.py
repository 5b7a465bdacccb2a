"""FetchPickAndPlace with a rendered camera. Needs gymnasium-robotics, and OpenGL.

rlmesh serve examples/fetch/env.py --port 5555
"""

import gymnasium as gym
import gymnasium_robotics
import numpy as np

import rlmesh
import rlmesh.adapters as adapt

gym.register_envs(gymnasium_robotics)


class WithCamera(gym.ObservationWrapper):
    def __init__(self, env, pixels):
        super().__init__(env)
        camera = gym.spaces.Box(0, 255, (pixels, pixels, 3), np.uint8)
        self.observation_space = gym.spaces.Dict({**env.observation_space, "camera": camera})

    def observation(self, observation):
        return {**observation, "camera": self.env.render()}


class PickAndPlace(rlmesh.EnvFactory):
    success = "final"
    tags = adapt.EnvTags(
        observation={
            "camera": adapt.ImageTag(adapt.IMAGE_PRIMARY),
            "observation": adapt.Split(
                adapt.Field(adapt.EEF_POS, 3),
                adapt.Field("x/object_pos", 3),
                adapt.Field(dim=3),
                adapt.Field(adapt.GRIPPER_POS, 2),
                adapt.Field(dim=14),
            ),
            "desired_goal": adapt.StateTag("x/goal_pos"),
        },
        action=adapt.Action(
            adapt.Actuator(adapt.ACTION_DELTA_POS, dim=3),
            adapt.Actuator(adapt.ACTION_GRIPPER, dim=1),
            clip=(-1, 1),
        ),
    )

    def make(self, pixels: int = 256):
        env = gym.make("FetchPickAndPlace-v4", render_mode="rgb_array", width=pixels, height=pixels)
        return WithCamera(env, pixels)
