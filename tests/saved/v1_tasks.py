"""What made the folder v1, which holds a digest of this file. So it must not change."""

import gymnasium as gym
import numpy as np

import rlmesh


class Ramp(gym.Env):
    observation_space = action_space = gym.spaces.Box(0, 9, (1,))

    failing = False

    def __init__(self, reward):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        if self.failing and seed in (7, 8):
            raise KeyError("no such scene") if seed == 7 else KeyboardInterrupt
        self.t = 0
        return np.zeros(1, "f4"), {}

    def step(self, action):
        self.t += 1
        return np.full(1, self.t, "f4"), self.reward, self.t == 3, False, {"success": self.t == 2}


def policy(observation):
    return observation + 1


def play(out, *, failing):
    Ramp.failing = failing
    tasks = {
        "odd: one": rlmesh.Task(Ramp(np.nan), seeds=[1]),
        "ramp": rlmesh.Task(Ramp(0.5), seeds=[2**64 - 1, 7, 8]),
    }
    return rlmesh.run_suite(rlmesh.Model(policy), tasks, out=out, success="any", on_error="record")
