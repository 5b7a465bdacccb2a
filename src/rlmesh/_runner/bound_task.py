"""An env and a model once they are connected: their lanes, and reading the env by role."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlmesh._data.contract import BENCHMARK_KEY, EnvContract
from rlmesh._data.frameworks import to_numpy
from rlmesh._data.values import Observation
from rlmesh._envs.success import SuccessRule
from rlmesh._episode.lane import Lane
from rlmesh._episode.ports import EnvPort
from rlmesh._episode.resources import TaskResources
from rlmesh._identity.provenance import ContentReader, Provenance
from rlmesh._identity.tree import Content
from rlmesh._options import RunOptions, SessionOptions
from rlmesh._runner.resources import RunResources
from rlmesh._runtime.cleanup import CleanupStack
from rlmesh._secrets import redact
from rlmesh._targets.envs import EnvInfo, EnvTarget
from rlmesh._targets.models import BoundModel, ModelTarget
from rlmesh._version import __version__
from rlmesh._watch.hooks import FrameSources, Render
from rlmesh.adapters import EnvTags, Image, ObservationRoles, Reader, ReadItem, resolve_reader


@dataclass(frozen=True, slots=True)
class TaskBinder:
    """All that it takes to bind the model to one task's env, wherever that env is."""

    model: ModelTarget
    options: SessionOptions
    run: RunResources
    cleanup: CleanupStack
    """That of the task or the session, which closes whatever the binding opens."""
    name: str | None = None

    async def connect(self, env: EnvTarget) -> BoundTask:
        """Open an env in this process or on a server, and make a lane for each of its own."""
        resources = self.run.for_task(self.cleanup)
        ports = await env.open(resources)
        if len(ports) > 1 and not isinstance(self.options, RunOptions):
            raise ValueError(
                f"the env reports num_envs={len(ports)}, but a session drives one; use run()"
            )
        task = await self.bind(env, ports[0].contract, len(ports), resources)
        for index, port in enumerate(ports):
            task.add_lane(port, index)
        return task

    async def bind(
        self, env: EnvInfo, contract: EnvContract, lanes: int, resources: TaskResources
    ) -> BoundTask:
        """Set the model up for that many lanes of an open env. The caller then adds the lanes."""
        model = await self.model.bind(contract, lanes, self.options, resources)
        if contract.num_envs != lanes:
            contract = dataclasses.replace(contract, num_envs=lanes)
        return BoundTask(self, env, contract, model, resources)


class BoundTask:
    """One task's env and the model, connected. A run's hooks get it as their context."""

    def __init__(
        self,
        binder: TaskBinder,
        env: EnvInfo,
        contract: EnvContract,
        model: BoundModel,
        resources: TaskResources,
    ) -> None:
        self.env, self.contract, self.model, self.resources = env, contract, model, resources
        self.lanes: list[Lane] = []
        self._binder, self._driver = binder, binder.run.driver
        self._readers: dict[ReadItem, Reader] = {}

    def add_lane(self, env: EnvPort, model_port: int) -> Lane:
        """Join an env's port to the model's port of that number."""
        lane = Lane(env, self.model.ports[model_port], self._driver, self.resources.telemetry)
        if (viewer := self._binder.run.viewer) is not None:
            lane.step_observer = viewer.step_observer(self, lane, self._binder.name)
        self.lanes.append(lane)
        return lane

    @property
    def num_envs(self) -> int:
        return self.contract.num_envs

    @property
    def horizon(self) -> int | None:
        """How many actions of each chunk are played, if the model predicts chunks."""
        return self.model.horizon if self.model.predicts_chunks() else None

    async def provenance(self) -> Provenance:
        """What both sides are. From now on, a server that comes back as another is refused."""
        env, model = await self.env.provenance(), await self.model.provenance()
        contract = self.contract
        autoreset = {} if contract.resets_lanes else {"autoreset": contract.autoreset_mode}
        identity = {
            "model": model.identity,
            "env": {
                "id": contract.id,
                **env.identity,
                **autoreset,
                "spaces_digest": contract.spaces_digest(),
            },
            "adapter": self.model.describe_adapter(),
            "execution_horizon": self.model.horizon,
            "instruction": self._binder.options.instruction,
        }
        driver = {"rlmesh": __version__}
        fingerprint = {"env": env.fingerprint, "model": model.fingerprint, "driver": driver}
        if benchmark := contract.metadata.get(BENCHMARK_KEY):
            fingerprint["benchmark"] = benchmark
        return Provenance(redact(identity), fingerprint)

    async def contents(self, rule: SuccessRule | None) -> dict[str, Content | None]:
        """The digests of "model", "env" and "success_rule" as they are now, where known."""
        read_rule = ContentReader(lambda: {"function": rule})
        return {
            "model": await self.model.content(),
            "env": await self.env.content(),
            "success_rule": await self._driver.to_thread(read_rule) if callable(rule) else None,
        }

    def to_env_framework(self, value: object) -> Any:
        """NumPy arrays as the tensors that the env's user expects, if it has a framework."""
        return value if (framework := self.env.framework()) is None else framework.from_numpy(value)

    def from_env_framework(self, value: object) -> Any:
        return value if self.env.framework() is None else to_numpy(value)

    def reader(self, *items: ReadItem) -> Reader:
        return _FrameworkReader(resolve_reader(self.contract, *items), self)

    def read(self, observation: Observation, item: ReadItem) -> Any:
        """One role of an observation as the env has it, or one input leaf as it declares."""
        if item not in self._readers:
            self._readers[item] = resolve_reader(self.contract, item)
        reader = self._readers[item]
        values = reader(self.from_env_framework(observation))
        return self.to_env_framework(values.get(reader.roles[0]))

    def observation_roles(self) -> ObservationRoles:
        tags = EnvTags.from_metadata(self.contract.metadata)
        return ObservationRoles() if tags is None else tags.observation_roles

    def frame_sources(self) -> FrameSources:
        roles, env = self.observation_roles().images, self.lanes[0].env
        if not self.contract.renders_rgb:
            return FrameSources(roles)
        label = "render()" if "render" in roles else "render"
        return FrameSources(roles, label, Render(env))

    def model_images(self) -> Mapping[str, Image]:
        """The model's image inputs, by name."""
        return self.model.images()


class _FrameworkReader(Reader):
    """A Reader that takes and gives values in the env's own framework."""

    def __init__(self, reader: Reader, task: BoundTask) -> None:
        self.roles, self._reader, self._task = reader.roles, reader, task

    def __call__(self, observation: Observation) -> dict[str, Any]:
        values = self._reader(self._task.from_env_framework(observation))
        converted: dict[str, Any] = self._task.to_env_framework(values)
        return converted
