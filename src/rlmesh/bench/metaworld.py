"""Meta-World's MT10 protocol, and its env. It needs the package `metaworld`."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np

from rlmesh._contract import ENV_RESET_OPTIONS_KEY, TRIAL_INDEX, trial_index
from rlmesh.bench._protocol import Protocol

_NAMES = (
    "reach push pick-place door-open drawer-open drawer-close button-press-topdown "
    "peg-insert-side window-open window-close"
)
TASKS = tuple(f"{name}-v3" for name in _NAMES.split())
_OFFICIAL = {"goal_seed": 0, "max_path_length": 500, "render_mode": None}


class MetaWorld(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Meta-World ignores its seed and keeps the goal it was last given, so trial i is goal i.

    The info of a reset names the `task`.
    """

    def __init__(
        self,
        task: str,
        goal_seed: int = 0,
        max_path_length: int = 500,
        render_mode: str | None = None,
    ) -> None:
        benchmark = import_module("metaworld").MT1(task, seed=goal_seed)
        self.task_name, self._goal_seed, self._goals = task, goal_seed, benchmark.train_tasks
        self._core = benchmark.train_classes[task](render_mode=render_mode)
        self._core.max_path_length = max_path_length
        super().__init__(self._core)
        self.metadata = {**self._core.metadata, ENV_RESET_OPTIONS_KEY: [TRIAL_INDEX]}
        # Its own space has the goal as zero, which it is only until a goal is set.
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (39,), np.float64)

    @property
    def config(self) -> dict[str, Any]:
        own = {"max_path_length": self._core.max_path_length, "render_mode": self.render_mode}
        return {"goal_seed": self._goal_seed, **own}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._core.set_task(self._goals[(trial_index(options) or 0) % len(self._goals)])
        observation, info = self._core.reset()
        return observation, info | {"task": self.task_name}


def make_env(task: str, config: Mapping[str, Any] | None = None, **overrides: Any) -> MetaWorld:
    return MetaWorld(task, **{**(config or {}), **overrides})


METAWORLD_MT10 = Protocol(
    "metaworld-mt10",
    1,
    episodes=50,
    seed_base=0,
    make_env=make_env,
    official_config=dict.fromkeys(TASKS, _OFFICIAL),
    success="any",
    stop_on_success=True,
)
