"""`run_suite`: one model on many tasks, with one pool of workers and one folder."""

from __future__ import annotations

import dataclasses
from collections.abc import Coroutine, Mapping
from functools import partial
from typing import Any

from rlmesh._api.describe import variants_of
from rlmesh._api.keywords import after_two
from rlmesh._envs.builder import is_factory
from rlmesh._options import RunOptions, overridden_keywords
from rlmesh._rlmesh import add_note, unknown_name
from rlmesh._runner.runner import Runner
from rlmesh._runtime.driver import Driver
from rlmesh._targets.lookup import named_env
from rlmesh.results import SuiteResult

TASK_OPTIONS = (
    "seeds",
    "episodes",
    "base_seed",
    "trial_index_base",
    "max_episode_steps",
    "max_episode_seconds",
    "success",
    "stop_on_success",
    "instruction",
    "execution_horizon",
    "prefetch_lead",
    "until_width",
    "hooks",
)


class Task:
    """An env of a suite, with `params` for its factory, and keywords of `run` for it alone."""

    def __init__(self, env: Any, params: Mapping[str, Any] | None = None, **options: Any) -> None:
        for name in options:
            if name not in TASK_OPTIONS:
                raise TypeError(unknown_name("keyword of a Task", name, TASK_OPTIONS))
        self.env, self.params, self.options = env, dict(params or {}), options

    def _options_within(self, suite: RunOptions) -> RunOptions:
        general = {"seeds": suite.seeds, "episodes": suite.episodes}
        options = dataclasses.replace(suite, **overridden_keywords(general, self.options))
        options.all_hooks += suite.all_hooks * ("hooks" in self.options)
        return options


def tasks_of(tasks: Any) -> dict[str, Task]:
    if is_factory(tasks):
        if not hasattr(tasks, "enumerate_variants"):
            raise TypeError(f"{tasks!r} has no enumerate_variants(); pass {{name: env}} instead")
        factory = tasks() if isinstance(tasks, type) else tasks
        tasks = {variant.id: Task(factory, variant.params) for variant in variants_of(factory)}
    if not isinstance(tasks, Mapping):
        raise TypeError(f"tasks must map names to envs, or be an EnvFactory, got {tasks!r}")
    if not tasks or not all(isinstance(name, str) and name for name in tasks):
        raise ValueError("a suite needs at least one task, and each needs a name that is a string")
    return {name: env if isinstance(env, Task) else Task(env) for name, env in tasks.items()}


def _prepare(
    model: Any, tasks: Any, keywords: dict[str, Any]
) -> tuple[Driver, Coroutine[Any, Any, SuiteResult]]:
    options, planned = RunOptions(**keywords), {}
    for name, task in tasks_of(tasks).items():
        try:
            planned[name] = partial(named_env, task.env, task.params), task._options_within(options)
        except (TypeError, ValueError) as error:
            add_note(error, f"in the task {name!r}")
            raise
    campaign = Runner(model, planned, options)

    def outcome() -> SuiteResult:
        return SuiteResult({str(one.name): one.result for one in campaign.evaluations})

    async def open_folder() -> None:
        from rlmesh.results.journal import SuiteFolder  # msgspec is imported only for a saved run

        counts = {name: own.count for name, (_, own) in planned.items()}
        folder = await campaign.driver.to_thread(SuiteFolder, options.out, counts)
        campaign.at_the_end(lambda: campaign.driver.to_thread(folder.close))
        for name, (_, own) in planned.items():
            own.out = folder.tasks[name]

    return campaign.driver, campaign.run(outcome, None if options.out is None else open_folder)


@after_two(RunOptions)
def run_suite(model: Any, tasks: Any, **options: Any) -> SuiteResult:
    """Evaluate `model` on each task. The keywords are `run`'s, and counts are for each task.

    `tasks` maps names to envs or to `Task`s, or is an EnvFactory, whose variants are the tasks.
    """
    driver, playing = _prepare(model, tasks, options)
    return driver.run(playing)


@after_two(RunOptions)
async def run_suite_async(model: Any, tasks: Any, **options: Any) -> SuiteResult:
    driver, playing = _prepare(model, tasks, options)
    return await driver.run_async(playing)
