"""BiGym2's protocol. It needs that benchmark's own package, `bigym`."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from rlmesh._bench.protocol import Protocol


def make_env(task: str, config: object = None, **overrides: object) -> Any:
    """Build a task's env, with the official config unless another is given."""
    return import_module("bigym.loco").make(task, config, **overrides)


def fell(env: Any) -> bool:
    return bool(env.episode_fell())


def succeeded_upright(env: Any) -> bool:
    """Whether the task reports success, and the robot never fell."""
    return bool(import_module("bigym.loco.eval.protocol").is_success(env)) and not fell(env)


BIGYM2 = Protocol(
    "bigym2",
    1,
    episodes=100,
    seed_base=620_000,
    description="A humanoid's household tasks; install it yourself",
    make_env=make_env,
    exempt=(
        "frame_stack",
        "normalize_low_dim_obs",
        "action_representation",
        "upper_delta_scale_rad",
        "event_progress_enabled",
        "render_mode",
    ),
    success=succeeded_upright,
    columns={"fell": fell},
    backend_field="lowerbody_backend",
)
