"""An env and a model once they are connected: their lane, and reading the env by role."""

from __future__ import annotations

from typing import Any

from rlmesh._run.driver import Driver
from rlmesh._run.hooks import FrameSources
from rlmesh._run.lane import Lane
from rlmesh.adapters import (
    EnvTags,
    ObservationRoles,
    Reader,
    ReadItem,
    resolve_reader,
)
from rlmesh.results.advisories import Advisories
from rlmesh.results.telemetry import Telemetry


class Pair:
    def __init__(
        self, lane: Lane, telemetry: Telemetry, advisories: Advisories, *, chunked: bool
    ) -> None:
        self.lane, self.chunked = lane, chunked
        self.telemetry, self.advisories = telemetry, advisories
        self.contract = lane.env.contract
        self._readers: dict[ReadItem, Reader] = {}

    def reader(self, *items: ReadItem) -> Reader:
        return resolve_reader(self.contract, *items)

    def read(self, observation: Any, item: ReadItem) -> Any:
        if item not in self._readers:
            self._readers[item] = self.reader(item)
        reader = self._readers[item]
        return reader(observation).get(reader.roles[0])

    def observation_roles(self) -> ObservationRoles:
        tags = EnvTags.from_metadata(self.contract.metadata)
        return ObservationRoles() if tags is None else tags.observation_roles

    def frame_sources(self) -> FrameSources:
        roles, env = self.observation_roles().images, self.lane.env
        if "rgb" not in (self.contract.render_mode or ""):
            return FrameSources(roles)
        # On a driver of its own, because hooks call this while the session's is busy.
        label = "render()" if "render" in roles else "render"
        return FrameSources(roles, label, lambda: Driver().run(env.render()))
