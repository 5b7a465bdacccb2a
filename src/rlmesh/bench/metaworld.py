"""Meta-World's MT10 and MT50 protocols, and their env, from the package `metaworld`."""

from __future__ import annotations

import copy
import functools
import hashlib
import pickle
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.random import RandomState
from numpy.typing import NDArray

from rlmesh._bench.protocol import Protocol
from rlmesh._data.contract import ENV_RESET_OPTIONS_KEY, TRIAL_INDEX, trial_index
from rlmesh._data.values import Action
from rlmesh._envs.rendering import require_renderer
from rlmesh._rlmesh import TargetError, unknown_name
from rlmesh._venvs.requirements import Requirements

# The digests of the goals of `metaworld.MT10(seed=0)` and `MT50(seed=0)`, in their orders of tasks.
_MT10_GOALS = {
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
_MT50_GOALS = {
    "assembly-v3": "16c5ed67f760096d",
    "basketball-v3": "d57f8487a8b15aaf",
    "bin-picking-v3": "9b29d4011a066fa6",
    "box-close-v3": "3563e93f75e11420",
    "button-press-topdown-v3": "0ff1414641c7dc5b",
    "button-press-topdown-wall-v3": "1eeb9106f3d6d2a7",
    "button-press-v3": "c4d59a0f16fcad58",
    "button-press-wall-v3": "d44115c4495a60e5",
    "coffee-button-v3": "1508e9ef5b43a4c5",
    "coffee-pull-v3": "1d46261a5ffee524",
    "coffee-push-v3": "1ec70825aa31f8d3",
    "dial-turn-v3": "58719c6d11ec47bc",
    "disassemble-v3": "a4dddce85ad7bb52",
    "door-close-v3": "9e2223c00a86b67b",
    "door-lock-v3": "3fa7c20ed2bffca0",
    "door-open-v3": "0b95caf17887b435",
    "door-unlock-v3": "b7ddcc7d644c94f7",
    "hand-insert-v3": "6b4f9600c1d48be8",
    "drawer-close-v3": "b494c2ecf2c01d3b",
    "drawer-open-v3": "d6360749b896c512",
    "faucet-open-v3": "4664574600e1cc4d",
    "faucet-close-v3": "697e214575e614e4",
    "hammer-v3": "cf52f7f9d8b53f86",
    "handle-press-side-v3": "0d10ea1d58978db8",
    "handle-press-v3": "f0a91a5217ee0587",
    "handle-pull-side-v3": "996c4844bd3b4f89",
    "handle-pull-v3": "2e15d3dbc84df123",
    "lever-pull-v3": "c065fd831cfb79bb",
    "pick-place-wall-v3": "0fc5ade1395c4fc3",
    "pick-out-of-hole-v3": "e5f20ce909f01312",
    "pick-place-v3": "d205b9d170f85dd4",
    "plate-slide-v3": "7feb9f36e7982171",
    "plate-slide-side-v3": "cb905d0790521ff8",
    "plate-slide-back-v3": "669a38038660047a",
    "plate-slide-back-side-v3": "a779c9649c1a37cd",
    "peg-insert-side-v3": "ec85619d59a1d2c5",
    "peg-unplug-side-v3": "a5da8d42ca58b17c",
    "soccer-v3": "cc207bf4a72ee695",
    "stick-push-v3": "c58dbf5baa9cd18c",
    "stick-pull-v3": "5bbc2c0d894574e9",
    "push-v3": "20c27101e54f6e41",
    "push-wall-v3": "192a05b837644f1e",
    "push-back-v3": "d8a29607bd4b8e29",
    "reach-v3": "863e00d34f834792",
    "reach-wall-v3": "6c04cd612647d4be",
    "shelf-place-v3": "995dfc4e3a044a4c",
    "sweep-into-v3": "a36198bb865f9cbc",
    "sweep-v3": "e456b42c41b5d128",
    "window-open-v3": "395360f6b0b2d8f2",
    "window-close-v3": "c3fa3f8e5742e533",
}
TASKS = tuple(_MT10_GOALS)
_REQUIREMENTS = Requirements(("metaworld==3.1.2", "mujoco==3.3.0"), python=">=3.11,<3.14")
_OFFICIAL = {"goal_seed": 0, "max_path_length": 500, "render_mode": None, "use_one_hot": False}
_GOALS_PER_TASK, _OBSERVATION_SIZE = 50, 39


def _classes() -> Mapping[str, Any]:
    return dict(import_module("metaworld").ALL_V3_ENVIRONMENTS)


@functools.cache
def _draw_goals(tasks: tuple[str, ...], seed: int) -> tuple[NDArray[np.float64], RandomState]:
    """The goals of the last of these tasks, and the stream from which all are drawn in turn.

    Meta-World itself seeds NumPy's global generator for this, from which any other thread may draw
    meanwhile. A generator of our own gives the same numbers, and nothing else can reach it.
    """
    stream = copy.deepcopy(_draw_goals(tasks[:-1], seed)[1]) if tasks[1:] else RandomState(seed)
    env, goals = _classes()[tasks[-1]](), []
    env.np_random, env.seeded_rand_vec, env._freeze_rand_vec = stream, True, False
    # Its usual 50 steps and its observations draw nothing, and take most of a reset's time.
    env._reset_hand = functools.partial(env._reset_hand, 1)
    env._get_obs = functools.partial(np.zeros, _OBSERVATION_SIZE)
    for _ in range(_GOALS_PER_TASK):
        env.reset()
        goals.append(env._last_rand_vec)
    env.close()
    return np.array(goals), stream


def goals_digest(goals: NDArray[np.float64]) -> str:
    """Digest goals in whole micrometres, since processors may differ in a float's last bit."""
    return hashlib.sha256(np.rint(goals * 1e6).astype("<i8").tobytes()).hexdigest()[:16]


class MetaWorld(gymnasium.Wrapper[Any, Any, Any, Any]):
    """One Meta-World task, in which trial i has goal i.

    Meta-World itself ignores its seed, and keeps the goal that it was last given. The goals are
    those of `MT10(seed=goal_seed)`, or of `MT1` for a task that is not in MT10. `use_one_hot`
    appends MT10's ten task flags to an observation. A reset's info names the `task`.
    """

    _tasks = TASKS

    def __init__(
        self,
        task: str,
        goal_seed: int = 0,
        max_path_length: int = 500,
        render_mode: str | None = None,
        use_one_hot: bool = False,
    ) -> None:
        if render_mode:
            require_renderer()
        tasks = self._tasks
        if task not in (known := tasks if use_one_hot else _classes()):
            raise TargetError(unknown_name("task", task, known))
        self.task_name, self._goal_seed = task, goal_seed
        so_far = tasks[: tasks.index(task) + 1] if task in tasks else (task,)
        self.goals = _draw_goals(so_far, goal_seed)[0].copy()
        self._one_hot = np.array([name == task for name in tasks if use_one_hot], np.float64)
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


class MetaWorld50(MetaWorld):
    """One Meta-World task with the goals of `MT50(seed=goal_seed)`, and fifty task flags."""

    _tasks = tuple(_MT50_GOALS)


def _make_env(
    kind: type[MetaWorld], task: str, config: Mapping[str, Any] | None = None, **overrides: Any
) -> MetaWorld:
    """Build a task's env, with the official config unless another is given."""
    # The digest follows from the goals, so a config that has one does not set it.
    chosen = {name: value for name, value in (config or {}).items() if name != "goals_digest"}
    return kind(task, **chosen | overrides)


def _protocol(
    kind: type[MetaWorld], goals: Mapping[str, str], version: int, superseded: dict[int | str, str]
) -> Protocol:
    return Protocol(
        f"metaworld-mt{len(goals)}",
        version,
        episodes=_GOALS_PER_TASK,
        seed_base=0,
        description=f"Meta-World's {len(goals)} tasks for a Sawyer arm, from state vectors",
        requirements=_REQUIREMENTS,
        make_env=functools.partial(_make_env, kind),
        official_config={task: _OFFICIAL | {"goals_digest": goals[task]} for task in goals},
        exempt=("use_one_hot",),
        success="any",
        stop_on_success=True,
        repeatable=True,
        superseded=superseded,
    )


METAWORLD_MT10 = _protocol(
    MetaWorld,
    _MT10_GOALS,
    version=2,
    superseded={
        1: "it played the goals of MT1(task, seed=0), which are MT10's own only for reach-v3, "
        "and did not check them"
    },
)
METAWORLD_MT50 = _protocol(MetaWorld50, _MT50_GOALS, version=1, superseded={})
