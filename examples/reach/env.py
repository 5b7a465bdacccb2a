"""A point robot that must reach a red spot, which only its camera shows.

rlmesh serve examples/reach/env.py --port 5555
"""

import gymnasium as gym
import numpy as np

import rlmesh
import rlmesh.adapters as adapt

PIXELS = 128


class Reach(gym.Env):
    observation_space = gym.spaces.Dict(
        camera=gym.spaces.Box(0, 255, (PIXELS, PIXELS, 3), np.uint8),
        hand=gym.spaces.Box(-1, 1, (3,)),
    )
    action_space = gym.spaces.Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hand = np.zeros(3, np.float32)
        self.goal = self.np_random.uniform(-0.8, 0.8, 2)
        axis = np.linspace(-1, 1, PIXELS)
        spot = np.hypot(axis - self.goal[0], axis[:, None] - self.goal[1]) < 0.08
        self.frame = np.where(spot[..., None], (220, 40, 40), (30, 30, 30)).astype(np.uint8)
        return self.observe(), {}

    def observe(self):
        return {"camera": self.frame[::-1, ::-1], "hand": self.hand}  # mounted upside down

    def step(self, action):
        self.hand = np.clip(self.hand + 0.05 * action, -1, 1)
        distance = float(np.linalg.norm(self.hand[:2] - self.goal))
        reached = distance < 0.04
        return self.observe(), -distance, reached, False, {"is_success": reached}


class ReachFactory(rlmesh.EnvFactory):
    tags = adapt.EnvTags(
        observation={
            "camera": adapt.ImageTag(adapt.IMAGE_PRIMARY, upside_down=True),
            "hand": adapt.StateTag(adapt.EEF_POS),
        },
        action=adapt.Action(adapt.Actuator(adapt.ACTION_DELTA_POS, dim=3), clip=(-1, 1)),
    )

    def make(self, steps: int = 40):
        return gym.wrappers.TimeLimit(Reach(), steps)
