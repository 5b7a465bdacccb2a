"""LIBERO's suites, each under the conventions of OpenVLA, openpi and LeRobot."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from rlmesh._bench.protocol import Protocol
from rlmesh._venvs.requirements import Requirements
from rlmesh.bench._config import chosen_config
from rlmesh.bench.libero.conventions import CONVENTIONS, OPENVLA, Convention
from rlmesh.bench.libero.env import SETTLING_STEPS, Libero, tags_for
from rlmesh.bench.libero.tasks import SUITES

__all__ = ["PROTOCOLS", "Libero"]

_REQUIREMENTS = Requirements(
    (
        "hf-libero==0.1.4",
        "robosuite==1.4.0",
        "bddl==1.0.1",
        "mujoco==3.2.3",  # objects settle elsewhere in later versions, and floors are darker
        "huggingface-hub>=0.30",
        # Those packages import these three without asking for them.
        "opencv-python-headless",
        "pyyaml",
        "termcolor",
    ),
    python=">=3.10,<3.13",
    exclude=(
        "einops",
        "hf-egl-probe",
        "hydra-core",
        "jupytext",
        "opencv-python",
        "pytest",
        "robomimic",
        "thop",
        "transformers",
        "wandb",
    ),
)
_DESCRIPTIONS = {
    "libero-spatial": "LIBERO's 10 tasks that vary where the object is",
    "libero-object": "LIBERO's 10 tasks that vary the object",
    "libero-goal": "LIBERO's 10 tasks that vary the goal",
    "libero-10": "LIBERO's 10 long tasks",
    "libero-90": "LIBERO's 90 short tasks",
    "libero": "LIBERO's spatial, object, goal and long suites",
}
_COMBINED = ("libero-spatial", "libero-object", "libero-goal", "libero-10")


def _tasks_of(name: str) -> dict[str, tuple[str, str]]:
    """The suite and LIBERO's own name of each task of a benchmark."""
    if name in SUITES:
        return {task: (name, task) for task in SUITES[name]}
    return {f"{suite}/{task}": (suite, task) for suite in _COMBINED for task in SUITES[suite]}


def _official_config(suite: str, task: str, convention: Convention) -> dict[str, Any]:
    return {
        "suite": suite,
        "task": task,
        "convention": convention.name,
        "frame_size": convention.frame_size,
        "settling_steps": SETTLING_STEPS,
        "render_mode": None,
    }


def _make_env(
    name: str,
    convention: str,
    task: str,
    /,
    config: Mapping[str, Any] | None = None,
    **overrides: Any,
) -> Libero:
    suite, task = _tasks_of(name).get(task, (name, task))
    official = _official_config(suite, task, CONVENTIONS[convention])
    return Libero(**chosen_config(official, config, overrides))


def _protocol(name: str, convention: Convention) -> Protocol:
    tasks = _tasks_of(name)
    return Protocol(
        name if convention is OPENVLA else f"{name}@{convention.name}",
        1,
        episodes=convention.episodes,
        seed_base=convention.seed_base,
        description=f"{_DESCRIPTIONS[name]}, as played by {convention.scripts}",
        convention=convention.name,
        requirements=_REQUIREMENTS,
        tags=tags_for(),
        max_episode_steps={task: convention.caps[suite] for task, (suite, _) in tasks.items()},
        make_env=functools.partial(_make_env, name, convention.name),
        official_config={task: _official_config(*own, convention) for task, own in tasks.items()},
        exempt=("render_mode",),
        success="any",
        stop_on_success=True,
        repeatable=True,
    )


PROTOCOLS = tuple(_protocol(name, one) for name in _DESCRIPTIONS for one in CONVENTIONS.values())
