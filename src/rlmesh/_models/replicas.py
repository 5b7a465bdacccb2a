"""The instances of a model that a run or a server uses: building, pairing and closing them."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from rlmesh._data.arguments import MAX_HORIZON
from rlmesh._data.contract import EnvContract
from rlmesh._data.frameworks import Framework
from rlmesh._data.values import value_leaves
from rlmesh._episode.resources import LaneCounter
from rlmesh._identity.provenance import Reporter, reporter
from rlmesh._identity.reader import ContentReader
from rlmesh._identity.tree import Content
from rlmesh._models.changes import ChangeDetector
from rlmesh._models.copies import copy_of
from rlmesh._models.core import (
    NO_ADAPTER,
    ModelCore,
    check_attributes,
    content_reader,
    identity_of,
    load_once,
    methods_of,
    overridden,
    state_of,
)
from rlmesh._models.engine import Engine
from rlmesh._models.episode_lock import episode_lock_of
from rlmesh._models.local_model import Fitting
from rlmesh._models.methods import choose, parameters_of
from rlmesh._models.pairing import ModelBinding
from rlmesh._models.predictor import ModelParts
from rlmesh._origin import source_file
from rlmesh._random_streams import RandomStreams
from rlmesh._runtime.driver import Cleanup, Driver
from rlmesh._runtime.future import SingleFlight
from rlmesh._runtime.owner_thread import OwnerThread, owner_thread_of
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


def _taking_an_id(hook: Callable[..., object], *, ours: bool) -> Callable[[str], object]:
    """`ours`: it was written for rlmesh, so even an optional argument is for the episode's id."""
    first = next(iter(parameters_of(hook) or ()), None)
    if first is not None and first.kind is first.KEYWORD_ONLY and first.name == "episode_id":
        return lambda episode_id: hook(episode_id=episode_id)
    if first is not None and first.kind not in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        required = first.default is first.empty and first.kind is not first.VAR_POSITIONAL
        # The optional argument of a policy's reset(seed=None) is not for an episode's id.
        if ours or required or first.name == "episode_id":
            return hook
    return lambda episode_id: hook()


def _end_hooks(model: ModelCore) -> list[Callable[[str], object]]:
    """Each is called, as any of them may be the one that clears the policy's state."""
    state = state_of(model)
    own = [state.on_episode_end, overridden(model, "on_episode_end")]
    policys = overridden(state.policy, "on_episode_end")
    hooks = [_taking_an_id(hook, ours=True) for hook in own if hook is not None]
    return hooks + ([] if policys in (None, *own) else [_taking_an_id(policys, ours=False)])


def _change_detector(model: ModelCore) -> ChangeDetector | None:
    state = state_of(model)
    if state.policy is None and state.function is not None:
        return None
    wrapped = getattr(state.policy, "_rlmesh_wraps", None)
    return ChangeDetector([model, state.policy, None if inspect.isroutine(wrapped) else wrapped])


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
    def __init__(self, source: Any, worker: OwnerThread) -> None:
        """`source` is a model, or builds one."""
        self.worker, self.source = worker, source
        self.model: ModelCore | None = source if isinstance(source, ModelCore) else None
        self.owned = self.model is None

    def build(self) -> None:
        # Kept here, not returned, so that it is closed even if its caller was cancelled.
        if self.model is None:
            # Building a network draws random numbers, which must not be the caller's to lose.
            self.model = RandomStreams([self.source]).new(None).call(self.source)
        load_once(self.model)

    def parts(self) -> ModelParts:
        model = self.model
        assert model is not None
        check_attributes(model)
        methods, reset = methods_of(model), overridden(state_of(model).policy, "reset")
        return ModelParts(
            methods=methods,
            reset=reset and _taking_an_id(reset, ours=False),
            end_hooks=_end_hooks(model),
            stateless=model.stateless,
            changes=_change_detector(model),
            streams=RandomStreams([model, *(method.function for method in methods.values())]),
            native_chunk=model.native_chunk,
            chunk_start=model.chunk_start,
            ensemble=model.ensemble_decay,
            framework=Framework.of(model._rlmesh_framework, model.device),
            inputs=getattr(model.spec, "input", None),
            worker=self.worker,
            turns=episode_lock_of(_owner(model)),
        )

    def close(self) -> object:
        return None if self.model is None else self.model.close()


