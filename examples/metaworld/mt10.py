"""Meta-World MT10: ten tasks, each with 50 goals. Needs `pip install metaworld mujoco==3.3.0`."""

import gymnasium as gym
import metaworld
import numpy as np

import rlmesh


class TrialPicksGoal(gym.Wrapper):
    """Meta-World ignores its seed and keeps the goal it was last given, so trial i is goal i."""

    def __init__(self, task, render_mode):
        benchmark = metaworld.MT1(task, seed=0)
        self.task, self.goals = task, benchmark.train_tasks
        super().__init__(benchmark.train_classes[task](render_mode=render_mode))
        # Its own space has the goal as zero, which it is only until a goal is set.
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (39,), np.float64)

    def reset(self, *, seed=None, options=None):
        self.unwrapped.set_task(self.goals[(rlmesh.trial_index(options) or 0) % len(self.goals)])
        observation, info = self.env.reset()
        return observation, info | {"task": self.task}


class MT10(rlmesh.EnvFactory):
    success = "any"
    reset_options = ("trial_index",)

    @classmethod
    def enumerate_variants(cls):
        return [rlmesh.Variant(task, {"task": task}) for task in metaworld.env_dict.MT10_V3]

    def make(self, task="reach-v3", render_mode=None):
        return TrialPicksGoal(task, render_mode)
