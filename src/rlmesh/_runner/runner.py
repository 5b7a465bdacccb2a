"""The one path of every evaluation: a session's run, `run` and `run_suite` all end up here."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from rlmesh._bench.summary import is_benchmark, save_record
from rlmesh._identity.tree import ContentTracker
from rlmesh._options import PlayOptions, RunOptions
from rlmesh._runner.bound_task import TaskBinder
from rlmesh._runner.dispatcher import EpisodeDispatcher, SlotPool
from rlmesh._runner.lane_pool import LanePool
from rlmesh._runner.resources import RunResources
from rlmesh._runner.task_run import TaskRun
from rlmesh._runtime.driver import Driver
from rlmesh._targets.envs import EnvLike, EnvTarget, builder_for_workers, env_target
from rlmesh._targets.isolated import SoleWorker
from rlmesh._targets.lookup import benchmark_of
from rlmesh._targets.models import ModelLike, model_target
from rlmesh._watch.hooks import RunContext
from rlmesh._watch.progress import progress_hooks
from rlmesh.results import RunResult, SuiteResult

R = TypeVar("R", RunResult, SuiteResult)
T = TypeVar("T")


class Runner:
    """Plays a run's tasks on the slots of a pool, and cleans up however that ends."""

    def __init__(
        self,
        tasks: Mapping[str | None, PlayOptions],
        resources: RunResources,
        session: RunContext | None = None,
    ) -> None:
        """The only task of a plain run is named None. A `session` keeps its viewer open."""
        self._resources, self._driver, self._session = resources, resources.driver, session
        plans, viewer = list(tasks.values()), resources.viewer
        has_terminal = viewer is None or viewer.view.backend == "http"
        progress = progress_hooks(
            has_terminal and plans[0].progress, lambda: [one.count for one in plans]
        )
        self._out, model_content = plans[0].out, ContentTracker()
        self._tasks = [
            TaskRun(name, own, [*own.all_hooks, *progress], resources, model_content, session)
            for name, own in tasks.items()
        ]

    async def run(
        self,
        create_pool: Callable[[Sequence[TaskRun]], SlotPool],
        outcome: Callable[[Sequence[TaskRun]], R],
    ) -> R:
        """Any exception carries the `outcome` of what was finished, as its `partial_result`.

        Creating the pool is a part of the run, so that hooks are told if it fails.
        """
        error: BaseException | None = None
        try:
            self._driver.raise_if_stopped()
            pool = create_pool(self._tasks)
            await self._open_folders()
            try:
                await self._play(pool)
            finally:
                if self._session is None:  # first, so that warnings and hooks can print
                    await self._resources.close_viewer()
            self._driver.raise_if_stopped()
            for task in self._tasks:
                task.results.conclude()
        except GeneratorExit:
            raise
        except BaseException as raised:
            error = raised
            if isinstance(error, SystemExit) and not error.code:  # or the script would exit with 0
                error.code = "rlmesh: sys.exit() was called before the run had finished"
        closing = [step for task in self._tasks for step in task.closing_steps()]
        steps = itertools.chain(closing, self._resources.cleanup.pop_all())
        if error := await self._driver.clean_up(steps, error):
            vars(error)["partial_result"] = outcome(self._tasks)
            try:
                raise error
            finally:
                error = None  # else it would hold this frame, and this frame it
        result = outcome(self._tasks)
        if self._out is not None and is_benchmark(result):
            await self._driver.to_thread(save_record, result, self._out)
        return result

    async def _open_folders(self) -> None:
        tasks, to_thread = self._tasks, self._driver.to_thread
        if tasks[0].name is not None and (out := tasks[0].options.out) is not None:
            from rlmesh.results.journal import SuiteFolder  # msgspec is only for a saved run

            counts = {str(task.name): task.options.count for task in tasks}
            folder = await to_thread(SuiteFolder, out, counts)
            self._resources.cleanup.push(partial(to_thread, folder.close))
            for task in tasks:
                task.options.out = folder.tasks[str(task.name)]
        for task in tasks:
            await task.open_folder()

    async def _play(self, pool: SlotPool) -> None:
        rounds = [self._tasks] if pool.mixes_tasks else [[task] for task in self._tasks]
        if len(rounds) > 1:  # no task is played until every saved one is known to be resumable
            for task in [task for task in self._tasks if task.unchecked]:
                await pool.check(task)
                if task.finished:
                    await task.finish()
        for tasks in rounds:
            if self._resources.quitting or tasks[0].finished:
                continue
            if slots := await pool.open_slots(tasks):
                dispatcher = EpisodeDispatcher(tasks, self._resources)
                await dispatcher.run(slots, pool.manager(dispatcher))
            if tasks is not rounds[-1] and tasks[0].finished:
                await tasks[0].finish()


def run_result(tasks: Sequence[TaskRun]) -> RunResult:
    return tasks[0].result


def suite_result(tasks: Sequence[TaskRun]) -> SuiteResult:
    return SuiteResult({str(task.name): task.result for task in tasks})


@dataclass(frozen=True, slots=True)
class TaskPlan:
    """One task as `run` or `run_suite` was given it."""

    name: str | None
    find_env: Callable[[], EnvLike]
    """It may import a file, so it is called only once the run has begun."""
    options: RunOptions


async def evaluate(
    model: ModelLike,
    plans: Sequence[TaskPlan],
    options: RunOptions,
    driver: Driver,
    outcome: Callable[[Sequence[TaskRun]], R],
) -> R:
    """A run that builds what it needs, and closes it all again."""
    survives_errors = options.on_error == "record"
    run = RunResources.create(driver, options.live_view, survives_errors=survives_errors)
    create_pool = _worker_pool if options.uses_workers else _lane_pool
    runner = Runner({plan.name: plan.options for plan in plans}, run)
    return await runner.run(
        lambda tasks: create_pool(model, dict(zip(tasks, plans, strict=True)), options, run),
        outcome,
    )


def _find_envs(
    plans: Mapping[TaskRun, TaskPlan], convert: Callable[[EnvLike, RunOptions], T]
) -> dict[TaskRun, T]:
    found = {}
    for task, plan in plans.items():
        try:
            task.use_official_settings(benchmark_of(env := plan.find_env()))
            found[task] = convert(env, plan.options)
        except Exception as error:
            task.name_task_in(error)
            raise
    return found


def _lane_pool(
    model: ModelLike, plans: Mapping[TaskRun, TaskPlan], options: RunOptions, run: RunResources
) -> SlotPool:
    worker = SoleWorker(options, run.driver)
    envs: dict[TaskRun, EnvTarget] = _find_envs(
        plans, partial(env_target, driver=run.driver, worker=worker)
    )
    target, binders = model_target(model, options.replicas, run.driver), {}
    for task, plan in plans.items():
        task.options.use_default_seeds(envs[task].is_built_here)
        task.cleanup.push(envs[task].close)
        binders[task] = TaskBinder(target, plan.options, run, task.cleanup, task.name)
    run.cleanup.push(target.close, *(task.cleanup for task in plans), worker.close)
    return LanePool(lambda task: binders[task].connect(envs[task]))


def _worker_pool(
    model: ModelLike, plans: Mapping[TaskRun, TaskPlan], options: RunOptions, run: RunResources
) -> SlotPool:
    from rlmesh._runner.worker_pool import WorkerPool  # a local run never imports grpc

    envs = _find_envs(plans, lambda env, own: (builder_for_workers(env), own))
    for task in plans:
        task.options.use_default_seeds(True)
    return WorkerPool(model, envs, options, run)
