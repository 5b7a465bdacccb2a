"""What `model=` may be, and how each kind is opened and closed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from rlmesh._data.contract import EnvContract
from rlmesh._episode.ports import ModelPort
from rlmesh._episode.resources import TaskResources
from rlmesh._identity.provenance import Provenance, git_state, software
from rlmesh._identity.reader import ContentReader
from rlmesh._identity.tree import Content
from rlmesh._models.core import RANDOM_SAMPLE, is_local_model
from rlmesh._models.random_model import RandomModel
from rlmesh._models.replicas import Replicas
from rlmesh._options import SessionOptions
from rlmesh._remote.address import Address, WebAddress
from rlmesh._remote.client.handles import RemoteModelCore
from rlmesh._remote.options import ConnectOptions
from rlmesh._runtime.driver import Cleanup, Driver
from rlmesh.adapters import Image
from rlmesh.adapters._projection import read_images

if TYPE_CHECKING:
    from rlmesh._remote.client.connection import Relocate
    from rlmesh._remote.client.model_client import ModelClient


@dataclass(frozen=True, slots=True, kw_only=True)
class BoundModel:
    """A model as paired with one env."""

    ports: Sequence[ModelPort]
    """One for each lane."""
    provenance: Callable[[], Awaitable[Provenance]]
    content: Callable[[], Awaitable[Content | None]]
    max_episodes: float = math.inf
    """How many it can hold at once, as far as is known before it has predicted."""
    horizon: int = 1
    """The run's, or else the model's own."""
    predicts_chunks: Callable[[], bool] = bool
    """Whether it does, as far as is known by then."""
    chunked: bool = False
    """Whether more than one action is played for each prediction."""
    describe_adapter: Callable[[], str] = str
    images: Callable[[], Mapping[str, Image]] = dict
    """Its image inputs, by name."""
    releases: Sequence[Cleanup] = ()
    """For when this env is done with before the model is."""


class ModelTarget(Protocol):
    async def open(
        self, contract: EnvContract, lanes: int, options: SessionOptions, resources: TaskResources
    ) -> BoundModel:
        """May be called for several envs, and again after it has failed or been cancelled."""

    async def close(self) -> None: ...


def model_target(model: Any, replicas: int, driver: Driver) -> ModelTarget:
    if is_local_model(model):
        return _Local(Replicas(model, replicas, driver), driver)
    if model is not RANDOM_SAMPLE and not isinstance(model, RemoteModelCore):
        raise TypeError(
            "model must be a Model, a Model subclass, a RemoteModel or RANDOM_SAMPLE; wrap a "
            f"function or a policy object as rlmesh.numpy.Model(fn), got {model!r}"
        )
    if replicas > 1:
        raise ValueError("replicas= is for a local model; for a served one, give it to its server")
    if not isinstance(model, RemoteModelCore):
        return _Random(driver)
    if isinstance(address := model._address, WebAddress):
        from rlmesh._targets.openpi import OpenpiModel

        return OpenpiModel(model, address, driver)
    return ServedModels([lambda: (address, model._connect_options, None)], driver)


class _Random:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    async def open(
        self, contract: EnvContract, lanes: int, options: SessionOptions, resources: TaskResources
    ) -> BoundModel:
        ports = [RandomModel(contract.action_space) for _ in range(lanes)]
        return BoundModel(
            ports=ports,
            horizon=options.execution_horizon or 1,
            provenance=lambda: self._driver.to_thread(self._provenance),
            content=lambda: self._driver.to_thread(ContentReader(dict)),
        )

    @staticmethod
    def _provenance() -> Provenance:
        return Provenance({"name": repr(RANDOM_SAMPLE)}, software(git_state(None)))

    async def close(self) -> None:
        pass


class _Local:
    def __init__(self, replicas: Replicas, driver: Driver) -> None:
        self._replicas, self._driver = replicas, driver

    async def open(
        self, contract: EnvContract, lanes: int, options: SessionOptions, resources: TaskResources
    ) -> BoundModel:
        await self._replicas.open(resources.lane_counter)
        settings = options.execution_horizon, options.instruction, options.trust_entrypoints
        pairing = self._replicas.pair(contract, *settings, batch=lanes > 1)
        if lanes > pairing.max_episodes:
            pairing.warn(pairing.advice)
        for severity, message in pairing.notes:
            resources.advisories.report(severity, message)
        return BoundModel(
            ports=[pairing.port(lane % pairing.replicas) for lane in range(lanes)],
            content=lambda: self._driver.to_thread(self._replicas.read_content),
            max_episodes=pairing.max_episodes,
            horizon=pairing.horizon,
            predicts_chunks=lambda: pairing.predicts_chunks,
            provenance=lambda: self._driver.to_thread(lambda: self._replicas.reporter()()),
            chunked=pairing.chunked,
            describe_adapter=pairing.adapter.describe if pairing.adapter else str,
            images=lambda: pairing.images,
        )

    async def close(self) -> None:
        await self._replicas.close()


class ServedModels:
    """One server, or several of one model, which take lanes in turn."""

    def __init__(
        self,
        servers: Sequence[Callable[[], tuple[Address, ConnectOptions, Relocate | None]]],
        driver: Driver,
    ) -> None:
        self._servers, self._driver = servers, driver
        self._clients: list[ModelClient] = []

    async def open(
        self, contract: EnvContract, lanes: int, options: SessionOptions, resources: TaskResources
    ) -> BoundModel:
        from rlmesh._remote.client.model_client import (  # only now is grpc needed
            ModelClient,
            ServedModel,
        )

        clients, horizon = [], options.execution_horizon
        for address, connect_options, relocate in (way_in() for way_in in self._servers):
            clients.append(
                client := ModelClient(
                    address, connect_options.with_timeout(options.request_timeout_seconds)
                )
            )
            client.connection.relocate = relocate
            self._clients.append(client)
            await client.pair(contract, horizon, options.instruction, resources)
        most = client.pairing.max_episodes * len(clients) or math.inf
        if lanes > most:
            resources.advisories.warn(client.advice)
        for one in clients if resources.lane_counter.in_lockstep else ():
            one.limit_to_one()

        async def provenance() -> Provenance:
            return [await one.connection.provenance() for one in clients][0]  # noqa: RUF015

        users = itertools.islice(itertools.cycle(clients), lanes)
        return BoundModel(
            ports=[ServedModel(one) for one in users],
            provenance=provenance,
            content=clients[0].connection.content,
            max_episodes=most,
            horizon=client.horizon,
            predicts_chunks=lambda: any(one.predicts_chunks for one in clients),
            chunked=client.pairing.chunked if client.ours else client.horizon > 1,
            describe_adapter=lambda: str(client.pairing.description),
            images=lambda: read_images(client.pairing.images),
            releases=[one.close for one in clients],
        )

    async def close(self) -> None:
        if error := await self._driver.clean_up(client.close for client in self._clients):
            raise error
