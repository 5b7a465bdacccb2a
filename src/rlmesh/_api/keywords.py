"""The keywords of the public calls, for type checkers and for `help`.

Their defaults, meanings and checks are in `_options.py`. A test keeps the two in step.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypedDict, TypeVar

from rlmesh._envs.success import SuccessRule
from rlmesh._runtime.driver import CancelToken
from rlmesh._watch.hooks import RunHooks
from rlmesh._watch.view import View
from rlmesh.launchers._protocol import Launcher

F = TypeVar("F", bound=Callable[..., object])


class _ConnectionKeywords(TypedDict, total=False):
    """Those of a session that a suite's task may set for itself."""

    instruction: str | None
    execution_horizon: int | None
    python: str | os.PathLike[str] | None


class _EpisodeKeywords(TypedDict, total=False):
    """Those of a session's `run` that a suite's task may set for itself."""

    seeds: Iterable[int | None] | None
    episodes: int | None
    base_seed: int | None
    trial_index_base: int
    max_episode_steps: int | None
    max_episode_seconds: float | None
    success: SuccessRule | None
    stop_on_success: bool | None
    prefetch_lead: int
    until_width: float | None
    hooks: RunHooks | Sequence[RunHooks] | None


class TaskKeywords(_EpisodeKeywords, _ConnectionKeywords, total=False):
    """The keywords of `Task`."""


class SessionKeywords(_ConnectionKeywords, total=False):
    """The keywords of `session`."""

    close_env: bool
    trust_entrypoints: bool | None
    view: View | str | bool | None
    autoreset: Literal["next_step", "same_step", "disabled"] | None
    workflow_edition: str | None
    request_timeout_seconds: float | None
    cancel: CancelToken | None


class PlayKeywords(_EpisodeKeywords, total=False):
    """The keywords of a session's `run`."""

    progress: bool | None
    out: str | os.PathLike[str] | None
    video: Literal["all", "failures"] | None
    checkpoint: str | None
    force_resume: bool
    fingerprint: bool
    retries: int
    on_error: Literal["raise", "record"]


class RunKeywords(PlayKeywords, SessionKeywords, total=False):
    """The keywords of `run` and `run_suite`."""

    replicas: int
    workers: int | Literal["auto"]
    launcher: Literal["local", "ray"] | Launcher


def shows_keywords(options: type) -> Callable[[F], F]:
    """Has `help` list the fields of `options`, with their defaults, in place of `**keywords`."""

    def decorate(function: F) -> F:
        own = inspect.signature(function)
        leading = list(own.parameters.values())[:-1]
        fields = inspect.signature(options).parameters.values()
        vars(function)["__signature__"] = own.replace(parameters=[*leading, *fields])
        return function

    return decorate
