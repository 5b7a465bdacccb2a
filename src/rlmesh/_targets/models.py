"""What `model=` may be. Each kind is a ModelTarget, which can be bound to any number of envs."""

from __future__ import annotations

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from rlmesh._data.contract import EnvContract
from rlmesh._data.values import Action, Observation
from rlmesh._episode.ports import Episode, ModelPort
from rlmesh._episode.resources import Capacity, TaskResources
from rlmesh._identity.provenance import ContentReader, Facts, Provenance, git_state, software
from rlmesh._identity.tree import Content
from rlmesh._models.adapting import BoundSpec
from rlmesh._models.binding import ModelBinding
from rlmesh._models.core import RANDOM_SAMPLE, LocalModel, Marker, Spec, check_spec, is_local_model
from rlmesh._models.replicas import Replicas
from rlmesh._options import SessionOptions
from rlmesh._random_streams import predict_seed
from rlmesh._remote.address import WebAddress
from rlmesh._remote.client.handles import RemoteModelCore
from rlmesh._remote.options import ConnectOptions, ServerLocation
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.future import Future
from rlmesh.adapters import Image
from rlmesh.adapters._projection import read_images

if TYPE_CHECKING:
    from rlmesh._remote.client.model_client import ModelClient
    from rlmesh._remote.openpi.client import OpenpiClient, OpenpiPort

ModelLike = LocalModel | RemoteModelCore | Marker
"""A Model, a Model subclass, a RemoteModel or RANDOM_SAMPLE."""


class BoundModel(ABC):
    """A model that has been set up for one env, with a port for each lane."""

    ports: Sequence[ModelPort]
    horizon: int
    """The run's `execution_horizon`, or else the model's own."""
    chunked = False
    """Whether more than one action is played for each prediction."""
    max_episodes: float = math.inf
    """How many episodes it can hold at once, as far as is known before it has predicted."""

    def predicts_chunks(self) -> bool:
        """Whether it does, as far as is known yet."""
        return False

    def describe_adapter(self) -> str:
        return ""

    def images(self) -> Mapping[str, Image]:
        """Its image inputs, by name."""
        return {}

    @abstractmethod
    async def provenance(self) -> Provenance: ...

    @abstractmethod
    async def content(self) -> Content | None:
        """Its code and weights as digests, or None for a server that does not tell."""


class ModelTarget(ABC):
    """The model of a run or a session. Nothing is built or connected until it is first bound."""

    @abstractmethod
    async def bind(
        self, contract: EnvContract, lanes: int, options: SessionOptions, resources: TaskResources
    ) -> BoundModel:
        """Set it up for one env. This may be called again after it has failed or been cancelled."""

    async def close(self) -> None:  # noqa: B027
        """Release what all its bindings share. Each has left the rest in its task's cleanup."""


def model_target(model: ModelLike, replicas: int, driver: Driver) -> ModelTarget:
    """Check the user's `model`, and give the target of its kind."""
    if is_local_model(model):
        return _LocalTarget(Replicas(model, replicas, driver), driver)
    if model is not RANDOM_SAMPLE and not isinstance(model, RemoteModelCore):
        raise TypeError(
            "model must be a Model, a Model subclass, a RemoteModel or RANDOM_SAMPLE; wrap a "
            f"function or a policy object as rlmesh.numpy.Model(fn), got {model!r}"
        )
    if replicas > 1:
        raise ValueError("replicas= is for a local model; for a served one, give it to its server")
    if not isinstance(model, RemoteModelCore):
        return _RandomTarget(driver)
    if isinstance(address := model._address, WebAddress):
        return _OpenpiTarget(address, model._connect_options, model.spec, driver)
    location = ServerLocation(address, model._connect_options)
    return ServedTarget([lambda: location])


class _AdaptedHere(BoundModel):
    """A bound model whose adapter runs in this process."""

    def __init__(self, spec: BoundSpec, resources: TaskResources) -> None:
        self._spec = spec
        for severity, message in spec.notes:
            resources.advisories.report(severity, message)

    def describe_adapter(self) -> str:
        return self._spec.describe()

    def images(self) -> Mapping[str, Image]:
        return self._spec.images


