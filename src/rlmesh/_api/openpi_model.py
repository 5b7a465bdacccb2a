"""A policy behind openpi's protocol, as a model here: our adapter and chunks, and its inference."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from rlmesh._api.model_core import ModelCore
from rlmesh._api.model_targets import Fitted, model_target
from rlmesh._api.remote_model import RemoteModelCore
from rlmesh._contract import EnvContract
from rlmesh._provenance import Provenance
from rlmesh._remote.address import WebAddress
from rlmesh._remote.openpi.client import OpenpiClient
from rlmesh._run.driver import Driver
from rlmesh._run.options import SessionOptions
from rlmesh._run.ports import Surroundings
from rlmesh._values import space_leaves, value_leaves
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
        self, contract: EnvContract, lanes: int, options: SessionOptions, around: Surroundings
    ) -> Fitted:
        client = OpenpiClient(self._address, self._handle._dialling.within(options))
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
        fitted = await target.open(contract, lanes, options, around)

        async def revive() -> None:
            await self._driver.launch(client.greet())

        async def provenance() -> Provenance:
            if not client.pinned:
                await revive()
            client.pinned = True
            assert client.provenance is not None
            return client.provenance

        await revive()
        for port in fitted.ports:
            vars(port)["revive"], port.batches = revive, True
        if client.takes_turns and around.crowd.in_lockstep:
            # A lane that waited for its turn would stop the lane that holds it.
            fitted.ports[0].capacity.resize(1)
        return dataclasses.replace(
            fitted,
            provenance=provenance,
            content=_unknown,
            predicts_chunks=lambda: policy.has_seen_chunks,
        )

    async def close(self) -> None:
        if error := await self._driver.tidy(target.close for target in self._targets):
            raise error
