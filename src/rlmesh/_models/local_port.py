"""The ports of a model in this process. Runs and model servers both predict through these."""

from __future__ import annotations

import inspect
import math
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from types import CoroutineType
from typing import Any

from rlmesh._data.values import Action, Observation, Payload, snapshot
from rlmesh._episode.ports import Episode
from rlmesh._models.adapting import AdaptingPort, BoundSpec
from rlmesh._models.batch_calls import Row, batch_payload
from rlmesh._models.episode_state import EpisodeState, call_plainly
from rlmesh._models.instance import EpisodeHook, ModelInstance
from rlmesh._models.methods import Context
from rlmesh._models.predictor import Answers, Predictor
from rlmesh._rlmesh import PlayAgain
from rlmesh._runtime.caller import Caller
from rlmesh._runtime.thread_modes import CallWrapper, wrapped

_Actions = Any
"""A list of actions or, from an async method, a coroutine that gives one."""


class LocalModelPort(AdaptingPort):
    """Adapts each observation, calls the model on its thread or in a batch, and runs its hooks."""

    def __init__(self, instance: ModelInstance, predictor: Predictor, spec: BoundSpec) -> None:
        super().__init__(spec)
        self.capacity, self.batches = instance.capacity, predictor.method.batched
        self.chunk_length = predictor.chunk_length
        self._instance, self._predictor, self._lock = instance, predictor, instance.lock
        self._thread, self._driver = instance.thread, instance.driver
        self._function, self._is_simple = predictor.method.function, predictor.is_simple
        self._is_plain = not self.batches and instance.model.ensemble_decay is None
        self._is_async = inspect.iscoroutinefunction(self._function)

    async def begin_episode(self, episode: Episode) -> None:
        instance, adapter = self._instance, self._spec.adapter_for(episode)
        self._state = state = EpisodeState(
            episode, adapter, instance.model.ensemble_decay, instance.streams
        )
        state.unbatched = self.batches and instance.batch_caller.is_suspect(episode)
        self._locks = self._needs_lock(episode)
        finished = await self._lock.acquire(episode, self._caller()) if self._locks else None
        try:
            if finished:
                await self._run_end_hooks(finished)
            if (reset := instance.reset_hook) is not None:
                await self._driver.call(self._thread, _call_hook, state.call, reset, episode)
        except BaseException:
            self._lock.release(episode)
            raise

    def _needs_lock(self, episode: Episode) -> bool:
        return self._instance.keeps_state

    def _caller(self) -> Caller | None:
        return None if self._instance.is_served else self._driver.caller

    def episode_done(self) -> None:
        self._lock.offer(self._state.episode)

    async def end_episode(self) -> None:
        episode, call = self._state.episode, self._state.call
        del self._state
        try:
            if self._instance.end_hooks and (not self._locks or self._lock.holds(episode)):
                await self._run_end_hooks(episode, call)
        finally:
            if self._locks or self._instance.changes is not None:
                self._lock.release(episode)

    async def _run_end_hooks(self, episode: Episode, call: CallWrapper = call_plainly) -> None:
        for hook in self._instance.end_hooks:
            await self._driver.call(self._thread, _call_hook, call, hook, episode, essential=True)

    def infer_eagerly(self, observation: Observation) -> list[Action] | Awaitable[list[Action]]:
        thread = self._thread
        if self._is_plain and self._driver.blocking and not (thread.pinned or thread.backlog):
            actions = self._predict(self._state, observation)
            return actions if type(actions) is list else self._driver.launch(actions)
        return self.infer(observation)

    async def infer(self, observation: Observation) -> list[Action]:
        state, thread = self._state, self._thread
        if self.batches:
            caller = self._instance.batch_caller
            row = Row(self._predictor, state, observation, context=self._context(state))
            if caller.isolates or state.episode.prefetches:
                row.payload = self._payload_for(state, observation)
            actions, state.answered_at = await caller.batcher.ask(row, state.answered_at)
        elif self._is_async or (self._driver.blocking and not (thread.pinned or thread.backlog)):
            actions = self._predict(state, observation)
            if type(actions) is not list:
                actions = await self._driver.launch(actions)
        else:
            actions = await self._driver.call(thread, self._predict, state, observation)
        return actions if state.ensemble is None else [state.ensemble.blend(actions)]

    async def infer_again(self) -> list[Action]:
        """Ask once more about the step that `infer` has just had, as a client's prefetch may."""
        arguments = self._state, self._state.payload, self._context(self._state)
        actions: list[Action] = await self._driver.call(self._thread, self._ask, *arguments)
        return actions

    async def infer_ahead(self, observation: Observation, *, seen: bool) -> Awaitable[list[Action]]:
        state = self._state
        if not seen:
            self._payload_for(state, observation)
        if context := self._context(state):
            context["info"] = snapshot(context["info"])  # the env goes on, and may write to it
        if self._is_async:
            return self._driver.launch(self._ask(state, state.payload, context))
        return self._driver.submit(self._thread, self._ask, state, state.payload, context)

    def _adapt_observation(self, state: EpisodeState, observation: Observation) -> Payload:
        if self.batches:
            return batch_payload([state], [observation])
        return super()._adapt_observation(state, observation)

    def _context(self, state: EpisodeState) -> Context | None:
        return state.next_context() if self._predictor.takes_context else None

    def _predict(self, state: EpisodeState, observation: Observation) -> _Actions:
        if not self._is_simple:
            return self._ask(state, self._payload_for(state, observation), self._context(state))
        # The same for a plain predict(observation), without the calls that would change nothing.
        if state.adapter is not None:
            observation = state.adapter.transform_obs(observation)
        try:
            result = state.call_with(self._function, observation)
        except Exception as error:
            self._predictor.explain(error, observation)
            raise
        if type(result) is CoroutineType:
            return _only_row(self._predictor.await_answer(state.call, result, observation, 1))
        return [result]

    def _ask(self, state: EpisodeState, payload: Payload, context: Context | None) -> _Actions:
        rows = self._predictor.ask(state.call, payload, [context] if self.batches else context, 1)
        return rows[0] if isinstance(rows, list) else _only_row(rows)


