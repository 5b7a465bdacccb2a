"""A policy behind openpi's protocol, as a model here: our adapter and chunks, and its inference."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from rlmesh._data.contract import EnvContract
from rlmesh._data.values import space_leaves, value_leaves
from rlmesh._episode.resources import TaskResources
from rlmesh._identity.provenance import Provenance
from rlmesh._models.core import ModelCore
from rlmesh._options import SessionOptions
from rlmesh._remote.address import WebAddress
from rlmesh._remote.client.handles import RemoteModelCore
from rlmesh._remote.openpi.client import OpenpiClient
from rlmesh._runtime.driver import Driver
from rlmesh._targets.models import BoundModel, model_target
from rlmesh.adapters import ModelSpec


class _Policy:
    stateless = True  # each episode has a connection of its own

    def __init__(self, client: OpenpiClient, action_axes: int | None) -> None:
        self._client, self._action_axes = client, action_axes
        self.has_seen_chunks = False

    async def predict_chunk(self, observation: Any, *, context: dict[str, Any]) -> Any:
        episode = context["episode_id"], context["episode_seed"]
        actions = await self._client.infer(*episode, observation)
        if self._action_axes is not None:
            actions = np.asarray(actions)
            actions = actions[None] if actions.ndim == self._action_axes else actions  # no chunk
        self.has_seen_chunks |= any(np.shape(x)[:1] > (1,) for _, x in value_leaves(actions))
        return actions

    async def on_episode_end(self, episode_id: str) -> None:
        await self._client.end(episode_id)


async def _unknown() -> None:
    """The protocol has no way to ask for a model's content."""


class OpenpiModel:
    def __init__(self, handle: RemoteModelCore, address: WebAddress, driver: Driver) -> None:
        self._handle, self._address, self._driver = handle, address, driver
        self._targets: list[Any] = []

    async def open(
        self, contract: EnvContract, lanes: int, options: SessionOptions, resources: TaskResources
    ) -> BoundModel:
        client = OpenpiClient(
            self._address,
            self._handle._connect_options.with_timeout(options.request_timeout_seconds),
        )
        spec, shape = self._handle.spec, getattr(contract.action_space, "shape", None)
        if isinstance(spec, ModelSpec):
            paths = [path for path, _ in value_leaves(spec.input)]
        else:
            sides = contract.observation_space, contract.action_space
            paths = [path for space in sides for path, _ in space_leaves(space)]
        if any(isinstance(key, int) for path in paths for key in path):
            raise ValueError(
                "openpi's protocol cannot tell a tuple from an array; use dicts, or a spec"
            )
        axes = 1 if isinstance(spec, ModelSpec) else None if shape is None else len(shape)
        policy = _Policy(client, axes)
        target = model_target(ModelCore(policy, spec=spec), 1, self._driver)
        self._targets.append(target)
        fitted = await target.open(contract, lanes, options, resources)

        async def reconnect() -> None:
            await self._driver.launch(client.greet())

        async def provenance() -> Provenance:
            if not client.pinned:
                await reconnect()
            client.pinned = True
            assert client.provenance is not None
            return client.provenance

        await reconnect()
        for port in fitted.ports:
            vars(port)["reconnect"], port.batches = reconnect, True
        if client.takes_turns and resources.lane_counter.in_lockstep:
            # A lane that waited for its turn would stop the lane that holds it.
            fitted.ports[0].capacity.resize(1)
        return dataclasses.replace(
            fitted,
            provenance=provenance,
            content=_unknown,
            predicts_chunks=lambda: policy.has_seen_chunks,
        )

    async def close(self) -> None:
        if error := await self._driver.clean_up(target.close for target in self._targets):
            raise error
