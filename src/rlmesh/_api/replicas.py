"""The instances of a model that a run or a server uses: building, pairing and closing them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from rlmesh._api.model_core import (
    NO_ADAPTER,
    ModelCore,
    check_attributes,
    identity_of,
    load_once,
    methods_of,
    overridden,
    state_of,
)
from rlmesh._contract import EnvContract
from rlmesh._frameworks import Framework
from rlmesh._provenance import Reporter, reporter, source_file
from rlmesh._run.crowd import Crowd
from rlmesh._run.driver import Cleanup, Driver
from rlmesh._run.engine import Engine
from rlmesh._run.joint import Joint
from rlmesh._run.local_model import Fitting
from rlmesh._run.methods import choose, parameters_of
from rlmesh._run.pairing import Pairing
from rlmesh._run.predictor import MAX_HORIZON, ModelParts
from rlmesh._run.turns import turns_of
from rlmesh._run.worker import Worker, worker_of
from rlmesh._values import value_leaves
from rlmesh.adapters import (
    ENV_METADATA_KEY,
    Adapter,
    AdapterResolutionError,
    ModelSpec,
    Text,
    resolve_from_contract,
)


def _owner(model: ModelCore) -> object:
    """Several Models may wrap one policy object, whose thread and state they then share."""
    return model if (policy := state_of(model).policy) is None else policy


def _episode_end_hook(model: ModelCore) -> Callable[[str], object] | None:
    state = state_of(model)
    own = state.on_episode_end or overridden(model, "on_episode_end")
    hook = own or overridden(state.policy, "reset") or overridden(state.policy, "on_episode_end")
    if hook is None:
        return None
    first = next(iter(parameters_of(hook) or ()), None)
    if first is not None and first.kind is first.KEYWORD_ONLY and first.name == "episode_id":
        return lambda episode_id: hook(episode_id=episode_id)
    if first is not None and first.kind not in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        required = first.default is first.empty and first.kind is not first.VAR_POSITIONAL
        # The optional argument of a policy's reset(seed=None) is not for an episode's id.
        if own or required or first.name == "episode_id":
            return hook
    return lambda episode_id: hook()


def adapter_for(
    model: ModelCore, contract: EnvContract, instruction: str | None, trust: bool | None
) -> Adapter | None:
    if isinstance(model.spec, ModelSpec):
        trust = state_of(model).trust_entrypoints if trust is None else trust
        return resolve_from_contract(
            contract, model.spec, trust_entrypoints=trust, instruction=instruction
        )
    if model.spec is not NO_ADAPTER and ENV_METADATA_KEY in contract.metadata:
        raise AdapterResolutionError(
            "the env is tagged, but the model has spec=None; give it a ModelSpec, or "
            "spec=rlmesh.NO_ADAPTER to take the env's observations as they are"
        )
    return None


class _Replica:
    def __init__(self, source: Any, worker: Worker) -> None:
        """`source` is a model, or builds one."""
        self.worker, self.source = worker, source
        self.model: ModelCore | None = source if isinstance(source, ModelCore) else None
        self.owned = self.model is None

    def build(self) -> None:
        # Kept here, not returned, so that it is closed even if its caller was cancelled.
        if self.model is None:
            self.model = self.source()
        load_once(self.model)

    def parts(self) -> ModelParts:
        model = self.model
        assert model is not None
        check_attributes(model)
        return ModelParts(
            methods=methods_of(model),
            on_episode_end=_episode_end_hook(model),
            native_chunk=model.native_chunk,
            chunk_start=model.chunk_start,
            ensemble=model.ensemble_decay,
            framework=Framework.of(model._rlmesh_framework, model.device),
            inputs=getattr(model.spec, "input", None),
            worker=self.worker,
            turns=turns_of(_owner(model)),
        )

    def close(self) -> object:
        return None if self.model is None else self.model.close()


class Replicas:
    def __init__(
        self, model: Any, count: int, driver: Driver, worker: Worker | None = None
    ) -> None:
        """`model` is an instance, or builds one. `worker` is for the first, in place of its own."""
        is_class = not isinstance(model, ModelCore)
        rebuild = model if is_class else state_of(model).rebuild
        if count > 1 and rebuild is None:
            raise ValueError(
                f"replicas={count} builds instances from a class, so pass a Model subclass, or a "
                "Model that wraps a policy class"
            )
        worker = worker or (Worker("model") if is_class else worker_of(_owner(model)))
        self._driver, self._engines, self._opening = driver, list[Engine](), Joint()
        self._all = [_Replica(model, worker)]
        self._all += [_Replica(rebuild, Worker("model", pinned=True)) for _ in range(count - 1)]

    async def open(self, crowd: Crowd | None) -> None:
        if not self._engines:
            await self._opening.do(partial(self._open, crowd))

    def reporter(self) -> Reporter:
        model = self._all[0].model
        assert model is not None
        home = source_file(next(iter(methods_of(model).values())).function)
        return reporter(identity_of(model), home)

    async def _open(self, crowd: Crowd | None) -> None:
        for replica in self._all:
            if replica.model is None and (len(self._all) > 1 or not self._driver.blocking):
                replica.worker.pinned = True
            if replica.model is None or not state_of(replica.model).loaded:
                await self._driver.call(replica.worker, replica.build)
        self._engines = [Engine(replica.parts(), self._driver, crowd) for replica in self._all]

    def pair(
        self,
        contract: EnvContract,
        horizon: int,
        instruction: str | None,
        trust: bool | None = None,
        *,
        batch: bool = True,
    ) -> Pairing:
        model = self._all[0].model
        assert model is not None
        adapter = adapter_for(model, contract, instruction, trust)
        pairing = Pairing(
            self._engines, Fitting(contract, model.spec, adapter), horizon, batch=batch
        )
        inputs = value_leaves(model.spec.input) if isinstance(model.spec, ModelSpec) else ()
        if instruction is not None and not any(isinstance(leaf, Text) for _, leaf in inputs):
            pairing.warn("instruction= has no effect, as the model's spec has no Text input")
        return pairing

    def pair_for_openpi(self) -> Pairing:
        """Its clients send what the model takes, and get whole chunks."""
        parts, horizon = self._engines[0].parts, 1
        method = choose(parts.methods, chunk=True, batch=True)
        if method.chunked and parts.ensemble is None:
            if method.takes("execution_horizon") and not parts.native_chunk:
                raise ValueError(
                    "openpi's clients name no horizon, so set the model's native_chunk"
                )
            horizon = (parts.native_chunk or MAX_HORIZON) - parts.chunk_start
        pairing = Pairing(self._engines, Fitting(EnvContract(), None, None), horizon, batch=True)
        if parts.on_episode_end or parts.ensemble is not None:
            warnings.warn(
                "openpi's protocol has no reset, so this model takes each connection for one "
                "episode; clients must connect again for each, as rlmesh's does",
                stacklevel=4,
            )
        return pairing

    async def close(self, *, served: bool = False) -> None:
        """Closes what was built here. A server also closes the model that it was given."""
        call, first = self._driver.call, self._all[0]
        steps: list[Cleanup] = []
        if first.model is not None and (state := state_of(first.model)).on_close and not served:
            steps.append(partial(call, first.worker, state.announce_close))
        steps += [partial(call, one.worker, one.close) for one in self._all if one.owned or served]
        error = await self._driver.tidy(steps)
        for engine in self._engines:
            engine.batcher.close()
        for replica in self._all:
            if replica.owned and not replica.worker.is_current:
                replica.worker.stop()
        if error:
            raise error
