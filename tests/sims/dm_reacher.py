"""A dm_control env as it comes: timesteps, specs, and a reset that takes no seed."""

import numpy as np
from dm_control import suite


def make_env():
    return suite.load("reacher", "easy", task_kwargs={"time_limit": 4})


def policy(observation):
    return np.tanh(5 * observation["to_target"] - 0.1 * observation["velocity"])
