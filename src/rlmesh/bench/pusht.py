"""PushT, from the package `gym-pusht`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import rlmesh.adapters as adapt
from rlmesh._venvs.requirements import Requirements
from rlmesh.bench._config import chosen_config
from rlmesh.bench._lerobot import LeRobotEnv, lerobot_protocol

_OFFICIAL = {"obs_type": "pixels_agent_pos", "observation_height": 96, "observation_width": 96}


class PushT(LeRobotEnv):
    """PushT's one task. An episode ends when it succeeds, and has no cap."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        self._core = import_module("gym_pusht.envs").PushTEnv(**config)
        super().__init__(self._core, config)
        self._draw, self._core._render = self._core._render, self._draw_if_read

    def _draw_if_read(self, visualize: bool = False) -> Any:
        return self._draw(visualize) if visualize or self._draws else None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._core._last_action = None  # or `render` would mark the last episode's last action
        return super().reset(seed=seed, options=options)


def make_env(task: str, config: Mapping[str, Any] | None = None, **overrides: Any) -> PushT:
    """Build the env, with the official config unless another is given."""
    return PushT(chosen_config(_OFFICIAL, config, overrides))


PUSHT = lerobot_protocol(
    "pusht",
    description="A disc pushes a T-shaped block onto its outline",
    requirements=Requirements(
        ("gym-pusht==0.1.8", "pymunk==6.11.1", "pygame==2.6.1", "opencv-python-headless>=4.9"),
        python=">=3.10,<3.14",
        exclude=("opencv-python",),
    ),
    tags=adapt.EnvTags(
        observation={
            "pixels": adapt.ImageTag(adapt.IMAGE_PRIMARY),
            "agent_pos": adapt.StateTag("x/agent_pos"),
        },
        action=adapt.Action(adapt.Actuator("x/agent_target", 2)),
    ),
    max_episode_steps=300,
    make_env=make_env,
    official_config=_OFFICIAL,
)
