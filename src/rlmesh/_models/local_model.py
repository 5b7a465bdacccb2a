"""A model in this process, as one lane's port."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CoroutineType
from typing import Any

import numpy as np

from rlmesh import spaces
from rlmesh._data.contract import EnvContract
from rlmesh._data.values import snapshot
from rlmesh._episode.ports import Episode
from rlmesh._models.engine import Engine, Row, batch_payload
from rlmesh._models.memory import EpisodeState, call_plainly
from rlmesh._models.predictor import Predictor
from rlmesh._runtime.caller import Caller
from rlmesh._runtime.future import Future
from rlmesh._runtime.thread_modes import CallWrapper, wrapped
from rlmesh.adapters import Adapter
from rlmesh.adapters._projection import ObservationProjection, split


def _fitter(box: Any) -> Callable[[Any], Any]:
    """Gives an adapter's flat float32 action the dtype and shape of the env's Box."""
    if not isinstance(box, spaces.Box) or (box.dtype == np.float32 and len(box.shape) == 1):
        return lambda action: action
    if np.issubdtype(box.dtype, np.floating):
        return lambda action: action.astype(box.dtype).reshape(box.shape)

    def to_integers(action: Any) -> Any:
        whole = np.rint(action)
        if not np.array_equal(cast := whole.astype(box.dtype), whole):
            raise ValueError(f"the adapted action {action} does not fit the env's {box.dtype}")
        return cast.reshape(box.shape)

    return to_integers


class Fitting:
    """A model's adapter for one env and, worked out only if asked for, its two halves."""

    def __init__(self, contract: EnvContract, spec: Any, adapter: Adapter | None) -> None:
        self.contract, self.adapter, self._spec = contract, adapter, spec

    @functools.cached_property
    def _halves(self) -> tuple[ObservationProjection | None, Adapter | None]:
        return (self.adapter and split(self.adapter, self._spec, self.contract)) or (None, None)

    @property
    def view(self) -> ObservationProjection | None:
        return self._halves[0]

    @property
    def behind_view(self) -> Adapter | None:
        return self._halves[1]


