"""Policies and envs with the habits that people's own have, and a plain loop to score them by."""

import random
from collections import deque
from random import random as uniform_by_name
from unittest import SkipTest

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.random import normal as normal_by_name

import rlmesh


class Drift(gym.Env):
    """Every draw and every action shows in the reward. Episodes differ in length."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    metadata = {"x.success_rule.v1": "final"}  # noqa: RUF012

    def __init__(self, generator="own", reuses=False):
        self.generator, self.reuses, self.buffer = generator, reuses, np.zeros(2)

    def draw(self):
        if self.generator == "own":
            return self.np_random.random()
        return normal_by_name() % 1 if self.generator == "numpy" else uniform_by_name()

    def observe(self):
        self.buffer[:] = self.t, self.x
        return self.buffer if self.reuses else self.buffer.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, self.draw()
        self.length = 3 + int(5 * self.draw())
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        self.x = 0.5 * self.x + float(action[0]) + self.draw()
        return self.observe(), self.x, self.t == self.length, False, {"success": self.x > 2}


class Drifts(rlmesh.EnvFactory):
    def make(self, generator="own", reuses=False):
        return Drift(generator, reuses)


class Stateless:
    def predict(self, observation):
        return observation[1:] / 4


class Queue:
    """Plans three actions at a time, as LeRobot's policies do, and keeps what it last saw."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.plan, self.last = deque(), None

    def predict(self, observation, context=None):
        if not self.plan:
            moved = 0 if self.last is None else observation[1] - self.last[1]
            self.plan.extend(np.array([moved + observation[1] / k]) for k in (2, 3, 4))
        self.last = observation
        return self.plan.popleft()


class Counting:
    """It has no reset, and knows an episode's first step by its observation."""

    def predict(self, observation):
        self.count = 0 if observation[0] == 0 else self.count + 1
        return np.array([self.count / 8])


class Late:
    """Nothing changes in it until the third step of an episode."""

    phase = 0.0

    def predict(self, observation):
        if observation[0] == 2:
            self.phase = observation[1]
        return np.array([self.phase * (observation[0] >= 2) / 3])


class Noisy:
    def predict(self, observation):
        return np.random.normal(size=1) + random.gauss(0, 1)


class NoisyBatch:
    def predict_batch(self, observations):
        return np.random.normal(size=(len(observations), 1)) + random.gauss(0, 1)

    def predict(self, observation):
        return self.predict_batch([observation])[0]


POLICIES = (Stateless, Queue, Counting, Late, Noisy, NoisyBatch)


def plain_loop(policy, env, seeds):
    """Each episode's steps and reward, with the generators swapped by hand."""

    def fresh(seed):
        np.random.seed(seed), random.seed(seed)
        return np.random.get_state(), random.getstate()

    def call(side, function, *arguments, **keywords):
        np.random.set_state(states[side][0]), random.setstate(states[side][1])
        result = function(*arguments, **keywords)
        states[side] = np.random.get_state(), random.getstate()
        return result

    episodes = []
    for seed in seeds:
        states = {"env": fresh(seed), "policy": fresh(rlmesh.predict_seed(seed, 0))}
        observation, _ = call("env", env.reset, seed=seed)
        getattr(policy, "reset", bool)()
        steps, total, done = 0, 0.0, False
        while not done:
            action = call("policy", policy.predict, observation.copy())
            observation, reward, done, _, _ = call("env", env.step, action)
            steps, total = steps + 1, total + reward
        episodes.append((steps, total))
    return episodes


def played(result):
    return [(episode.steps, episode.reward) for episode in result.episodes]


def lanes(count=3, kind=gym.vector.SyncVectorEnv, **keywords):
    if not hasattr(gym.vector, "AutoresetMode"):
        raise SkipTest("a vector env of Gymnasium 1.0 takes no seeds")
    return kind([lambda: Drift(**keywords)] * count)
