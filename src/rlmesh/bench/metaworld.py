"""Meta-World's MT10 protocol, and its env. It needs the package `metaworld`."""

from __future__ import annotations

import functools
import hashlib
import pickle
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from rlmesh._bench.protocol import Protocol
from rlmesh._data.contract import ENV_RESET_OPTIONS_KEY, TRIAL_INDEX, trial_index
from rlmesh._data.values import Action
from rlmesh._rlmesh import TargetError, unknown_name

# The digests of the goals of `metaworld.MT10(seed=0)`, in its order of tasks.
_GOALS = {
    "reach-v3": "0835b6f5737de009",
    "push-v3": "f6ed09aa05ec53e7",
    "pick-place-v3": "1fe57f9e0c5d730a",
    "door-open-v3": "750df7fec716927d",
    "drawer-open-v3": "9300cf9a6e20bca9",
    "drawer-close-v3": "cfdcfba1cc27b452",
    "button-press-topdown-v3": "beb030ffb6a094be",
    "peg-insert-side-v3": "e2d65352d9fd183a",
    "window-open-v3": "12574cabadc069e1",
    "window-close-v3": "6a7d03e0a933a0ad",
}
TASKS = tuple(_GOALS)
_OFFICIAL = {"goal_seed": 0, "max_path_length": 500, "render_mode": None, "use_one_hot": False}
_GOALS_PER_TASK, _OBSERVATION_SIZE = 50, 39


def _classes() -> Mapping[str, Any]:
    return dict(import_module("metaworld").ALL_V3_ENVIRONMENTS)


@functools.cache
def _draw_goals(tasks: tuple[str, ...], seed: int) -> dict[str, NDArray[np.float64]]:
    """The goals of Meta-World's benchmark of these tasks, which are drawn in turn from one stream.

    Meta-World itself seeds NumPy's global generator for this, from which any other thread may draw
    meanwhile. A generator of our own gives the same numbers, and nothing else can reach it.
    """
    stream, goals = np.random.RandomState(seed), {}
    for task in tasks:
        env, drawn = _classes()[task](), []
        env.np_random, env.seeded_rand_vec, env._freeze_rand_vec = stream, True, False
        env._reset_hand()
        env._reset_hand = lambda: None  # it draws nothing, and takes most of a reset's time
        for _ in range(_GOALS_PER_TASK):
            env.reset()
            drawn.append(env._last_rand_vec)
        env.close()
        goals[task] = np.array(drawn)
    return goals


def goals_digest(goals: NDArray[np.float64]) -> str:
    """Digest goals in whole micrometres, since processors may differ in a float's last bit."""
    return hashlib.sha256(np.rint(goals * 1e6).astype("<i8").tobytes()).hexdigest()[:16]


class MetaWorld(gymnasium.Wrapper[Any, Any, Any, Any]):
    """One Meta-World task, in which trial i has goal i.

    Meta-World itself ignores its seed, and keeps the goal that it was last given. The goals are
    those of `MT10(seed=goal_seed)`, or of `MT1` for a task that is not in MT10. `use_one_hot`
    appends MT10's ten task flags to an observation. A reset's info names the `task`.
    """

    def __init__(
        self,
        task: str,
        goal_seed: int = 0,
        max_path_length: int = 500,
        render_mode: str | None = None,
        use_one_hot: bool = False,
    ) -> None:
        if task not in (known := TASKS if use_one_hot else _classes()):
            raise TargetError(unknown_name("task", task, known))
        self.task_name, self._goal_seed = task, goal_seed
        self.goals = _draw_goals(TASKS if task in TASKS else (task,), goal_seed)[task].copy()
        self._one_hot = np.array([name == task for name in TASKS if use_one_hot], np.float64)
        self._core = _classes()[task](render_mode=render_mode)
        self._core.max_path_length = max_path_length
        super().__init__(self._core)
        # A saved run knows its env by these, and so never mixes two sets of goals.
        self._core.spec = EnvSpec(f"metaworld/{task}", kwargs=self.config)
        self.metadata = {**self._core.metadata, ENV_RESET_OPTIONS_KEY: [TRIAL_INDEX]}
        # Its own space has the goal as zero, which it is only until a goal is set.
        shape = (_OBSERVATION_SIZE + self._one_hot.size,)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float64)

    @property
    def config(self) -> dict[str, Any]:
        return {
            "goal_seed": self._goal_seed,
            "goals_digest": goals_digest(self.goals),
            "max_path_length": self._core.max_path_length,
            "render_mode": self.render_mode,
            "use_one_hot": bool(self._one_hot.size),
        }

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        goal = self.goals[(trial_index(options) or 0) % len(self.goals)]
        data = {"rand_vec": goal, "env_cls": type(self._core), "partially_observable": False}
        self._core.set_task(import_module("metaworld").Task(self.task_name, pickle.dumps(data)))
        observation, info = self._core.reset()
        return np.concatenate([observation, self._one_hot]), info | {"task": self.task_name}

    def step(self, action: Action) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._core.step(action)
        return np.concatenate([observation, self._one_hot]), reward, terminated, truncated, info


def make_env(task: str, config: Mapping[str, Any] | None = None, **overrides: Any) -> MetaWorld:
    """Build a task's env, with the official config unless another is given."""
    # The digest follows from the goals, so a config that has one does not set it.
    chosen = {name: value for name, value in (config or {}).items() if name != "goals_digest"}
    return MetaWorld(task, **chosen | overrides)


METAWORLD_MT10 = Protocol(
    "metaworld-mt10",
    2,
    episodes=_GOALS_PER_TASK,
    seed_base=0,
    make_env=make_env,
    official_config={task: _OFFICIAL | {"goals_digest": _GOALS[task]} for task in TASKS},
    exempt=("use_one_hot",),
    success="any",
    stop_on_success=True,
    superseded={
        1: "it played the goals of MT1(task, seed=0), which are MT10's own only for reach-v3, "
        "and did not check them"
    },
)
