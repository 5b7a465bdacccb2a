"""ALOHA's two simulated tasks for a pair of arms, from the package `gym-aloha`."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np

import rlmesh.adapters as adapt
from rlmesh import spaces
from rlmesh._envs.rendering import require_renderer
from rlmesh._venvs.requirements import Requirements
from rlmesh.bench._config import chosen_config
from rlmesh.bench._lerobot import LeRobotEnv, lerobot_protocol

_OFFICIAL = {
    "aloha-transfer-cube": {"task": "transfer_cube", "obs_type": "pixels_agent_pos"},
    "aloha-insertion": {"task": "insertion", "obs_type": "pixels_agent_pos"},
}
_DESCRIPTIONS = {
    "aloha-transfer-cube": "ALOHA picks up a cube and passes it to its other arm",
    "aloha-insertion": "ALOHA puts a peg into a socket in mid-air",
}
_REQUIREMENTS = Requirements(
    ("gym-aloha==0.1.5", "dm-control==1.0.23", "mujoco==3.2.3"),
    python=">=3.10,<3.13",
    exclude=("imageio", "labmaze"),
)
_TAGS = adapt.EnvTags(
    observation={
        "pixels": {"top": adapt.ImageTag(adapt.IMAGE_PRIMARY)},
        "agent_pos": adapt.StateTag(adapt.JOINT_POS),
    },
    action=adapt.Action(adapt.Actuator(adapt.ACTION_JOINT_POS, 14)),
)
# A reset passes the objects' poses through a global variable, which another thread's would spoil.
_resetting = threading.Lock()


class Aloha(LeRobotEnv):
    """One ALOHA task. An episode ends when it succeeds, and has no cap."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        require_renderer()
        self._core = import_module("gym_aloha.env").AlohaEnv(**config)
        super().__init__(self._core, config)
        # Its own space ends at 1 radian, though it clips nothing, and the elbows start at 1.16.
        self.action_space = spaces.Box(-np.inf, np.inf, self._core.action_space.shape, np.float32)
        # Its own task draws three cameras at each step, of which the env returns one.
        task = self._core._env.task
        task.get_observation, self._core._format_raw_obs = task.get_qpos, self._observe

    def _observe(self, joints: Any) -> dict[str, Any]:
        physics = self._core._env.physics
        pixels = {"top": physics.render(480, 640, "top").copy() if self._draws else None}
        if self._core.obs_type == "pixels":
            return pixels
        return {"pixels": pixels, "agent_pos": joints}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        with _resetting:
            return super().reset(seed=seed, options=options)

    def close(self) -> None:
        self._core._env.physics.free()  # its own `close` leaves the GL context to the collector


def make_env(task: str, config: Mapping[str, Any] | None = None, **overrides: Any) -> Aloha:
    """Build a task's env, with the official config unless another is given."""
    return Aloha(chosen_config(_OFFICIAL[task], config, overrides))


PROTOCOLS = tuple(
    lerobot_protocol(
        name,
        description=_DESCRIPTIONS[name],
        requirements=_REQUIREMENTS,
        tags=_TAGS,
        max_episode_steps=400,
        make_env=make_env,
        official_config=config,
    )
    for name, config in _OFFICIAL.items()
)
