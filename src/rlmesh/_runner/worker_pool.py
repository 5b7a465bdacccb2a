"""The slots of a run on workers. Each worker serves one task's env at a time to this process."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import pickle
import time
from collections.abc import Mapping, Sequence

from rlmesh._data.contract import SUCCESS_RULE_KEY
from rlmesh._data.frameworks import Framework
from rlmesh._envs.builder import EnvBuilder
from rlmesh._envs.identity import builder_reader
from rlmesh._identity.provenance import Provenance
from rlmesh._identity.tree import Content
from rlmesh._models.core import is_local_model
from rlmesh._models.identity import code_digest
from rlmesh._options import RunOptions
from rlmesh._remote.client.env_client import EnvClient
from rlmesh._rlmesh import EnvironmentException
from rlmesh._runner.bound_task import BoundTask, TaskBinder
from rlmesh._runner.dispatcher import EpisodeDispatcher, Slot, SlotPool
from rlmesh._runner.resources import RunResources
from rlmesh._runner.task_run import TaskRun
from rlmesh._runtime.future import SingleFlight
from rlmesh._runtime.machine import available_memory, cores
from rlmesh._runtime.scheduler import Job, gather
from rlmesh._runtime.timers import Sleep
from rlmesh._targets.envs import EnvInfo
from rlmesh._targets.models import ModelLike, ModelTarget, ServedTarget, model_target
from rlmesh._targets.worker_port import WorkerPort, client_of
from rlmesh.launchers._protocol import LaunchRequest
from rlmesh.launchers._shipping.by_name import ByName
from rlmesh.launchers._supervisor import WorkerGroup, WorkerSupervisor

_MOST_AUTO = 256
# With workers="auto", doubling the workers must give this many times the steps a second.
_WORTHWHILE = 1.2
_POLL_SECONDS, _LEAST_SECONDS, _LEAST_STEPS = 0.05, 0.75, 10


class WorkerPool(SlotPool):
    """Starts workers through a launcher. They share the model, and move from task to task."""

    mixes_tasks = True

    def __init__(
        self,
        model: ModelLike,
        envs: Mapping[TaskRun, tuple[EnvBuilder | ByName, RunOptions]],
        options: RunOptions,
        run: RunResources,
    ) -> None:
        """This checks its arguments, and leaves its own closing in the run's cleanup stack."""
        self._envs, self._options, self._run = envs, options, run
        self._auto = options.workers == "auto"
        self.size = _MOST_AUTO if options.workers == "auto" else int(options.workers)
        """The most workers that it may start."""
        self._expected = cores() if self._auto else self.size
        launcher, self._unplaced = options.resolve_launcher(), model
        self._model: ModelTarget | None = None
        if not launcher.places_models:
            self._model = model_target(model, options.replicas, run.driver)
        elif not is_local_model(model):
            raise TypeError(
                "a launcher that places the model, as with model_resources, needs a Model or a "
                f"subclass, not {model!r}"
            )
        timeout, edition = options.request_timeout_seconds, options.workflow_edition
        self._workers = WorkerGroup(launcher, run.driver, timeout, edition)
        self.tasks: dict[TaskRun, _SharedTask] = {}
        self._slots: list[_WorkerSlot] = []
        own = [] if self._model is None else [self._model.close]
        run.cleanup.push(*own, *(task.cleanup for task in envs), self._close, self._workers.close)

    async def open_slots(self, tasks: Sequence[TaskRun]) -> Sequence[Slot]:
        await self._workers.open()
        model = self._model or await self._place_models()  # before envs take all the room
        requests = await self._workers.pack([builder for builder, _ in self._envs.values()])
        self.size = min(self.size, sum(max(task.unplayed, 1) for task in tasks))
        for (task, (builder, options)), request in zip(self._envs.items(), requests, strict=True):
            binder = TaskBinder(model, options, self._run, task.cleanup, task.name)
            self.tasks[task] = _SharedTask(binder, builder, request, self.size)
        return [self._new_slot() for _ in range(1 if self._auto else self.size)]

    async def _place_models(self) -> ModelTarget:
        """Have a worker serve each of the model's replicas."""
        (request,), count = await self._workers.pack([self._unplaced]), self._options.replicas
        supervisors = [self._workers.add("model", count) for _ in range(count)]
        await gather(supervisor.serve(request) for supervisor in supervisors)
        # The model's code goes to them by value, so has no file there to take a digest of.
        identity = {"source_digest": code_digest(self._unplaced)}
        return ServedTarget([supervisor.location for supervisor in supervisors], identity)

    def _new_slot(self) -> _WorkerSlot:
        self._slots.append(_WorkerSlot(self, self._workers.add("env", self._expected)))
        return self._slots[-1]

    def free_model_port(self) -> int:
        taken = {slot.model_port for slot in self._slots}
        return next(number for number in itertools.count() if number not in taken)

    def manager(self, dispatcher: EpisodeDispatcher) -> Job | None:
        return self._grow(dispatcher) if self._auto else None

    async def _grow(self, dispatcher: EpisodeDispatcher) -> None:
        """Double the workers for as long as that pays."""
        at_first, count = available_memory(), 1
        best = await self._steps_per_second(dispatcher)
        # As many again would take at most what has been taken so far, and must leave as much free.
        while count < self.size and not available_memory() < 2 * (at_first - available_memory()):
            added = [self._new_slot() for _ in range(min(count, self.size - count))]
            for slot in added:
                dispatcher.add(slot)
            rate = await self._steps_per_second(dispatcher)
            if rate < best * _WORTHWHILE ** (len(added) / count):
                for slot in added:
                    slot.dismissed = True
                return
            best, count = rate, count + len(added)

    async def _steps_per_second(self, dispatcher: EpisodeDispatcher) -> float:
        def steps() -> int:
            telemetries = (task.resources.telemetry for task in self.tasks.values())
            return sum(telemetry.series("env.step").count for telemetry in telemetries)

        while not all(slot.ready for slot in dispatcher.slots):
            await Sleep(_POLL_SECONDS)
        began, before = time.monotonic(), steps()
        await Sleep(_LEAST_SECONDS)
        while steps() - before < _LEAST_STEPS * len(dispatcher.slots):
            await Sleep(_POLL_SECONDS)
        return (steps() - before) / (time.monotonic() - began)

    async def _close(self) -> None:
        try:
            if not self._run.driver.has_cleanup_deadline:
                await gather(slot.leave_task() for slot in self._slots)
        finally:
            while self._slots:
                if (client := self._slots.pop().client) is not None:
                    client.connection.disconnect()
            while self.tasks:  # each is in a reference cycle, which would keep the model alive
                self.tasks.popitem()[1].bound = None