class _LocalTarget(ModelTarget):
    """A model in this process."""

    def __init__(self, replicas: Replicas, driver: Driver) -> None:
        self.replicas, self.driver = replicas, driver

    async def bind(
        self, contract: EnvContract, lanes: int, options: SessionOptions, resources: TaskResources
    ) -> BoundModel:
        await self.replicas.open(resources.lane_counter)
        settings = options.execution_horizon, options.instruction, options.trust_entrypoints
        binding = self.replicas.bind(contract, *settings, many_lanes=lanes > 1)
        if lanes > binding.max_episodes:
            binding.spec.warn(binding.advice)
        return _BoundLocal(self, binding, lanes, resources)

    async def close(self) -> None:
        await self.replicas.close()


class _BoundLocal(_AdaptedHere):
    """A model in this process, whose replicas take the lanes in turn."""

    def __init__(
        self, target: _LocalTarget, binding: ModelBinding, lanes: int, resources: TaskResources
    ) -> None:
        super().__init__(binding.spec, resources)
        self.ports = [binding.port(lane % binding.replicas) for lane in range(lanes)]
        self.horizon, self.chunked = binding.horizon, binding.chunked
        self.max_episodes = binding.max_episodes
        self._binding, self._replicas, self._driver = binding, target.replicas, target.driver

    def predicts_chunks(self) -> bool:
        return self._binding.predicts_chunks

    async def provenance(self) -> Provenance:
        return await self._driver.to_thread(lambda: self._replicas.reporter()())

    async def content(self) -> Content:
        return await self._driver.to_thread(self._replicas.read_content)


class ServedTarget(ModelTarget):
    """One model server, or several of the same model, which take the lanes in turn."""

    def __init__(
        self, servers: Sequence[Callable[[], ServerLocation]], identity: Facts | None = None
    ) -> None:
        """Each of `servers` says where one is now. `identity` overrides what they say they are."""
        self._servers, self._identity = servers, identity or {}

    async def bind(
        self, contract: EnvContract, lanes: int, options: SessionOptions, resources: TaskResources
    ) -> BoundModel:
        from rlmesh._remote.client.model_client import ModelClient  # only now is grpc needed

        clients = []
        for server in (locate() for locate in self._servers):
            settings = server.options.with_timeout(options.request_timeout_seconds)
            clients.append(client := ModelClient(server.address, settings))
            client.connection.relocate = server.relocate
            resources.cleanup.push(client.close)
            await client.bind(contract, options.execution_horizon, options.instruction, resources)
        bound = _BoundServed(clients, lanes, self._identity)
        if lanes > bound.max_episodes:
            resources.advisories.warn(client.advice)
        for client in clients if resources.lane_counter.in_lockstep else ():
            client.limit_to_one()
        return bound


class _BoundServed(BoundModel):
    """Model servers that have each resolved their adapter for one env."""

    def __init__(self, clients: Sequence[ModelClient], lanes: int, identity: Facts) -> None:
        from rlmesh._remote.client.model_client import ServedModelPort

        self._clients, self._identity, client = clients, identity, clients[-1]
        self._resolution = resolution = client.resolution
        turns = itertools.islice(itertools.cycle(clients), lanes)
        self.ports, self.horizon = [ServedModelPort(one) for one in turns], client.horizon
        self.chunked = resolution.chunked if client.has_model_session else client.horizon > 1
        self.max_episodes = resolution.max_episodes * len(clients) or math.inf

    def predicts_chunks(self) -> bool:
        return any(client.predicts_chunks for client in self._clients)

    def describe_adapter(self) -> str:
        return str(self._resolution.description)

    def images(self) -> Mapping[str, Image]:
        return read_images(self._resolution.images)

    async def provenance(self) -> Provenance:
        # Each is asked, so that each refuses to reconnect to another model.
        first, *_ = [await client.connection.provenance() for client in self._clients]
        return Provenance(first.identity | self._identity, first.fingerprint)

    async def content(self) -> Content | None:
        return await self._clients[0].connection.content()