def _call_hook(call: CallWrapper, hook: EpisodeHook, episode: Episode) -> object:
    result = call(hook, episode.id)
    return wrapped(call, result) if type(result) is CoroutineType else result


async def _only_row(rows: Coroutine[Any, Any, Answers]) -> list[Action]:
    return (await rows)[0]


class WatchingModelPort(LocalModelPort):
    """The port of a policy object that does not say whether it keeps an episode's state on itself.

    Its episodes overlap until a prediction is seen to change it. That episode then has the model
    to itself, and the others that are open must begin again. Watching takes time, so unless
    `always` is set or the method is async, it begins only once another episode is opened.
    """

    def __init__(
        self,
        instance: ModelInstance,
        predictor: Predictor,
        spec: BoundSpec,
        *,
        always: bool,
        has_siblings: Callable[[], bool] | None,
    ) -> None:
        """`has_siblings` says if its run has other episodes open, which may need it to step."""
        super().__init__(instance, predictor, spec)
        assert instance.changes is not None
        self._changes, self._watching = instance.changes, always or self._is_async
        self._has_siblings = has_siblings or (lambda: instance.capacity.held > 1)

    def _play_again(self) -> PlayAgain:
        message = f"another episode has changed the model, so {self.capacity.advice}"
        return PlayAgain(message, one_at_a_time=True)

    def _needs_lock(self, episode: Episode) -> bool:
        self._has_predicted = False
        unwatched = None if self._watching else self._start_watching
        others = self._lock.overlap(episode, self._changes, self._caller(), unwatched)
        if others is not None:
            if others or self._watching:
                self._watch(self._state)
            return False
        self.capacity.resize(1)
        if self._has_siblings() and self._lock.locked:  # by waiting, it could stop the holder
            raise self._play_again()
        return True

    def _watch(self, state: EpisodeState) -> None:
        state.wrap_calls(partial(self._call_watched, state.episode))
        self._watching = True

    def _start_watching(self) -> bool:
        """Another episode has opened. Returns whether this one has changed the model so far."""
        if state := vars(self).get("_state"):  # it may have just ended, on another thread
            self._watch(state)
            if self._driver.busy:
                self._lock.unchecked = state.episode, self._changes
        return self._changes.changed()

    def _call_watched(
        self,
        episode: Episode,
        call: CallWrapper,
        function: Callable[..., object],
        *arguments: object,
    ) -> object:
        checked = self._lock.unchecked is not None and self._lock.check_unwatched_call(episode)
        if self._lock.changes_itself:
            if not self._lock.holds(episode):
                raise self._play_again()
            return call(function, *arguments)
        if not checked:
            self._changes.refresh()  # what others have changed says nothing of its predictions
        try:
            return call(function, *arguments)
        finally:
            if self._changes.changed():
                self._lock.changed_by(episode)

    def infer_eagerly(self, observation: Observation) -> list[Action] | Awaitable[list[Action]]:
        if self._watching:
            return self._infer_watched(observation)
        self._has_predicted = True
        actions = LocalModelPort.infer_eagerly(self, observation)
        if self._watching and self._changes.changed():  # another thread opened one meanwhile
            self._lock.changed_by(self._state.episode)
        return actions

    def infer(self, observation: Observation) -> Coroutine[Any, Any, list[Action]]:
        if self._watching:
            return self._infer_watched(observation)
        self._has_predicted = True
        return LocalModelPort.infer(self, observation)

    async def _infer_watched(self, observation: Observation) -> list[Action]:
        try:
            actions = await super().infer(observation)
        except PlayAgain:
            self.capacity.resize(1)
            if self._has_predicted:
                raise
            await self.begin_episode(self._state.episode)
            actions = await super().infer(observation)
        self._has_predicted = self._instance.has_predicted = True
        limit = 1 if self._lock.changes_itself else math.inf
        if self.capacity.provisional or self.capacity.limit != limit:
            self.capacity.resize(limit)
        return actions
