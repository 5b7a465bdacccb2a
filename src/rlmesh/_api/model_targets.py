"""What `model=` may be, and how each kind is opened and closed."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

from rlmesh._api.model_core import RANDOM_SAMPLE, ModelCore
from rlmesh._api.remote_model import RemoteModelCore
from rlmesh._api.replicas import Replicas
from rlmesh._contract import EnvContract
from rlmesh._run.driver import Driver
from rlmesh._run.options import DEFAULT_REQUEST_TIMEOUT, SessionOptions
from rlmesh._run.ports import ModelPort, Surroundings
from rlmesh._run.random_model import RandomModel


class ModelTarget(Protocol):
    chunked: bool
    """Whether more than one action is played for each prediction. Known once it is open."""

    async def open(self, contract: EnvContract, around: Surroundings) -> Sequence[ModelPort]:
        """A port for each lane, or fewer if episodes must take turns.

        May be called again after it has failed or been cancelled.
        """

    async def close(self) -> None: ...


def model_target(model: Any, options: SessionOptions, driver: Driver) -> ModelTarget:
    replicas = getattr(options, "replicas", 1)
    if issubclass(model if isinstance(model, type) else type(model), ModelCore):
        return _Local(Replicas(model, replicas, driver), options)
    if model is not RANDOM_SAMPLE and not isinstance(model, RemoteModelCore):
        raise TypeError(
            "model must be a Model, a Model subclass, a RemoteModel or RANDOM_SAMPLE; wrap a "
            f"function or a policy object as rlmesh.numpy.Model(fn), got {model!r}"
        )
    if replicas > 1:
        raise ValueError("replicas= is for a local model; for a served one, give it to its server")
    return _Served(model, options) if isinstance(model, RemoteModelCore) else _Random()


class _Random:
    chunked = False

    async def open(self, contract: EnvContract, around: Surroundings) -> Sequence[ModelPort]:
        return [RandomModel(contract.action_space) for _ in range(contract.num_envs)]

    async def close(self) -> None:
        pass


class _Local:
    def __init__(self, replicas: Replicas, options: SessionOptions) -> None:
        self.chunked = False
        self._replicas, self._options = replicas, options

    async def open(self, contract: EnvContract, around: Surroundings) -> Sequence[ModelPort]:
        options, lanes = self._options, contract.num_envs
        await self._replicas.open(around.crowd)
        settings = options.execution_horizon, options.instruction, options.trust_entrypoints
        pairing = self._replicas.pair(contract, *settings, batch=lanes > 1)
        if lanes > pairing.max_episodes:
            pairing.warn(pairing.advice)
        for severity, message in pairing.notes:
            around.advisories.report(severity, message)
        self.chunked = pairing.chunked
        count = int(min(lanes, pairing.max_episodes))
        return [pairing.port(lane % pairing.replicas) for lane in range(count)]

    async def close(self) -> None:
        await self._replicas.close()


class _Served:
    def __init__(self, handle: RemoteModelCore, options: SessionOptions) -> None:
        from rlmesh._remote.model_client import ModelClient  # a local run never imports grpc

        dialling = handle._dialling
        if (seconds := options.request_timeout_seconds) != DEFAULT_REQUEST_TIMEOUT:
            dialling = dataclasses.replace(dialling, request_timeout_seconds=seconds)
        self.chunked = False
        self._client, self._options = ModelClient(handle._address, dialling), options

    async def open(self, contract: EnvContract, around: Surroundings) -> Sequence[ModelPort]:
        from rlmesh._remote.model_client import ServedModel

        client, horizon = self._client, self._options.execution_horizon
        await client.pair(contract, horizon, self._options.instruction, around)
        self.chunked = client.pairing.chunked if client.ours else horizon > 1
        most = client.pairing.max_episodes or math.inf
        if contract.num_envs > most:
            around.advisories.warn(client.advice)
        if around.crowd.in_lockstep and most < math.inf:
            most = 1  # a lane that waited for its turn would stop the lane that holds it
        return [ServedModel(client) for _ in range(int(min(contract.num_envs, most)))]

    async def close(self) -> None:
        await self._client.close()
