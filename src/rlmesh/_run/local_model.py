"""A model in this process, as a port: its adapter, and what it may know of the episode."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import CoroutineType
from typing import Any

import numpy as np

from rlmesh import spaces
from rlmesh._run.driver import Driver
from rlmesh._run.ensemble import Ensemble
from rlmesh._run.methods import predict_seed
from rlmesh._run.pending import Pending
from rlmesh._run.ports import Episode
from rlmesh._run.predictor import Predictor
from rlmesh._run.rows import stack_rows
from rlmesh._values import snapshot
from rlmesh.adapters import Adapter


class _Memory:
    """One episode's state on the model's side. A cancelled call may outlive its episode."""

    def __init__(self, episode: Episode, adapter: Adapter | None, decay: float | None) -> None:
        self.episode = episode
        self.adapter = adapter and adapter.fork()
        self.ensemble = None if decay is None else Ensemble(decay)
        self.payload: Any = None
        self._state: dict[str, Any] = {}
        self._calls = 0

    def next_context(self) -> dict[str, Any]:
        index, seed = self._calls, self.episode.seed
        self._calls += 1
        return {
            "episode_id": self.episode.id,
            "episode_seed": seed,
            "info": self.episode.info,
            "predict_index": index,
            "predict_seed": None if seed is None else predict_seed(seed, index),
            "state": self._state,
        }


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


class LocalModel:
    def __init__(
        self, predictor: Predictor, adapter: Adapter | None, action_space: Any, driver: Driver
    ) -> None:
        self._fit = _fitter(action_space)
        self._predictor, self._adapter, self._driver = predictor, adapter, driver
        self._parts, self._worker = predictor.parts, predictor.parts.worker
        self._stateful = self._parts.on_episode_end is not None and not predictor.takes_context
        self._simple = predictor.method.name == "predict" and not predictor.takes_context
        self._function = predictor.method.function
        self._batched = predictor.method.batched
        self._is_async = inspect.iscoroutinefunction(predictor.method.function)
        self._memory: _Memory

    async def begin(self, episode: Episode) -> None:
        self._memory = _Memory(episode, self._adapter, self._parts.ensemble)
        if self._stateful:
            finished = await self._parts.turns.take(episode, blocking=self._driver.blocking)
            try:
                if finished:
                    await self._announce_end(finished)
            except BaseException:
                self._parts.turns.give_up(episode)
                raise

    async def end(self) -> None:
        episode = self._memory.episode
        del self._memory
        try:
            if not self._stateful or self._parts.turns.holds(episode):
                await self._announce_end(episode)
        finally:
            if self._stateful:
                self._parts.turns.give_up(episode)

    async def _announce_end(self, episode: Episode) -> None:
        if self._parts.on_episode_end is not None:
            await self._driver.call(self._worker, self._parts.on_episode_end, episode.id)

    def _prepare(self, memory: _Memory, observation: Any) -> Any:
        adapter = memory.adapter
        if not self._batched:
            return observation if adapter is None else adapter.transform_obs(observation)
        if adapter is None:
            return stack_rows([observation])
        return Adapter.transform_obs_batch([adapter], [observation])

    def _context(self, memory: _Memory) -> Any:
        if not self._predictor.takes_context:
            return None
        return [memory.next_context()] if self._batched else memory.next_context()

    def _think(self, memory: _Memory, observation: Any) -> Any:
        """The actions, or a coroutine that gives them."""
        if not self._simple:
            payload = self._prepare(memory, observation)
            if memory.episode.prefetches:
                memory.payload = snapshot(payload)
            return self._ask(payload, self._context(memory))
        # The same for a plain predict(observation), without the calls that would change nothing.
        if memory.adapter is not None:
            observation = memory.adapter.transform_obs(observation)
        try:
            result = self._function(observation)
        except Exception as error:
            self._predictor.explain(error, observation)
            raise
        return (
            self._await_answer(result, observation) if type(result) is CoroutineType else [result]
        )

    def _ask(self, payload: Any, context: Any) -> Any:
        result = self._predictor.call(payload, context)
        if type(result) is CoroutineType:
            return self._await_answer(result, payload)
        return self._predictor.actions(result, 1)[0]

    async def _await_answer(self, answer: Any, payload: Any) -> list[Any]:
        try:
            result = await answer
        except Exception as error:
            self._predictor.explain(error, payload)
            raise
        return self._predictor.actions(result, 1)[0]

    async def infer(self, observation: Any) -> list[Any]:
        memory, worker = self._memory, self._worker
        if self._is_async or (self._driver.blocking and not (worker.pinned or worker.backlog)):
            actions = self._think(memory, observation)
            if type(actions) is not list:
                actions = await self._driver.launch(actions)
        else:
            actions = await self._driver.call(worker, self._think, memory, observation)
        return actions if memory.ensemble is None else [memory.ensemble.blend(actions)]

    async def infer_ahead(self, observation: Any, *, seen: bool) -> Pending[list[Any]]:
        memory = self._memory
        payload = memory.payload if seen else snapshot(self._prepare(memory, observation))
        context = self._context(memory)
        if self._is_async:
            return self._driver.launch(self._ask(payload, context))
        return self._worker.submit(self._ask, payload, context)

    def observe(self, observation: Any) -> None:
        if self._memory.adapter is not None:
            self._memory.adapter.observe(observation)

    def ready(self, action: Any) -> Any:
        adapter = self._memory.adapter
        if adapter is None:
            return action
        return self._fit(adapter.transform_action(action))
