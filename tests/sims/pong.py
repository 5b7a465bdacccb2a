"""Atari's Pong, cut short, with a policy that follows the ball in the frame."""

import ale_py
import gymnasium as gym
import numpy as np

gym.register_envs(ale_py)


def make_env():
    return gym.make("ALE/Pong-v5", max_episode_steps=300)


def policy(frame):
    field = frame[34:194, :, 0]
    ball, paddle = np.nonzero(field == 236)[0], np.nonzero(field == 92)[0]
    return 0 if not (ball.size and paddle.size) else 2 if ball.mean() < paddle.mean() else 3
