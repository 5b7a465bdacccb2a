"""Builds, binds and closes the instances of a model that a run or a server uses."""

from __future__ import annotations

import warnings
from functools import partial

from rlmesh._data.arguments import MAX_HORIZON
from rlmesh._data.contract import EnvContract
from rlmesh._episode.resources import LaneCounter
from rlmesh._identity.provenance import ContentReader, Reporter, reporter
from rlmesh._identity.tree import Content
from rlmesh._models.adapting import BoundSpec
from rlmesh._models.binding import ModelBinding
from rlmesh._models.copies import copy_of
from rlmesh._models.core import NO_ADAPTER, LocalModel, ModelCore, load_once, methods_of, state_of
from rlmesh._models.identity import content_reader, identity_of
from rlmesh._models.instance import ModelInstance, state_owner
from rlmesh._models.methods import choose
from rlmesh._origin import source_file
from rlmesh._random_streams import RandomStreams
from rlmesh._runtime.cleanup import Cleanup
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.future import SingleFlight
from rlmesh._runtime.owner_thread import OwnerThread, owner_thread_of


class Replicas:
    """One or more instances of a model, each with a thread of its own.

    Given a class, it builds them all. Given an instance, it uses that and copies of it.
    """

    def __init__(
        self, model: LocalModel, count: int, driver: Driver, thread: OwnerThread | None = None
    ) -> None:
        """`thread` is for the first instance, in place of its own."""
        self._models = [model] if isinstance(model, ModelCore) else []
        self._owns_first = not self._models
        self._make = partial(copy_of, model) if isinstance(model, ModelCore) else model
        if thread is None:
            borrowed = isinstance(model, ModelCore) and owner_thread_of(state_owner(model))
            thread = borrowed or OwnerThread("model")
        self._threads = [thread, *(OwnerThread("model", pinned=True) for _ in range(count - 1))]
        self._driver, self._opening = driver, SingleFlight()
        self._instances: list[ModelInstance] = []
        self._content_reader: ContentReader | None = None

    @property
    def model(self) -> ModelCore:
        """The first instance, which stands for them all once they are open."""
        return self._models[0]

    async def open(self, lanes: LaneCounter | None) -> None:
        """Build and load the instances, unless that has been done. A server has no `lanes`."""
        if not self._instances:
            await self._opening.run(partial(self._open, lanes))

    async def _open(self, lanes: LaneCounter | None) -> None:
        for index, thread in enumerate(self._threads):
            unbuilt = index >= len(self._models)
            if unbuilt and (len(self._threads) > 1 or not self._driver.blocking):
                thread.pinned = True
            if unbuilt or not state_of(self._models[index]).loaded:
                await self._driver.call(thread, self._build, index)
        self._instances = [
            ModelInstance(model, thread, self._driver, lanes)
            for model, thread in zip(self._models, self._threads, strict=True)
        ]

    def _build(self, index: int) -> None:
        # Kept here, not returned, so that it is closed even if its caller was cancelled.
        if index >= len(self._models):
            # Building a network draws random numbers, which must not be the caller's to lose.
            self._models.append(RandomStreams([self._make]).new(None).call(self._make))
        load_once(self._models[index])

    def reporter(self) -> Reporter:
        """A function that gives the model's identity and fingerprint."""
        home = source_file(next(iter(methods_of(self.model).values())).function)
        return reporter(identity_of(self.model), home)

    def read_content(self) -> Content:
        self._content_reader = self._content_reader or content_reader(self.model)
        return self._content_reader()

    def bind(
        self,
        contract: EnvContract,
        horizon: int | None,
        instruction: str | None,
        trust_entrypoints: bool | None = None,
        *,
        many_lanes: bool = True,
    ) -> ModelBinding:
        """Set the model up for one env. For an argument of None, its own setting holds."""
        if trust_entrypoints is None:
            trust_entrypoints = state_of(self.model).trust_entrypoints
        spec = BoundSpec(self.model.spec, contract, instruction, trust_entrypoints)
        horizon = horizon or self.model.execution_horizon or 1
        return ModelBinding(self._instances, spec, horizon, many_lanes=many_lanes)

    def bind_for_openpi(self) -> ModelBinding:
        """Set the model up for openpi's clients, which adapt values and take whole chunks."""
        model, first, horizon = self.model, self._instances[0], 1
        method = choose(first.methods, chunk=True, batch=True)
        if method.chunked and model.ensemble_decay is None:
            if method.takes("execution_horizon") and not model.native_chunk:
                raise ValueError(
                    "openpi's clients name no horizon, so set the model's native_chunk"
                )
            horizon = (model.native_chunk or MAX_HORIZON) - model.chunk_start
        spec = BoundSpec(NO_ADAPTER, EnvContract(), None, False)
        binding = ModelBinding(self._instances, spec, horizon, many_lanes=True)
        if first.reset_hook or first.end_hooks or model.ensemble_decay is not None:
            warnings.warn(
                "openpi's protocol has no reset, so this model takes each connection for one "
                "episode; clients must connect again for each, as rlmesh's does",
                stacklevel=4,
            )
        return binding

    def _close_model(self, index: int) -> object:
        return self._models[index].close() if index < len(self._models) else None

    async def close(self, *, served: bool = False) -> None:
        """Close what was built here. A server also closes the model that it was given."""
        call, threads = self._driver.call, self._threads
        steps: list[Cleanup] = []
        if self._models and (state := state_of(self.model)).on_close and not served:
            steps.append(partial(call, threads[0], state.announce_close))
        # A copy may share what its original would release, such as its weights or a client.
        for index in range(len(threads) if self._owns_first else served):
            steps.append(partial(call, threads[index], self._close_model, index))
        error = await self._driver.clean_up(steps)
        for instance in self._instances:
            instance.batch_caller.batcher.close()
        for thread in threads if self._owns_first else threads[1:]:
            if not thread.is_current:
                thread.stop()
        if error:
            raise error
