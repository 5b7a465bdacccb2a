"""What `model=` may be, and how each kind is opened and closed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from rlmesh._api.model_core import RANDOM_SAMPLE, is_local_model
from rlmesh._api.remote_model import RemoteModelCore
from rlmesh._api.replicas import Replicas
from rlmesh._content.reader import ContentReader
from rlmesh._content.tree import Content
from rlmesh._contract import EnvContract
from rlmesh._provenance import Provenance, git_state, software
from rlmesh._remote.address import Address, WebAddress
from rlmesh._remote.options import DialOptions
from rlmesh._run.driver import Cleanup, Driver
from rlmesh._run.options import SessionOptions
from rlmesh._run.ports import ModelPort, Surroundings
from rlmesh._run.random_model import RandomModel
from rlmesh.adapters import Image
from rlmesh.adapters._view import read_images

if TYPE_CHECKING:
    from rlmesh._remote.dialer import Relocate
    from rlmesh._remote.model_client import ModelClient


@dataclass(frozen=True, slots=True, kw_only=True)
class Fitted:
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
        self, contract: EnvContract, lanes: int, options: SessionOptions, around: Surroundings
    ) -> Fitted:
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
        from rlmesh._api.openpi_model import OpenpiModel

        return OpenpiModel(model, address, driver)
    return ServedModels([lambda: (address, model._dialling, None)], driver)


class _Random:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    async def open(
        self, contract: EnvContract, lanes: int, options: SessionOptions, around: Surroundings
    ) -> Fitted:
        ports = [RandomModel(contract.action_space) for _ in range(lanes)]
        return Fitted(
            ports=ports,
            horizon=options.execution_horizon or 1,
            provenance=lambda: self._driver.aside(self._provenance),
            content=lambda: self._driver.aside(ContentReader(dict)),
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
        self, contract: EnvContract, lanes: int, options: SessionOptions, around: Surroundings
    ) -> Fitted:
        await self._replicas.open(around.crowd)
        settings = options.execution_horizon, options.instruction, options.trust_entrypoints
        pairing = self._replicas.pair(contract, *settings, batch=lanes > 1)
        if lanes > pairing.max_episodes:
            pairing.warn(pairing.advice)
        for severity, message in pairing.notes:
            around.advisories.report(severity, message)
        return Fitted(
            ports=[pairing.port(lane % pairing.replicas) for lane in range(lanes)],
            content=lambda: self._driver.aside(self._replicas.read_content),
            max_episodes=pairing.max_episodes,
            horizon=pairing.horizon,
            predicts_chunks=lambda: pairing.predicts_chunks,
            provenance=lambda: self._driver.aside(lambda: self._replicas.reporter()()),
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
        servers: Sequence[Callable[[], tuple[Address, DialOptions, Relocate | None]]],
        driver: Driver,
    ) -> None:
        self._servers, self._driver = servers, driver
        self._clients: list[ModelClient] = []

    async def open(
        self, contract: EnvContract, lanes: int, options: SessionOptions, around: Surroundings
    ) -> Fitted:
        from rlmesh._remote.model_client import ModelClient, ServedModel  # only now is grpc needed

        clients, horizon = [], options.execution_horizon
        for address, dialling, relocate in (way_in() for way_in in self._servers):
            clients.append(client := ModelClient(address, dialling.within(options)))
            client.dialer.relocate = relocate
            self._clients.append(client)
            await client.pair(contract, horizon, options.instruction, around)
        most = client.pairing.max_episodes * len(clients) or math.inf
        if lanes > most:
            around.advisories.warn(client.advice)
        for one in clients if around.crowd.in_lockstep else ():
            one.limit_to_one()

        async def provenance() -> Provenance:
            return [await one.dialer.provenance() for one in clients][0]  # noqa: RUF015

        users = itertools.islice(itertools.cycle(clients), lanes)
        return Fitted(
            ports=[ServedModel(one) for one in users],
            provenance=provenance,
            content=clients[0].dialer.content,
            max_episodes=most,
            horizon=client.horizon,
            predicts_chunks=lambda: any(one.predicts_chunks for one in clients),
            chunked=client.pairing.chunked if client.ours else client.horizon > 1,
            describe_adapter=lambda: str(client.pairing.description),
            images=lambda: read_images(client.pairing.images),
            releases=[one.close for one in clients],
        )

    async def close(self) -> None:
        if error := await self._driver.tidy(client.close for client in self._clients):
            raise error
