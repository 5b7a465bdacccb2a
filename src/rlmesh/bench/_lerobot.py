"""What ALOHA and PushT have in common, since both are played as LeRobot plays them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from rlmesh._bench.protocol import Protocol
from rlmesh._data.values import Action
from rlmesh._venvs.requirements import Requirements
from rlmesh.adapters import EnvTags


class LeRobotEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Shows the config of one of LeRobot's envs, and keeps its episode's greatest reward.

    Each has one camera at most, which a subclass draws only while `_draws` is true.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], config: Mapping[str, Any]) -> None:
        super().__init__(env)
        self.config, self.max_reward = dict(config), -math.inf
        self._skips, self._draws = False, True

    def skip_rendering(self, leaves: frozenset[tuple[str | int, ...]]) -> None:
        """Until this is called again, nobody reads these image leaves of what `step` returns."""
        self._skips = bool(leaves)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self.max_reward, self._draws = -math.inf, True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Action) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._draws = not self._skips
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.max_reward = max(self.max_reward, float(reward))
        return observation, reward, terminated, truncated, info


def max_reward(env: LeRobotEnv) -> float:
    return env.max_reward


def lerobot_protocol(
    name: str,
    *,
    description: str,
    requirements: Requirements,
    tags: EnvTags,
    max_episode_steps: int,
    make_env: Callable[..., LeRobotEnv],
    official_config: Mapping[str, Any],
) -> Protocol:
    """A protocol with the defaults of `lerobot-eval`, whose one task has the protocol's name."""
    return Protocol(
        name,
        1,
        episodes=50,
        seed_base=1000,
        description=description,
        convention="lerobot",
        requirements=requirements,
        tags=tags,
        max_episode_steps=max_episode_steps,
        make_env=make_env,
        official_config={name: official_config},
        success="any",
        stop_on_success=True,
        repeatable=True,
        columns={"max_reward": max_reward},
    )
