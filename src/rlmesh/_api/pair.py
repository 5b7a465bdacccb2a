"""An env and a model once they are connected: their lanes, and reading the env by role."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rlmesh._frameworks import Framework, to_numpy
from rlmesh._run.driver import Driver
from rlmesh._run.hooks import FrameSources
from rlmesh._run.lane import Lane
from rlmesh._run.ports import Surroundings
from rlmesh.adapters import (
    EnvTags,
    ObservationRoles,
    Reader,
    ReadItem,
    resolve_reader,
)


class _BridgedReader(Reader):
    """Takes and gives values in the env's own framework."""

    def __init__(self, reader: Reader, pair: Pair) -> None:
        self.roles, self._reader, self._pair = reader.roles, reader, pair

    def __call__(self, observation: Any) -> dict[str, Any]:
        values: dict[str, Any] = self._pair.shown(self._reader(self._pair.taken(observation)))
        return values


class Pair:
    def __init__(
        self,
        lanes: list[Lane],
        around: Surroundings,
        framework: Callable[[], Framework | None],
        *,
        chunked: bool,
    ) -> None:
        self.lanes, self.around, self.framework, self.chunked = lanes, around, framework, chunked
        self.lane, self.contract = lanes[0], lanes[0].env.contract
        self._readers: dict[ReadItem, Reader] = {}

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
        roles, env = self.observation_roles().images, self.lane.env
        if "rgb" not in (self.contract.render_mode or ""):
            return FrameSources(roles)
        # On a driver of its own, because hooks call this while the session's is busy.
        label = "render()" if "render" in roles else "render"
        return FrameSources(roles, label, lambda: Driver().run(env.render()))
