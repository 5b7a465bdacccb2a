"""The workers of a run: each plays one task's env at a time, and all share the model."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import pickle
from collections.abc import Mapping
from typing import Any

from rlmesh._api.env_identity import recipe_reader
from rlmesh._api.model_targets import ModelTarget
from rlmesh._api.orders import orders_for
from rlmesh._api.pair import Pair
from rlmesh._api.placement import Launcher, Placement, end_all
from rlmesh._api.recipe import Recipe
from rlmesh._api.stage import Stage
from rlmesh._content.tree import Content
from rlmesh._contract import SUCCESS_RULE_KEY
from rlmesh._frameworks import Framework
from rlmesh._provenance import Provenance
from rlmesh._remote.env_client import EnvClient
from rlmesh._remote.env_ports import ServedLane
from rlmesh._rlmesh import LostConnectionError, add_note
from rlmesh._run.evaluation import Evaluation
from rlmesh._run.growth import MOST_AUTO, grow
from rlmesh._run.joint import Joint
from rlmesh._run.options import RunOptions
from rlmesh._run.ports import Surroundings
from rlmesh._run.scheduler import together
from rlmesh._run.shift import Shift, Station


class _Task:
    """What the workers on one task share."""

    lanes_alike = True

    def __init__(self, pool: Pool, evaluation: Evaluation, recipe: Recipe, order: Any) -> None:
        self.order, self.around = order, Surroundings(crowd=pool.crowd)
        self.pair: Pair | None = None
        self._read_content = recipe_reader(recipe)
        self._pool, self._evaluation, self._recipe = pool, evaluation, recipe
        self._fitting = Joint()

    async def pair_with(self, client: EnvClient, rule: bytes | None) -> Pair:
        if self.pair is None:
            await self._fitting.do(functools.partial(self._fit, client, rule))
        assert self.pair is not None
        if changed := self._contract.differences(client.contract):
            raise ValueError(f"workers must be alike, but one's env has another {changed[0]}")
        return self.pair

    async def _fit(self, client: EnvClient, rule: bytes | None) -> None:
        pool, options, contract = self._pool, self._evaluation.options, client.contract
        assert isinstance(options, RunOptions)
        fitted = await pool.model.open(contract, pool.size, options, self.around)
        self._evaluation.releases += fitted.releases
        own = {SUCCESS_RULE_KEY: pickle.loads(rule)} if rule else {}
        shown = dataclasses.replace(contract, metadata=contract.metadata | own, num_envs=pool.size)
        self._contract, self._framework = contract, Framework.of(self._recipe.framework)
        self.pair = Pair(shown, fitted, options, self.around, self, pool.driver)
        self.pair.viewer = pool.viewer

    def framework(self) -> Framework | None:
        return self._framework

    async def provenance(self) -> Provenance:
        assert self.pair is not None
        env = self.pair.lanes[0].env
        assert isinstance(env, _WorkerLane)
        return await env.client.dialer.provenance()

    async def content(self) -> Content:
        return await self._pool.driver.aside(self._read_content)


class _WorkerLane(ServedLane):
    def __init__(self, client: EnvClient, placement: Placement) -> None:
        super().__init__(client)
        self.client, self._placement = client, placement

    async def explain(self, error: Exception) -> None:
        if self.client.dialer.lost:
            self._placement.condemn()
            if isinstance(error, LostConnectionError) and (
                news := await self._placement.obituary()
            ):
                add_note(error, news)


class _Worker(Station):
    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self.placement = Placement(pool.launcher, "env", pool.options)
        self.client: EnvClient | None = None
        self._pool = pool
        self.seat: int | None = None
        """Which of the model's ports it has, on every task. There may be too few to go round."""
        self._pair: Pair | None = None

    async def prepare(self, evaluation: Evaluation) -> bool:
        pool, placement, task = self._pool, self.placement, self._pool.tasks[evaluation]
        if self._pair is None or self._pair is not task.pair or not evaluation.met:
            await self.leave_task()
            address = await placement.serve(task.order)
            self.client = client = EnvClient(address, placement.dialling())
            await client.connect(wait=False)
            await client.attend(task.around)
            pair = await task.pair_with(client, placement.receipt.rule)
            if self.seat is None:
                self.seat = pool.free_seat()
            if self.seat >= min(len(pair.fitted.ports), pair.fitted.max_episodes):
                return False
            client.dialer.relocate = placement.relocate
            env, model = _WorkerLane(client, placement), pair.fitted.ports[self.seat]
            self.lane, self._pair = pair.add_lane(env, model, pool.driver, evaluation.name), pair
            await evaluation.meet(pair, self.lane)
        return await super().prepare(evaluation)

    async def leave_task(self) -> None:
        pair, lane, self._pair, self.lane = self._pair, self.lane, None, None
        if pair is not None and lane is not None:
            pair.lanes.remove(lane)
        if (client := self.client) is not None:
            if client.dialer.lost:
                self.placement.condemn()
            await client.close()
            self.client = None

    async def leave(self) -> None:
        self.seat = None
        await self.leave_task()
        self.placement.dismiss()


class Pool:
    def __init__(
        self, launcher: Launcher, model: ModelTarget, options: RunOptions, stage: Stage
    ) -> None:
        self.launcher, self.model, self.options = launcher, model, options
        self.crowd, self.driver, self.viewer = stage.crowd, stage.driver, stage.viewer
        self.size = MOST_AUTO if options.workers == "auto" else int(options.workers)
        self.tasks: dict[Evaluation, _Task] = {}
        self._workers: list[_Worker] = []

    def free_seat(self) -> int:
        taken = {worker.seat for worker in self._workers}
        return next(seat for seat in itertools.count() if seat not in taken)

    def _hire(self) -> _Worker:
        self._workers.append(_Worker(self))
        return self._workers[-1]

    async def play(self, recipes: Mapping[Evaluation, Recipe]) -> None:
        orders = await self.driver.aside(
            orders_for, list(recipes.values()), self.launcher.shares_files
        )
        for (evaluation, recipe), order in zip(recipes.items(), orders, strict=True):
            self.tasks[evaluation] = _Task(self, evaluation, recipe, order)
        self.size = min(self.size, sum(max(one.unplayed, 1) for one in recipes))
        shift = Shift(list(recipes), self.crowd, self.driver)
        if self.options.workers != "auto":
            await shift.run([self._hire() for _ in range(self.size)])
            return
        series = [task.around.telemetry.series("env.step") for task in self.tasks.values()]
        manager = grow(shift, self._hire, lambda: sum(one.count for one in series), self.size)
        await shift.run([self._hire()], manager)

    async def close(self) -> None:
        try:
            if not self.driver.hurried:
                await together(worker.leave_task() for worker in self._workers)
        finally:
            for worker in self._workers:
                if worker.client is not None:
                    worker.client.dialer.hang_up()
            workers, self._workers = self._workers, []
            while self.tasks:  # each holds us, and so the model
                self.tasks.popitem()[1].pair = None
            await end_all([worker.placement for worker in workers], self.driver)
