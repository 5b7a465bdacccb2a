"""A whole `run` or `run_suite`: it builds what it needs, plays every task, and closes it all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from rlmesh._identity.tree import ContentTracker
from rlmesh._models.core import is_local_model
from rlmesh._options import Ray, RunOptions
from rlmesh._runner.bound_task import connect
from rlmesh._runner.dispatcher import conduct, play_on
from rlmesh._runner.resources import RunResources
from rlmesh._runner.task_run import TaskRun
from rlmesh._runtime.driver import Cleanup, Driver
from rlmesh._runtime.machine import cores
from rlmesh._targets.envs import EnvTarget, builder_for_workers, env_target, is_built_here
from rlmesh._targets.lookup import is_address
from rlmesh._targets.models import ModelTarget, model_target

if TYPE_CHECKING:
    from rlmesh.launchers._protocol import Launcher

R = TypeVar("R")


class Runner:
    def __init__(
        self,
        model: Any,
        tasks: Mapping[Any, tuple[Callable[[], Any], RunOptions]],
        options: RunOptions,
    ) -> None:
        """Each task has a function that finds its env, and its own options.

        The task of a plain run is named None.
        """
        self.driver = driver = Driver(options.cancel)
        self._stage = stage = RunResources(options, driver)
        self._releases: list[Cleanup] = []
        hooks, content = stage.hooks_for([own for _, own in tasks.values()]), ContentTracker()
        self.evaluations = [
            TaskRun(own, heard, driver, name=name, model_content=content)
            for (name, (_, own)), heard in zip(tasks.items(), hooks, strict=True)
        ]
        envs = dict(zip(self.evaluations, tasks.values(), strict=True))
        self._set_up = partial(self._find_targets, model, envs, options)

    def _find_targets(
        self,
        model: Any,
        tasks: Mapping[TaskRun, tuple[Callable[[], Any], RunOptions]],
        options: RunOptions,
    ) -> Cleanup:
        """Returns what plays the run. This is a part of the run, so hooks hear if it fails."""
        self._model: ModelTarget
        self._given, self._envs, self._recipes = {}, {}, {}
        for evaluation, (find_env, own) in tasks.items():
            try:
                self._given[evaluation] = env = find_env()
                if options.uses_workers:
                    self._recipes[evaluation] = builder_for_workers(env)
                else:
                    self._envs[evaluation] = env_target(env, own, self.driver)
            except Exception as error:
                evaluation.name_task_in(error)
                raise
            own.use_default_seeds(options.uses_workers or is_built_here(self._envs[evaluation]))
        if options.uses_workers:
            self._use_workers(model, options)
            return self._play_on_workers
        self._model = model_target(model, options.replicas, self.driver)
        self._releases += [self._model.close, *(env.close for env in self._envs.values())]
        return self._play_here

    def _use_workers(self, model: Any, options: RunOptions) -> None:
        from rlmesh._runner.worker_models import PlacedModels
        from rlmesh._runner.worker_slots import Pool  # a local run never imports grpc

        self._launcher = launcher = _launcher_for(options)
        if isinstance(options.launcher, Ray) and options.launcher.model_resources is not None:
            if not is_local_model(model):
                raise TypeError(f"model_resources is for a Model or a subclass, not {model!r}")
            self._model = PlacedModels(model, launcher, options, self.driver)
        else:
            self._model = model_target(model, options.replicas, self.driver)
        self._pool = Pool(launcher, self._model, options, self._stage)
        self._releases += [self._model.close, self._pool.close, self._close_launcher]

    async def _close_launcher(self) -> None:
        await self.driver.to_thread(self._launcher.close)

    async def _play_on_workers(self) -> None:
        await self.driver.to_thread(self._launcher.open)
        if place := getattr(self._model, "place", None):
            await place()
        await self._pool.play(self._recipes)

    async def _play_here(self) -> None:
        """One task after another. A suite first looks at each saved task, as workers would."""
        unchecked = [one for one in self.evaluations if one.unchecked]
        for evaluation in unchecked if len(self.evaluations) > 1 else ():
            await self._visit(evaluation, plays=False)
        for evaluation in self.evaluations:
            viewer = self._stage.viewer
            if not (evaluation.finished or (viewer and viewer.quitting)):
                await self._visit(evaluation, plays=True)

    async def _visit(self, evaluation: TaskRun, *, plays: bool) -> None:
        env: EnvTarget = self._envs[evaluation]
        options = evaluation.options
        assert isinstance(options, RunOptions)
        try:
            if (pair := evaluation.pair) is None:
                pair = await connect(env, self._model, options, self._stage, evaluation.name)
                evaluation.releases += pair.fitted.releases
            await evaluation.meet(pair, pair.lanes[0])
        except Exception as error:
            evaluation.name_task_in(error)
            raise
        if plays:
            await play_on(evaluation, pair, self.driver)
        if evaluation.finished and not (plays and evaluation is self.evaluations[-1]):
            await evaluation.wrap_up()
            self._releases.remove(env.close)
            await env.close()
        elif not (plays or options.close_env) and is_address(address := self._given[evaluation]):
            await env.close()  # the next task may be on the same server, which takes one client
            self._envs[evaluation], evaluation.pair = (
                env_target(address, options, self.driver),
                None,
            )
            self._releases[self._releases.index(env.close)] = self._envs[evaluation].close

    async def run(self, outcome: Callable[[], R], opening: Cleanup | None = None) -> R:
        async def play() -> None:
            if self.driver.stopped:
                self.driver.raise_stop()
            play_all = self._set_up()
            if opening is not None:
                await opening()
            for evaluation in self.evaluations:
                await evaluation.open()
            try:
                await play_all()
            finally:
                await self._stage.close_viewer()  # first, so that hooks can print their summaries

        try:
            return await conduct(self.evaluations, play, self._releases, outcome, self.driver)
        finally:  # or a model that was built here would keep its memory until the next collection
            del self._set_up, self._releases

    def at_the_end(self, step: Cleanup) -> None:
        self._releases.append(step)


def _launcher_for(options: RunOptions) -> Launcher:
    if isinstance(options.launcher, Ray):
        from rlmesh.launchers._ray import RayLauncher

        return RayLauncher(options.launcher)
    from rlmesh.launchers._local import LocalLauncher

    return LocalLauncher(cores() if options.workers == "auto" else int(options.workers))