class Replicas:
    def __init__(
        self, model: Any, count: int, driver: Driver, worker: OwnerThread | None = None
    ) -> None:
        """`model` is an instance, or builds one. `worker` is for the first, in place of its own."""
        is_class = not isinstance(model, ModelCore)
        another = model if is_class else partial(copy_of, model)
        worker = worker or (OwnerThread("model") if is_class else owner_thread_of(_owner(model)))
        self._driver, self._engines, self._opening = driver, list[Engine](), SingleFlight()
        self._content_reader: ContentReader | None = None
        self._all = [_Replica(model, worker)]
        self._all += [
            _Replica(another, OwnerThread("model", pinned=True)) for _ in range(count - 1)
        ]

    async def open(self, lane_counter: LaneCounter | None) -> None:
        if not self._engines:
            await self._opening.run(partial(self._open, lane_counter))

    def reporter(self) -> Reporter:
        model = self._all[0].model
        assert model is not None
        home = source_file(next(iter(methods_of(model).values())).function)
        return reporter(identity_of(model), home)

    @property
    def class_name(self) -> str:
        return type(self._all[0].model).__name__

    def read_content(self) -> Content:
        model = self._all[0].model
        assert model is not None
        self._content_reader = self._content_reader or content_reader(model)
        return self._content_reader()

    async def _open(self, lane_counter: LaneCounter | None) -> None:
        for replica in self._all:
            if replica.model is None and (len(self._all) > 1 or not self._driver.blocking):
                replica.worker.pinned = True
            if replica.model is None or not state_of(replica.model).loaded:
                await self._driver.call(replica.worker, replica.build)
        self._engines = [
            Engine(replica.parts(), self._driver, lane_counter) for replica in self._all
        ]

    def pair(
        self,
        contract: EnvContract,
        horizon: int | None,
        instruction: str | None,
        trust: bool | None = None,
        *,
        batch: bool = True,
    ) -> ModelBinding:
        model = self._all[0].model
        assert model is not None
        adapter = adapter_for(model, contract, instruction, trust)
        horizon = horizon or model.execution_horizon or 1
        pairing = ModelBinding(
            self._engines, Fitting(contract, model.spec, adapter), horizon, batch=batch
        )
        inputs = value_leaves(model.spec.input) if isinstance(model.spec, ModelSpec) else ()
        if instruction is not None and not any(isinstance(leaf, Text) for _, leaf in inputs):
            pairing.warn("instruction= has no effect, as the model's spec has no Text input")
        return pairing

    def pair_for_openpi(self) -> ModelBinding:
        """Its clients send what the model takes, and get whole chunks."""
        parts, horizon = self._engines[0].parts, 1
        method = choose(parts.methods, chunk=True, batch=True)
        if method.chunked and parts.ensemble is None:
            if method.takes("execution_horizon") and not parts.native_chunk:
                raise ValueError(
                    "openpi's clients name no horizon, so set the model's native_chunk"
                )
            horizon = (parts.native_chunk or MAX_HORIZON) - parts.chunk_start
        pairing = ModelBinding(
            self._engines, Fitting(EnvContract(), None, None), horizon, batch=True
        )
        if parts.reset or parts.end_hooks or parts.ensemble is not None:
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
        # A copy may share what its original would release, such as its weights or a client.
        built = [one for one in self._all if one.owned and first.owned]
        steps += [partial(call, one.worker, one.close) for one in built or [first] * served]
        error = await self._driver.clean_up(steps)
        for engine in self._engines:
            engine.batcher.close()
        for replica in self._all:
            if replica.owned and not replica.worker.is_current:
                replica.worker.stop()
        if error:
            raise error
