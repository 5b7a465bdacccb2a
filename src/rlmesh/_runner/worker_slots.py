"""The workers of a run: each plays one task's env at a time, and all share the model."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import pickle
from collections.abc import Mapping
from typing import Any

from rlmesh._data.contract import SUCCESS_RULE_KEY
from rlmesh._data.frameworks import Framework
from rlmesh._envs.builder import EnvBuilder
from rlmesh._envs.identity import builder_reader
from rlmesh._episode.resources import TaskResources
from rlmesh._identity.provenance import Provenance
from rlmesh._identity.tree import Content
from rlmesh._options import RunOptions
from rlmesh._remote.client.env_client import EnvClient
from rlmesh._remote.client.env_ports import ServedLane
from rlmesh._rlmesh import LostConnectionError, add_note
from rlmesh._runner.bound_task import BoundTask
from rlmesh._runner.dispatcher import EpisodeDispatcher, Slot
from rlmesh._runner.growth import MOST_AUTO, grow
from rlmesh._runner.resources import RunResources
from rlmesh._runner.task_run import TaskRun
from rlmesh._runtime.future import SingleFlight
from rlmesh._runtime.scheduler import gather
from rlmesh._targets.models import ModelTarget
from rlmesh.launchers._protocol import Launcher
from rlmesh.launchers._supervisor import WorkerSupervisor, end_all, orders_for


class _Task:
    """What the workers on one task share."""

    lanes_alike = True

    def __init__(self, pool: Pool, evaluation: TaskRun, builder: EnvBuilder, order: Any) -> None:
        self.order, self.resources = order, TaskResources(lane_counter=pool.lane_counter)
        self.pair: BoundTask | None = None
        self._read_content = builder_reader(builder)
        self._pool, self._evaluation, self._builder = pool, evaluation, builder
        self._fitting = SingleFlight()

    async def pair_with(self, client: EnvClient, rule: bytes | None) -> BoundTask:
        if self.pair is None:
            await self._fitting.run(functools.partial(self._fit, client, rule))
        assert self.pair is not None
        if changed := self._contract.differences(client.contract):
            raise ValueError(f"workers must be alike, but one's env has another {changed[0]}")
        return self.pair

    async def _fit(self, client: EnvClient, rule: bytes | None) -> None:
        pool, options, contract = self._pool, self._evaluation.options, client.contract
        assert isinstance(options, RunOptions)
        fitted = await pool.model.open(contract, pool.size, options, self.resources)
        self._evaluation.releases += fitted.releases
        own = {SUCCESS_RULE_KEY: pickle.loads(rule)} if rule else {}
        shown = dataclasses.replace(contract, metadata=contract.metadata | own, num_envs=pool.size)
        self._contract, self._framework = contract, Framework.of(self._builder.framework)
        self.pair = BoundTask(shown, fitted, options, self.resources, self, pool.driver)
        self.pair.viewer = pool.viewer

    def framework(self) -> Framework | None:
        return self._framework

    async def provenance(self) -> Provenance:
        assert self.pair is not None
        env = self.pair.lanes[0].env
        assert isinstance(env, _WorkerLane)
        return await env.client.connection.provenance()

    async def content(self) -> Content:
        return await self._pool.driver.to_thread(self._read_content)


class _WorkerLane(ServedLane):
    def __init__(self, client: EnvClient, placement: WorkerSupervisor) -> None:
        super().__init__(client)
        self.client, self._placement = client, placement

    async def explain(self, error: Exception) -> None:
        if self.client.connection.lost:
            self._placement.condemn()
            if isinstance(error, LostConnectionError) and (
                news := await self._placement.exit_reason()
            ):
                add_note(error, news)


class _Worker(Slot):
    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self.placement = WorkerSupervisor(pool.launcher, "env", pool.options)
        self.client: EnvClient | None = None
        self._pool = pool
        self.seat: int | None = None
        """Which of the model's ports it has, on every task. There may be too few to go round."""
        self._pair: BoundTask | None = None

    async def prepare(self, evaluation: TaskRun) -> bool:
        pool, placement, task = self._pool, self.placement, self._pool.tasks[evaluation]
        if self._pair is None or self._pair is not task.pair or not evaluation.met:
            await self.leave_task()
            address = await placement.serve(task.order)
            self.client = client = EnvClient(address, placement.connect_options())
            await client.connect(wait=False)
            await client.begin_session(task.resources)
            pair = await task.pair_with(client, placement.receipt.rule)
            if self.seat is None:
                self.seat = pool.free_seat()
            if self.seat >= min(len(pair.fitted.ports), pair.fitted.max_episodes):
                return False
            client.connection.relocate = placement.relocate
            env, model = _WorkerLane(client, placement), pair.fitted.ports[self.seat]
            self.lane, self._pair = pair.add_lane(env, model, pool.driver, evaluation.name), pair
            await evaluation.meet(pair, self.lane)
        return await super().prepare(evaluation)

    async def leave_task(self) -> None:
        pair, lane, self._pair, self.lane = self._pair, self.lane, None, None
        if pair is not None and lane is not None:
            pair.lanes.remove(lane)
        if (client := self.client) is not None:
            if client.connection.lost:
                self.placement.condemn()
            await client.close()
            self.client = None

    async def leave(self) -> None:
        self.seat = None
        await self.leave_task()
        self.placement.dismiss()


class Pool:
    def __init__(
        self, launcher: Launcher, model: ModelTarget, options: RunOptions, stage: RunResources
    ) -> None:
        self.launcher, self.model, self.options = launcher, model, options
        self.lane_counter, self.driver, self.viewer = stage.lane_counter, stage.driver, stage.viewer
        self.size = MOST_AUTO if options.workers == "auto" else int(options.workers)
        self.tasks: dict[TaskRun, _Task] = {}
        self._workers: list[_Worker] = []

    def free_seat(self) -> int:
        taken = {worker.seat for worker in self._workers}
        return next(seat for seat in itertools.count() if seat not in taken)

    def _hire(self) -> _Worker:
        self._workers.append(_Worker(self))
        return self._workers[-1]

    async def play(self, builders: Mapping[TaskRun, EnvBuilder]) -> None:
        orders = await self.driver.to_thread(
            orders_for, list(builders.values()), self.launcher.shares_files
        )
        for (evaluation, builder), order in zip(builders.items(), orders, strict=True):
            self.tasks[evaluation] = _Task(self, evaluation, builder, order)
        self.size = min(self.size, sum(max(one.unplayed, 1) for one in builders))
        shift = EpisodeDispatcher(list(builders), self.lane_counter, self.driver)
        if self.options.workers != "auto":
            await shift.run([self._hire() for _ in range(self.size)])
            return
        series = [task.resources.telemetry.series("env.step") for task in self.tasks.values()]
        manager = grow(shift, self._hire, lambda: sum(one.count for one in series), self.size)
        await shift.run([self._hire()], manager)

    async def close(self) -> None:
        try:
            if not self.driver.has_cleanup_deadline:
                await gather(worker.leave_task() for worker in self._workers)
        finally:
            for worker in self._workers:
                if worker.client is not None:
                    worker.client.connection.disconnect()
            workers, self._workers = self._workers, []
            while self.tasks:  # each holds us, and so the model
                self.tasks.popitem()[1].pair = None
            await end_all([worker.placement for worker in workers], self.driver)
