"""A MiniGrid task, whose mission is a custom space, with a policy that walks along walls."""

import gymnasium as gym
import minigrid

gym.register_envs(minigrid)


def make_env():
    return gym.make("MiniGrid-Fetch-6x6-N2-v0")


def policy(observation):
    ahead = observation["image"][3, 5, 0]
    return 2 if ahead == 1 else 1 if ahead == 2 else 3  # forward, turn, or pick up