class LocalModel:
    def __init__(self, engine: Engine, predictor: Predictor, fitting: Fitting) -> None:
        self._engine, self._predictor, self._fitting = engine, predictor, fitting
        self.capacity, self.batches = engine.capacity, predictor.method.batched
        self._adapter = adapter = fitting.adapter
        self.sees_every_step = adapter is not None and bool(adapter.history_keys())
        self.keeps_observations = adapter is None
        self.adapts_actions = adapter is not None
        self._parts, self._worker, self._driver = engine.parts, engine.parts.worker, engine.driver
        self._fit = _fitter(fitting.contract.action_space)
        self._function, self._batched = predictor.method.function, predictor.method.batched
        self._is_async = inspect.iscoroutinefunction(self._function)
        self._simple = predictor.is_simple
        self._memory: EpisodeState

    @property
    def view(self) -> ObservationProjection | None:
        return self._fitting.view

    async def begin(self, episode: Episode) -> None:
        parts = self._parts
        adapter = self._fitting.behind_view if episode.projected else self._adapter
        self._memory = memory = EpisodeState(episode, adapter, parts.ensemble, parts.streams)
        memory.unbatched = self._batched and self._engine.is_suspect(episode)
        self._has_turn = self._needs_turn(episode)
        finished = await parts.turns.take(episode, self._caller()) if self._has_turn else None
        try:
            if finished:
                await self._announce_end(finished)
            if parts.reset is not None:
                await self._driver.call(self._worker, _call_hook, memory.call, parts.reset, episode)
        except BaseException:
            parts.turns.give_up(episode)
            raise

    def _needs_turn(self, episode: Episode) -> bool:
        return self._predictor.keeps_state

    def _caller(self) -> Caller | None:
        return None if self._engine.shared else self._driver.caller

    def rest(self) -> None:
        self._parts.turns.offer(self._memory.episode)

    async def end(self) -> None:
        episode, call, turns = self._memory.episode, self._memory.call, self._parts.turns
        del self._memory
        try:
            if self._parts.end_hooks and (not self._has_turn or turns.holds(episode)):
                await self._announce_end(episode, call)
        finally:
            if self._has_turn or self._predictor.watched:
                turns.give_up(episode)

    async def _announce_end(self, episode: Episode, call: CallWrapper = call_plainly) -> None:
        for hook in self._parts.end_hooks:
            await self._driver.call(self._worker, _call_hook, call, hook, episode, essential=True)

    def _prepare(self, memory: EpisodeState, observation: Any) -> Any:
        if self._batched:
            payload = batch_payload([memory], [observation])
        else:
            adapter = memory.adapter
            payload = observation if adapter is None else adapter.transform_obs(observation)
        if memory.episode.prefetches:
            memory.payload = snapshot(payload)
        return payload

    def _context(self, memory: EpisodeState) -> Any:
        return memory.next_context() if self._predictor.takes_context else None

    def _think(self, memory: EpisodeState, observation: Any) -> Any:
        """The actions, or a coroutine that gives them."""
        if not self._simple:
            return self._ask(memory, self._prepare(memory, observation), self._context(memory))
        # The same for a plain predict(observation), without the calls that would change nothing.
        if memory.adapter is not None:
            observation = memory.adapter.transform_obs(observation)
        try:
            result = memory.call_with(self._function, observation)
        except Exception as error:
            self._predictor.explain(error, observation)
            raise
        if type(result) is CoroutineType:
            return _only_row(self._predictor.await_answer(memory.call, result, observation, 1))
        return [result]

    def _ask(self, memory: EpisodeState, payload: Any, context: Any) -> Any:
        rows = self._predictor.ask(memory.call, payload, [context] if self._batched else context, 1)
        return _only_row(rows) if type(rows) is CoroutineType else rows[0]

    async def infer(self, observation: Any) -> list[Any]:
        memory, worker = self._memory, self._worker
        if self._batched:
            row = Row(self._predictor, memory, observation, context=self._context(memory))
            if self._engine.isolates or memory.episode.prefetches:
                row.payload = self._prepare(memory, observation)
            actions, memory.answered = await self._engine.batcher.ask(row, memory.answered)
        elif self._is_async or (self._driver.blocking and not (worker.pinned or worker.backlog)):
            actions = self._think(memory, observation)
            if type(actions) is not list:
                actions = await self._driver.launch(actions)
        else:
            actions = await self._driver.call(worker, self._think, memory, observation)
        return actions if memory.ensemble is None else [memory.ensemble.blend(actions)]

    async def infer_again(self) -> list[Any]:
        """For the step that `infer` has just had."""
        arguments = self._memory, self._memory.payload, self._context(self._memory)
        actions: list[Any] = await self._driver.call(self._worker, self._ask, *arguments)
        return actions

    async def infer_ahead(self, observation: Any, *, seen: bool) -> Future[list[Any]]:
        memory = self._memory
        if not seen:
            self._prepare(memory, observation)
        if context := self._context(memory):
            context["info"] = snapshot(context["info"])  # the env goes on, and may write to it
        if self._is_async:
            return self._driver.launch(self._ask(memory, memory.payload, context))
        return self._driver.submit(self._worker, self._ask, memory, memory.payload, context)

    def observe(self, observation: Any) -> None:
        if self._memory.adapter is not None:
            self._memory.adapter.observe(observation)

    def ready(self, action: Any) -> Any:
        adapter = self._memory.adapter
        return action if adapter is None else self._fit(adapter.transform_action(action))

    def preview(self, action: Any) -> Any:
        adapter = self._adapter  # it belongs to no episode, so nothing is remembered
        return action if adapter is None else self._fit(adapter.transform_action(action))


def _call_hook(call: CallWrapper, hook: Callable[[str], object], episode: Episode) -> object:
    result = call(hook, episode.id)
    return wrapped(call, result) if type(result) is CoroutineType else result


async def _only_row(rows: Any) -> Any:
    return (await rows)[0]
