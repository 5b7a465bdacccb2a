"""A small env with BiGym2's interface, as that benchmark is not on PyPI."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

made = []


@dataclasses.dataclass(frozen=True)
class Camera:
    size: tuple = (84, 84)


@dataclasses.dataclass(frozen=True)
class Config:
    episode_length: int = 3
    frame_stack: int = 1
    camera: Camera = Camera()


class TimeStep(NamedTuple):
    """It has no `observation`."""

    step: int
    length: int
    reward: Any
    low_dim_obs: Any

    def last(self):
        return self.step == self.length


class Env:
    official_config = Config()

    def __init__(self, config):
        self.config, self.closes, self.seeds = config, 0, []

    def reset(self, seed=None):
        self.seeds.append(seed)
        self.seed, self.t, self.pushed = seed, 0, 0.0
        return self._timestep(None)

    def _timestep(self, reward):
        return TimeStep(self.t, self.config.episode_length, reward, np.array([self.seed % 100.0]))

    def step(self, action):
        self.t, self.pushed = self.t + 1, self.pushed + float(action)
        return self._timestep(None if self.t == 1 else 0.5)

    def episode_fell(self):
        return self.seed % 10 == 0

    def episode_termination(self):
        return "fell" if self.episode_fell() else "timeout"

    def substrate_fingerprint(self):
        return {"mujoco": "3.3", "lowerbody_backend": "homie"}

    def close(self):
        self.closes += 1


def make(task, config=None, **overrides):
    if task != "move_plate":
        raise KeyError(f"unknown task {task!r}")
    if "camera" in overrides:
        overrides["camera"] = Camera(**overrides["camera"])
    made.append(Env(dataclasses.replace(config or Config(), **overrides)))
    return made[-1]