class _SharedTask(EnvInfo):
    """What the workers on one task share. The first of them to connect binds the model."""

    def __init__(
        self, binder: TaskBinder, builder: EnvBuilder | ByName, request: LaunchRequest, lanes: int
    ) -> None:
        self.request, self.resources = request, binder.run.for_task(binder.cleanup)
        self.bound: BoundTask | None = None
        self._binder, self._lanes, self._binding = binder, lanes, SingleFlight()
        self._renderers: set[str] = set()
        # Of an env in another interpreter, this process knows only what a worker tells it.
        self._builder = builder if isinstance(builder, EnvBuilder) else None
        self._read_content = builder_reader(self._builder) if self._builder else None

    async def bind(self, client: EnvClient, rule: bytes | None) -> BoundTask:
        """`rule` is the env's success rule, pickled, if that is a function."""
        if self.bound is None:
            await self._binding.run(functools.partial(self._bind, client, rule))
        assert self.bound is not None
        if changed := self._contract.differences(client.contract):
            raise ValueError(f"workers must be alike, but one's env has another {changed[0]}")
        if self._lanes > 1 and client.contract.frames:
            await self._note_renderer(client)
        return self.bound

    async def _note_renderer(self, client: EnvClient) -> None:
        """Each worker chooses its own, and the fingerprint can name only one."""
        renderer = (await client.connection.provenance()).fingerprint.get("renderer") or {}
        self._renderers.add(" on ".join(map(str, renderer.values())))
        if len(found := sorted(self._renderers - {""})) > 1:
            self.resources.advisories.warn(
                f"workers have different renderers ({'; '.join(found)}), so an episode's frames "
                "may depend on which of them plays it",
                once="renderers",
            )

    async def _bind(self, client: EnvClient, rule: bytes | None) -> None:
        self._contract = client.contract
        self._framework = Framework.of(self._builder.framework if self._builder else None)
        bound = await self._binder.bind(self, client.contract, self._lanes, self.resources)
        if rule:
            metadata = bound.contract.metadata | {SUCCESS_RULE_KEY: pickle.loads(rule)}
            bound.contract = dataclasses.replace(bound.contract, metadata=metadata)
        self.bound = bound

    def framework(self) -> Framework | None:
        return self._framework

    def _clients(self) -> list[EnvClient]:
        ports = [lane.env for lane in self.bound.lanes] if self.bound else []
        return [port.client for port in ports if isinstance(port, WorkerPort)]

    async def provenance(self) -> Provenance:
        return await self._clients()[0].connection.provenance()

    async def content(self) -> Content | None:
        if self._read_content is not None:
            return await self._binder.run.driver.to_thread(self._read_content)
        alive = next((client for client in self._clients() if client.connection.alive), None)
        return await alive.connection.content() if alive else None


class _WorkerSlot(Slot):
    """One worker. To take up a task, it has its process build that task's env, and connects."""

    def __init__(self, pool: WorkerPool, supervisor: WorkerSupervisor) -> None:
        super().__init__()
        self.client: EnvClient | None = None
        self.model_port: int | None = None
        """Which of the model's ports it uses, on every task. There may be too few to go round."""
        self._pool, self._supervisor = pool, supervisor
        self._bound: BoundTask | None = None

    async def prepare(self, task: TaskRun) -> bool:
        shared, supervisor = self._pool.tasks[task], self._supervisor
        if self._bound is None or self._bound is not shared.bound or not task.started:
            await self.leave_task()
            result = await supervisor.serve(shared.request)
            self.client = client = client_of(supervisor)
            await client.connect(wait=False)
            if client.contract.num_envs > 1:
                raise EnvironmentException(
                    "a worker plays one env, but the factory made a vector env"
                )
            await client.begin_session(shared.resources)
            bound = await shared.bind(client, result.rule)
            if self.model_port is None:
                self.model_port = self._pool.free_model_port()
            # For each episode that the model can follow, the env of another can be reset meanwhile.
            useful = bound.model.max_episodes * (2 if client.contract.is_repeatable else 1)
            if self.model_port >= min(len(bound.model.ports), useful):
                return False
            self.lane = bound.add_lane(WorkerPort(client, supervisor), self.model_port)
            self._bound = bound
            await task.start(bound, self.lane)
        return await super().prepare(task)

    async def leave_task(self) -> None:
        bound, lane, self._bound, self.lane = self._bound, self.lane, None, None
        if bound is not None and lane is not None:
            bound.lanes.remove(lane)
        if (client := self.client) is not None:
            if client.connection.lost:
                self._supervisor.mark_unhealthy()
            await client.close()
            self.client = None

    async def leave(self) -> None:
        self.model_port = None
        await self.leave_task()
        self._supervisor.stop()
