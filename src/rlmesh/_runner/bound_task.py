"""An env and a model once they are connected: their lanes, and reading the env by role."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rlmesh._data.contract import EnvContract
from rlmesh._data.frameworks import to_numpy
from rlmesh._episode.lane import Lane
from rlmesh._episode.ports import EnvPort, ModelPort
from rlmesh._episode.resources import TaskResources
from rlmesh._identity.provenance import Provenance
from rlmesh._identity.reader import ContentReader
from rlmesh._identity.tree import Content
from rlmesh._options import RunOptions, SessionOptions
from rlmesh._runner.resources import RunResources
from rlmesh._runtime.driver import Driver
from rlmesh._secrets import redact
from rlmesh._targets.envs import EnvFacts, EnvTarget
from rlmesh._targets.models import BoundModel, ModelTarget
from rlmesh._version import __version__
from rlmesh._watch.hooks import FrameSources, Render
from rlmesh.adapters import (
    EnvTags,
    Image,
    ObservationRoles,
    Reader,
    ReadItem,
    resolve_reader,
)

if TYPE_CHECKING:
    from rlmesh._watch.viewer import Viewer


class _BridgedReader(Reader):
    """Takes and gives values in the env's own framework."""

    def __init__(self, reader: Reader, pair: BoundTask) -> None:
        self.roles, self._reader, self._pair = reader.roles, reader, pair

    def __call__(self, observation: Any) -> dict[str, Any]:
        values: dict[str, Any] = self._pair.shown(self._reader(self._pair.taken(observation)))
        return values


class BoundTask:
    def __init__(
        self,
        contract: EnvContract,
        fitted: BoundModel,
        options: SessionOptions,
        resources: TaskResources,
        env: EnvFacts,
        driver: Driver,
    ) -> None:
        self.contract, self.fitted, self.resources = contract, fitted, resources
        self.framework, self.lanes_alike = env.framework, env.lanes_alike
        self.num_envs, self.chunked = contract.num_envs, fitted.chunked
        self.lanes: list[Lane] = []
        self.viewer: Viewer | None = None
        self._options, self._env, self._driver = options, env, driver
        self._readers: dict[ReadItem, Reader] = {}

    def add_lane(self, env: EnvPort, model: ModelPort, driver: Driver, task: str | None) -> Lane:
        self.lanes.append(lane := Lane(env, model, driver, self.resources.telemetry))
        if self.viewer is not None:
            lane.step_observer = self.viewer.step_observer(self, lane, task)
        return lane

    @property
    def horizon(self) -> int | None:
        return self.fitted.horizon if self.fitted.predicts_chunks() else None

    @property
    def quitting(self) -> bool:
        return self.viewer is not None and self.viewer.quitting

    def model_images(self) -> Mapping[str, Image]:
        return self.fitted.images()

    async def provenance(self) -> Provenance:
        env, model = await self._env.provenance(), await self.fitted.provenance()
        identity = {
            "model": model.identity,
            "env": {
                "id": self.contract.id,
                **env.identity,
                **(
                    {}
                    if self.contract.resets_lanes
                    else {"autoreset": self.contract.autoreset_mode}
                ),
                "spaces_digest": self.contract.spaces_digest(),
            },
            "adapter": self.fitted.describe_adapter(),
            "execution_horizon": self.fitted.horizon,
            "instruction": self._options.instruction,
        }
        driver = {"rlmesh": __version__}
        return Provenance(
            redact(identity), {"env": env.fingerprint, "model": model.fingerprint, "driver": driver}
        )

    async def contents(self, success_rule: object) -> dict[str, Content | None]:
        read_rule = ContentReader(lambda: {"function": success_rule})
        return {
            "model": await self.fitted.content(),
            "env": await self._env.content(),
            "success_rule": await self._driver.to_thread(read_rule)
            if callable(success_rule)
            else None,
        }

    def shown(self, value: Any) -> Any:
        """In the env's own framework."""
        return value if (framework := self.framework()) is None else framework.from_numpy(value)

    def taken(self, value: Any) -> Any:
        return value if self.framework() is None else to_numpy(value)

    def reader(self, *items: ReadItem) -> Reader:
        return _BridgedReader(resolve_reader(self.contract, *items), self)

    def read(self, observation: Any, item: ReadItem) -> Any:
        if item not in self._readers:
            self._readers[item] = resolve_reader(self.contract, item)
        reader = self._readers[item]
        return self.shown(reader(self.taken(observation)).get(reader.roles[0]))

    def observation_roles(self) -> ObservationRoles:
        tags = EnvTags.from_metadata(self.contract.metadata)
        return ObservationRoles() if tags is None else tags.observation_roles

    def frame_sources(self) -> FrameSources:
        roles, env = self.observation_roles().images, self.lanes[0].env
        if not self.contract.renders_rgb:
            return FrameSources(roles)
        label = "render()" if "render" in roles else "render"
        return FrameSources(roles, label, Render(env))


async def connect(
    env: EnvTarget,
    model: ModelTarget,
    options: SessionOptions,
    stage: RunResources,
    task: str | None = None,
) -> BoundTask:
    resources = TaskResources(lane_counter=stage.lane_counter)
    ports = await env.open(resources)
    if len(ports) > 1 and not isinstance(options, RunOptions):
        raise ValueError(
            f"the env reports num_envs={len(ports)}, but a session drives one; use run()"
        )
    fitted = await model.open(ports[0].contract, len(ports), options, resources)
    contract = ports[0].contract
    if contract.num_envs != len(ports):
        contract = dataclasses.replace(contract, num_envs=len(ports))
    pair = BoundTask(contract, fitted, options, resources, env, stage.driver)
    pair.viewer = stage.viewer
    for sides in zip(ports, fitted.ports, strict=False):
        pair.add_lane(*sides, stage.driver, task)
    return pair
