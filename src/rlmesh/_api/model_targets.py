"""What `model=` may be, and how each kind is opened and closed."""

from __future__ import annotations

from functools import partial
from typing import Any, Protocol

from rlmesh import spaces
from rlmesh._api.model_core import NO_ADAPTER, RANDOM_SAMPLE, ModelCore
from rlmesh._contract import EnvContract
from rlmesh._run.driver import Driver
from rlmesh._run.local_model import LocalModel
from rlmesh._run.options import SessionOptions
from rlmesh._run.ports import ModelPort
from rlmesh._run.predictor import Predictor
from rlmesh._run.random_model import RandomModel
from rlmesh._run.worker import Worker
from rlmesh.adapters import (
    ENV_METADATA_KEY,
    Adapter,
    AdapterResolutionError,
    ModelSpec,
    Text,
    resolve_from_contract,
)
from rlmesh.adapters._tree import leaves
from rlmesh.results.advisories import Advisories


class ModelTarget(Protocol):
    chunked: bool
    """Whether more than one action is played for each prediction. Known once it is open."""

    async def open(self, contract: EnvContract, advisories: Advisories) -> ModelPort:
        """May be called again after it has failed or been cancelled."""

    async def close(self) -> None: ...


def model_target(model: Any, options: SessionOptions, driver: Driver) -> ModelTarget:
    if model is RANDOM_SAMPLE:
        return _Random()
    if issubclass(model if isinstance(model, type) else type(model), ModelCore):
        return _Local(model, options, driver)
    raise TypeError(
        "model must be a Model, a Model subclass or RANDOM_SAMPLE; wrap a function or a policy "
        f"object as rlmesh.numpy.Model(fn), got {model!r}"
    )


def adapter_for(
    model: ModelCore, contract: EnvContract, instruction: str | None, trust: bool | None
) -> Adapter | None:
    if isinstance(model.spec, ModelSpec):
        trust = model._trust_entrypoints if trust is None else trust
        return resolve_from_contract(
            contract, model.spec, trust_entrypoints=trust, instruction=instruction
        )
    if model.spec is not NO_ADAPTER and ENV_METADATA_KEY in contract.metadata:
        raise AdapterResolutionError(
            "the env is tagged, but the model has spec=None; give it a ModelSpec, or "
            "spec=rlmesh.NO_ADAPTER to take the env's observations as they are"
        )
    return None


def _reads_text(spec: object) -> bool:
    return isinstance(spec, ModelSpec) and any(isinstance(x, Text) for _, x in leaves(spec.input))


class _Random:
    chunked = False

    async def open(self, contract: EnvContract, advisories: Advisories) -> ModelPort:
        return RandomModel(contract.action_space)

    async def close(self) -> None:
        pass


class _Local:
    def __init__(self, model: Any, options: SessionOptions, driver: Driver) -> None:
        self.chunked = False
        self._options, self._driver = options, driver
        self._class: type[ModelCore] | None = model if isinstance(model, type) else None
        self._model: ModelCore | None = None if self._class else model
        self._worker = Worker("model") if self._class else model._worker()

    def _build(self) -> ModelCore:
        if self._model is None:
            assert self._class is not None
            self._model = self._class()
        self._model._load_once()
        return self._model

    async def open(self, contract: EnvContract, advisories: Advisories) -> ModelPort:
        options, model = self._options, self._model
        if model is None or not model._loaded:
            self._worker.pinned = self._worker.pinned or (
                model is None and not self._driver.blocking
            )
            model = await self._driver.call(self._worker, self._build)
        assert model is not None
        adapter = adapter_for(model, contract, options.instruction, options.trust_entrypoints)
        for advisory in adapter.advisories() if adapter else ():
            advisories.add(advisory.message, severity=advisory.severity)
        if options.instruction is not None and not _reads_text(model.spec):
            advisories.warn("instruction= has no effect, as the model's spec has no Text input")
        predictor = Predictor(
            model._parts(self._worker),
            options.execution_horizon,
            tuple_actions=adapter is None and isinstance(contract.action_space, spaces.Tuple),
        )
        self.chunked = predictor.method.chunked and options.execution_horizon > 1
        return LocalModel(predictor, adapter, contract.action_space, self._driver)

    def _announce_close(self) -> object:
        return None if self._model is None else self._model._announce_close()

    def _destroy(self) -> object:
        return None if self._model is None else self._model.close()

    async def close(self) -> None:
        steps = [self._destroy] if self._class else []
        if self._model is not None and self._model._on_close is not None:
            steps.insert(0, self._announce_close)
        call = self._driver.call
        error = await self._driver.tidy([partial(call, self._worker, step) for step in steps])
        if self._class:
            self._worker.stop()
        if error:
            raise error
