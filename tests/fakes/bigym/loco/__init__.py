"""A small env with BiGym2's interface, as that benchmark is not on PyPI."""

import dataclasses
import enum
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

made = []


@dataclasses.dataclass(frozen=True)
class Camera:
    size: tuple = (84, 84)


@dataclasses.dataclass(frozen=True)
class Config:
    episode_length: int = 3
    frame_stack: int = 1
    camera: Camera = Camera()


class StepType(enum.IntEnum):
    FIRST, MID, LAST = range(3)

    def first(self):
        return self is StepType.FIRST

    def mid(self):
        return self is StepType.MID

    def last(self):
        return self is StepType.LAST


class TimeStep(NamedTuple):
    """It has no `observation`."""

    step_type: StepType
    reward: Any
    discount: Any
    rgb_obs: Any
    low_dim_obs: Any
    action: Any
    demo: Any
    is_expert: Any
    event_progress: Any

    def first(self):
        return self.step_type.first()

    def mid(self):
        return self.step_type.mid()

    def last(self):
        return self.step_type.last()

    def __getitem__(self, key):
        return getattr(self, key) if isinstance(key, str) else tuple.__getitem__(self, key)


class Env:
    """It has no `observation_space` and no `render_mode`. It observes its seed and its step."""

    official_config = Config()
    action_space = spaces.Box(-1, 1, (1,))
    low_dim_observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, config):
        self.config, self.closes, self.seeds = config, 0, []
        shape = (2, 3 * config.frame_stack, *config.camera.size)
        self.rgb_observation_space = spaces.Box(0, 255, shape, np.uint8)
        self._stats = {"min": np.float32([-1]), "max": np.float32([1])}

    def get_demos(self, count):
        return [[self._timestep(StepType.LAST, 1.0, np.float32([i]), 0, 0)] for i in range(count)]

    def set_action_stats(self, stats):
        """Actions are mapped from (-1, 1) to these."""
        self._stats = stats

    def reset(self, seed=None):
        self.seeds.append(seed)
        self.seed, self.t, self.pushed = seed or 0, 0, 0.0
        return self._timestep(StepType.FIRST, None, np.zeros(1, np.float32), self.seed, 0)

    def _timestep(self, step_type, reward, action, seed, t):
        rgb = np.full(self.rgb_observation_space.shape, t, np.uint8)
        low_dim, progress = np.float32([seed % 100, t]), t / self.config.episode_length
        return TimeStep(step_type, reward, 1.0, rgb, low_dim, action, 0.0, False, progress)

    def step(self, action):
        action, low, high = np.float32(action).reshape(1), self._stats["min"], self._stats["max"]
        self.t += 1
        self.pushed += (low + (action + 1) / 2 * (high - low)).item()
        step_type = StepType.LAST if self.t == self.config.episode_length else StepType.MID
        return self._timestep(step_type, None if self.t == 1 else 0.5, action, self.seed, self.t)

    def render(self):
        return np.full((48, 64, 3), 60 * self.t, np.uint8)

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
