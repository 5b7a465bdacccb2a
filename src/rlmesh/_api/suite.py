"""`run_suite`: one model on many tasks, with one pool of workers and one folder."""

from __future__ import annotations

import dataclasses
from collections.abc import Coroutine, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from rlmesh._api.keywords import RunKeywords, TaskKeywords, shows_keywords
from rlmesh._envs.builder import SupportsMake, is_factory
from rlmesh._options import RunOptions, overridden_keywords
from rlmesh._rlmesh import add_note, unknown_name
from rlmesh._runner.runner import TaskPlan, evaluate, suite_result
from rlmesh._runtime.driver import Driver
from rlmesh._targets.envs import EnvLike
from rlmesh._targets.lookup import named_env
from rlmesh._targets.models import ModelLike
from rlmesh.params import variants_of
from rlmesh.results import SuiteResult

if TYPE_CHECKING:
    from typing_extensions import Unpack

TASK_OPTIONS = tuple(TaskKeywords.__annotations__)


class Task:
    """An env of a suite, with `params` for its factory, and keywords of `run` for it alone."""

    def __init__(
        self,
        env: EnvLike,
        params: Mapping[str, object] | None = None,
        **options: Unpack[TaskKeywords],
    ) -> None:
        for name in options:
            if name not in TASK_OPTIONS:
                raise TypeError(unknown_name("keyword of a Task", name, TASK_OPTIONS))
        self.env, self.params, self.options = env, dict(params or {}), options

    def _options_within(self, suite: RunOptions) -> RunOptions:
        general = {"seeds": suite.seeds, "episodes": suite.episodes}
        options = dataclasses.replace(suite, **overridden_keywords(general, self.options))
        options.all_hooks += suite.all_hooks * ("hooks" in self.options)
        return options


Tasks = Mapping[str, Task | EnvLike] | SupportsMake
"""Names with their envs, or an EnvFactory or its class."""


def tasks_of(tasks: Tasks) -> dict[str, Task]:
    """Check the `tasks` of a suite, and give each as a Task."""
    if is_factory(tasks):
        if not hasattr(tasks, "enumerate_variants"):
            raise TypeError(f"{tasks!r} has no enumerate_variants(); pass {{name: env}} instead")
        factory: Any = tasks() if isinstance(tasks, type) else tasks
        tasks = {variant.id: Task(factory, variant.params) for variant in variants_of(factory)}
    if not isinstance(tasks, Mapping):
        raise TypeError(f"tasks must map names to envs, or be an EnvFactory, got {tasks!r}")
    if not tasks or not all(isinstance(name, str) and name for name in tasks):
        raise ValueError("a suite needs at least one task, and each needs a name that is a string")
    return {name: env if isinstance(env, Task) else Task(env) for name, env in tasks.items()}


def _prepare(
    model: ModelLike, tasks: Tasks, options: RunOptions
) -> tuple[Driver, Coroutine[Any, Any, SuiteResult]]:
    plans = []
    for name, task in tasks_of(tasks).items():
        try:
            find_env = partial(named_env, task.env, task.params)
            plans.append(TaskPlan(name, find_env, task._options_within(options)))
        except (TypeError, ValueError) as error:
            add_note(error, f"in the task {name!r}")
            raise
    driver = Driver(options.cancel)
    return driver, evaluate(model, plans, options, driver, suite_result)


@shows_keywords(RunOptions)
def run_suite(model: ModelLike, tasks: Tasks, **options: Unpack[RunKeywords]) -> SuiteResult:
    """Evaluate `model` on each task. The keywords are `run`'s, and counts are for each task.

    `tasks` maps names to envs or to `Task`s, or is an EnvFactory, whose variants are the tasks.
    """
    driver, playing = _prepare(model, tasks, RunOptions(**options))
    return driver.run(playing)


@shows_keywords(RunOptions)
async def run_suite_async(
    model: ModelLike, tasks: Tasks, **options: Unpack[RunKeywords]
) -> SuiteResult:
    """`run_suite`, leaving the event loop free while the envs or the model work."""
    driver, playing = _prepare(model, tasks, RunOptions(**options))
    return await driver.run_async(playing)