class _OpenpiTarget(ModelTarget):
    """A policy behind openpi's protocol. The server only infers, and the adapter runs here."""

    def __init__(
        self, address: WebAddress, settings: ConnectOptions, spec: Spec, driver: Driver
    ) -> None:
        self._address, self._settings, self._spec, self._driver = address, settings, spec, driver

    async def bind(
        self, contract: EnvContract, lanes: int, options: SessionOptions, resources: TaskResources
    ) -> BoundModel:
        from rlmesh._remote.openpi.client import (
            OpenpiClient,  # it needs an extra
            OpenpiPort,
            check_no_tuples,
        )

        settings = self._settings.with_timeout(options.request_timeout_seconds)
        client, horizon = OpenpiClient(self._address, settings), options.execution_horizon or 1
        check_spec(self._spec)
        check_no_tuples(self._spec, contract)
        spec = BoundSpec(self._spec, contract, options.instruction, bool(options.trust_entrypoints))
        capacity = Capacity(advice=client.advice)
        ports = [OpenpiPort(client, spec, horizon, capacity, self._driver) for _ in range(lanes)]
        bound = _BoundOpenpi(client, ports, spec, horizon, resources)
        await ports[0].reconnect()
        if client.takes_turns and resources.lane_counter.in_lockstep:
            capacity.resize(1)  # a lane that waited for its turn would stop the lane that has it
        return bound


class _BoundOpenpi(_AdaptedHere):
    """An openpi server, with the adapter for one env."""

    def __init__(
        self,
        client: OpenpiClient,
        ports: Sequence[OpenpiPort],
        spec: BoundSpec,
        horizon: int,
        resources: TaskResources,
    ) -> None:
        super().__init__(spec, resources)
        self.ports, self.horizon, self.chunked = ports, horizon, horizon > 1
        self._client, self._openpi_ports = client, ports

    def predicts_chunks(self) -> bool:
        return any(port.has_seen_chunks for port in self._openpi_ports)

    async def provenance(self) -> Provenance:
        if not self._client.identity_is_fixed:
            await self.ports[0].reconnect()  # a second greeting shows which metadata is fleeting
        self._client.identity_is_fixed = True
        assert self._client.provenance is not None
        return self._client.provenance

    async def content(self) -> None:
        """The protocol has no way to ask for it."""


class _RandomTarget(ModelTarget):
    """RANDOM_SAMPLE."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    async def bind(
        self, contract: EnvContract, lanes: int, options: SessionOptions, resources: TaskResources
    ) -> BoundModel:
        ports = [_RandomPort(contract) for _ in range(lanes)]
        return _BoundRandom(ports, options.execution_horizon or 1, self._driver)


class _BoundRandom(BoundModel):
    """RANDOM_SAMPLE on one env's action space."""

    def __init__(self, ports: Sequence[ModelPort], horizon: int, driver: Driver) -> None:
        self.ports, self.horizon, self._driver = ports, horizon, driver

    async def provenance(self) -> Provenance:
        fingerprint = await self._driver.to_thread(lambda: software(git_state(None)))
        return Provenance({"name": repr(RANDOM_SAMPLE)}, fingerprint)

    async def content(self) -> Content:
        return await self._driver.to_thread(ContentReader(dict))


class _RandomPort(ModelPort):
    """Samples the action space, from the episode's seed."""

    def __init__(self, contract: EnvContract) -> None:
        if contract.action_space is None:
            raise ValueError("RANDOM_SAMPLE needs an env that has an action_space")
        self.capacity = Capacity()
        self._unseeded = self._space = contract.action_space
        self._seeded = copy.deepcopy(contract.action_space)

    async def begin_episode(self, episode: Episode) -> None:
        self._space = self._unseeded
        if episode.seed is not None:
            self._space = self._seeded
            # Not the seed itself: the env would draw the very same numbers, and be guessed right.
            self._space.seed(predict_seed(episode.seed, 0))

    async def infer(self, observation: Observation) -> list[Action]:
        return [self._space.sample()]

    async def infer_ahead(self, observation: Observation, *, seen: bool) -> Awaitable[list[Action]]:
        ahead = Future[list[Action]]()
        ahead.finish(await self.infer(observation))
        return ahead
