"""What made the folder v2, which holds digests of this file and its code. So it must not change."""

import os

import gymnasium as gym
import numpy as np

import rlmesh


class Ramp(gym.Env):
    observation_space = action_space = gym.spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        if seed == 2 and os.environ.get("INTERRUPTED"):
            raise KeyboardInterrupt
        self.t = 0
        return np.float32([np.random.random()]), {}

    def step(self, action):
        self.t += 1
        return action, float(action[0]), self.t == 3, False, {"success": action[0] > 1}


class Ramps(rlmesh.EnvFactory):
    success = "final"

    def make(self, limit=5):
        return gym.wrappers.TimeLimit(Ramp(), limit)


class Policy:
    def __init__(self, gain):
        self.weights, self.calls = {"gain": np.float32([gain])}, 0

    def predict_chunk(self, observation):
        self.calls += 1
        return [observation * self.weights["gain"]] * 2


def play(out, gain=1.5):
    model = rlmesh.Model(Policy(gain), execution_horizon=2)
    tasks = {"built": rlmesh.Task(Ramps, seeds=[1]), "given": gym.wrappers.TimeLimit(Ramp(), 4)}
    return rlmesh.run_suite(model, tasks, seeds=range(4), out=out, success="any")
