"""What counts as a verdict, and the success rule that a benchmark's own papers use."""

from __future__ import annotations

import inspect
import reprlib
import sys
from collections.abc import Callable
from typing import Any

import gymnasium

from rlmesh._core.tally import truth
from rlmesh._envs.foreign import comes_from, unwrap_env
from rlmesh.results import EpisodeResult

_METAWORLD_METHODS = ("evaluate_state", "set_task")
SuccessRule = str | Callable[[dict[str, Any], EpisodeResult], Any]
""""final", "any", or a function of an episode's last info and its result."""


class NoVerdictError(ValueError):
    """A success flag, or a success function's answer, is neither true nor false."""


def as_verdict(answer: object) -> bool | None:
    """A success function's answer as a bool, or None for no verdict. Any other is an error."""
    if answer is None:
        return None
    if (flag := truth(answer)) >= 0:
        return flag == 1
    fix = "compare a score with its threshold in the function"
    if inspect.iscoroutine(answer):
        answer.close()
        fix = "define the function without `async`"
    raise NoVerdictError(
        f"the success function must return True, False, 0, 1 or None, got {reprlib.repr(answer)}; "
        f"{fix}"
    )


def bad_flag_error(key: str, value: object) -> NoVerdictError:
    return NoVerdictError(
        f"the success flag info[{key!r}] must be True, False, 0 or 1, got {reprlib.repr(value)}; "
        "correct the env, or say what counts with a function, such as "
        f"success=lambda info, result: info[{key!r}] >= 1"
    )


def benchmark_rule(env: object) -> str | None:
    """The rule of the benchmark that the env belongs to, if that is known.

    Meta-World counts an episode that has succeeded at any step.
    """
    return "any" if "metaworld" in sys.modules and _is_metaworld(env) else None


def _is_metaworld(env: object) -> bool:
    core = unwrap_env(env)
    if isinstance(lanes := getattr(core, "envs", None), list | tuple) and lanes:
        return all(map(_is_metaworld, lanes))
    # Envs in other processes cannot show their class without being sent whole.
    if isinstance(core, gymnasium.vector.AsyncVectorEnv):
        ask = core.call
    elif comes_from(core, "stable_baselines3.common.vec_env.subproc_vec_env"):
        ask = core.env_method
    else:
        return comes_from(core, "metaworld")
    return all(all(ask("has_wrapper_attr", name)) for name in _METAWORLD_METHODS)


def check_success_rule(rule: object) -> None:
    if not (rule is None or callable(rule) or rule in ("final", "any")):
        raise ValueError(f'success must be "final", "any" or a function, got {rule!r}')
