"""A function as a policy, on a Gymnasium env in this process.

python examples/cartpole.py
"""

import gymnasium as gym

import rlmesh


def make_env():
    return gym.make("CartPole-v1")


def policy(observation):
    _, _, angle, spin = observation
    return int(angle + 0.5 * spin > 0)


def stayed_up(info, episode):
    """CartPole gives no success flag, so say what success means."""
    return not episode.terminated


if __name__ == "__main__":
    print(rlmesh.run(rlmesh.Model(policy), make_env(), seeds=range(20), success=stayed_up))
