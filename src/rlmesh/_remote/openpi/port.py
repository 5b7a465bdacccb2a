"""One lane's use of a policy that is served over openpi's protocol."""

from __future__ import annotations

from collections.abc import Awaitable

import numpy as np

from rlmesh._data.contract import EnvContract
from rlmesh._data.values import (
    Action,
    Observation,
    Payload,
    signature,
    snapshot,
    space_leaves,
    value_leaves,
)
from rlmesh._episode.ports import Episode
from rlmesh._episode.resources import Capacity
from rlmesh._models.adapting import AdaptingPort, BoundSpec
from rlmesh._models.core import Spec
from rlmesh._models.episode_state import EpisodeState
from rlmesh._models.rows import split_chunk
from rlmesh._remote.openpi.client import OpenpiClient
from rlmesh._rlmesh import add_note
from rlmesh._runtime.driver import Driver
from rlmesh.adapters import ModelSpec

_NAME = "the openpi policy"


def check_no_tuples(spec: Spec, contract: EnvContract) -> None:
    """Refuse values that would arrive as something else, since msgpack has no tuples."""
    if isinstance(spec, ModelSpec):
        paths = [path for path, _ in value_leaves(spec.input)]
    else:
        sides = contract.observation_space, contract.action_space
        paths = [path for space in sides for path, _ in space_leaves(space)]
    if any(isinstance(key, int) for path in paths for key in path):
        raise ValueError(
            "openpi's protocol cannot tell a tuple from an array; use dicts, or a spec"
        )


class OpenpiPort(AdaptingPort):
    """Adapts each observation here, sends it, and plays the start of the chunk that comes back."""

    batches = True  # the server may, for all that we know

    def __init__(
        self,
        client: OpenpiClient,
        spec: BoundSpec,
        horizon: int,
        capacity: Capacity,
        driver: Driver,
    ) -> None:
        super().__init__(spec)
        self.capacity, self.has_seen_chunks = capacity, False
        self._client, self._horizon, self._driver = client, horizon, driver
        shape = getattr(spec.contract.action_space, "shape", None)
        self._action_axes = 1 if spec.adapter else None if shape is None else len(shape)

    async def reconnect(self) -> None:
        await self._driver.launch(self._client.probe())

    async def begin_episode(self, episode: Episode) -> None:
        self._state = EpisodeState(episode, self._spec.adapter_for(episode))

    async def infer(self, observation: Observation) -> list[Action]:
        payload = self._payload_for(self._state, observation)
        return await self._driver.launch(self._ask(self._state.episode, payload))

    async def infer_ahead(self, observation: Observation, *, seen: bool) -> Awaitable[list[Action]]:
        if not seen:
            self._payload_for(self._state, observation)
        return self._driver.launch(self._ask(self._state.episode, self._state.payload))

    async def _ask(self, episode: Episode, payload: Payload) -> list[Action]:
        try:
            chunk = await self._client.infer(episode.id, episode.seed, payload)
        except Exception as error:
            add_note(error, f"{_NAME} was given {signature(payload)}")
            raise
        if self._action_axes is not None:
            chunk = np.asarray(chunk)
            chunk = chunk[None] if chunk.ndim == self._action_axes else chunk  # a single action
        self.has_seen_chunks |= any(np.shape(x)[:1] > (1,) for _, x in value_leaves(chunk))
        return split_chunk(snapshot(chunk), _NAME, tuple_is_tree=False)[: self._horizon]

    async def end_episode(self) -> None:
        await self._driver.launch(self._client.end_episode(self._state.episode.id))
