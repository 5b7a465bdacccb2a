"""FetchPickAndPlace with a rendered camera. Needs gymnasium-robotics, and OpenGL.

rlmesh serve examples/fetch/env.py --port 5555
"""

import gymnasium as gym
import gymnasium_robotics

import rlmesh
import rlmesh.adapters as adapt

gym.register_envs(gymnasium_robotics)


class ShowGoal(gym.ObservationWrapper):
    """Moves the goal's marker at every step.

    Fetch's own `render` does that, and so changes the steps after it. A camera may be skipped, and
    must therefore change nothing.
    """

    def observation(self, observation):
        self.unwrapped._render_callback()
        return observation

    def render(self):
        return self.unwrapped.mujoco_renderer.render("rgb_array")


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
        env = ShowGoal(env)
        return rlmesh.wrappers.Cameras(env, {"camera": env.render})
