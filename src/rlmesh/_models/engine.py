"""One instance of a model at work: its thread, its turns, and the batches that it is called on."""

from __future__ import annotations

import copy
import inspect
import logging
import random
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlmesh._data.values import signature, snapshot
from rlmesh._episode.ports import Episode
from rlmesh._episode.resources import Capacity, LaneCounter
from rlmesh._models.batcher import Batcher
from rlmesh._models.memory import EpisodeState, call_plainly
from rlmesh._models.predictor import ModelParts, Predictor
from rlmesh._models.rows import join_batches, stack_rows
from rlmesh._rlmesh import PlayAgain
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.future import is_failure
from rlmesh._runtime.thread_modes import CallWrapper
from rlmesh.adapters import Adapter

_log = logging.getLogger("rlmesh")
_MOST_SAVED, _MOST_SUSPECTS = 1 << 18, 4096
_SPOILT = (
    "a batch that this episode shared with others had to be abandoned, and its state is too large "
    "or not plain enough to be put back; play the episode again"
)
_DRAWS = (
    "the model draws from a global random generator, so it is asked about one episode at a time, "
    'which lets each follow its seed. To keep batches, draw each row from context["predict_seed"]'
)


@dataclass(slots=True, eq=False)
class Row:
    """One episode's share of a batch: an observation, or the payload already made of it."""

    predictor: Predictor
    memory: EpisodeState
    observation: Any = None
    payload: Any = None
    context: Any = None


def batch_payload(memories: list[EpisodeState], observations: list[Any]) -> Any:
    adapters = [memory.adapter for memory in memories if memory.adapter is not None]
    return (
        Adapter.transform_obs_batch(adapters, observations)
        if adapters
        else stack_rows(observations)
    )


def _saved(state: dict[str, Any]) -> dict[str, Any] | None:
    """A copy to go back to, if the state is plain data and small enough to copy for every call."""
    size, copier, unseen = 0, snapshot, list[Any](state.values())
    while unseen and size <= _MOST_SAVED:
        item = unseen.pop()
        size += 64 + getattr(item, "nbytes", 0)
        if type(item) in (dict, list, tuple, deque):
            unseen += item.values() if type(item) is dict else item
        elif isinstance(item, np.random.Generator | np.random.RandomState | random.Random):
            copier = copy.deepcopy  # type: ignore[assignment]
        elif not (isinstance(item, int | float | str | bytes | None) or hasattr(item, "nbytes")):
            return None
    return copier(state) if size <= _MOST_SAVED else None


class _DrewInBatch(Exception):
    """The rows of a batch took their random numbers from one stream."""


class Engine:
    def __init__(self, parts: ModelParts, driver: Driver, lane_counter: LaneCounter | None) -> None:
        """`lane_counter` is a run's lanes. A server has none: its rows come from strangers."""
        self.parts, self.driver, self.shared, self.lane_counter = (
            parts,
            driver,
            lane_counter is None,
            lane_counter,
        )
        self.isolates = lane_counter is None or lane_counter.survives_errors
        """Whether a row's failure is kept from the others. Rows then come with their payloads."""
        self.batcher, self.capacity = Batcher(self._answer, lane_counter), Capacity()
        self.has_predicted = False
        """Until it has, on several rows if it takes batches, little is assumed of it."""
        self._draws = False  # from a global generator
        self._batch_stream = parts.streams.new(None)
        self._suspects: deque[int | None] = deque(maxlen=_MOST_SUSPECTS)

    def is_suspect(self, episode: Episode) -> bool:
        """Whether it replays an episode of a failed batch. Alone, only the guilty one will fail."""
        if suspect := episode.seed in self._suspects:
            self._suspects.remove(episode.seed)
        return suspect

    async def _answer(self, rows: list[Row]) -> list[Any]:
        usual = self.has_predicted and not (self.isolates or self._draws)
        if len(rows) == 1 or (usual and all(row.predictor is rows[0].predictor for row in rows)):
            return await self._call_safely(rows)
        alike: dict[object, list[Row]] = defaultdict(list)
        for row in rows:
            if row.payload is None:
                row.payload = batch_payload([row.memory], [row.observation])
            alone = row.memory.unbatched or (self._draws and row.memory.episode.seed is not None)
            alike[row if alone else (row.predictor.kind, signature(row.payload))].append(row)
        answers: dict[Row, Any] = {}
        for group in alike.values():
            answers.update(zip(group, await self._call_safely(group), strict=True))
        return [answers[row] for row in rows]

    async def _call_safely(self, rows: list[Row]) -> list[Any]:
        """One row may spoil a batch. Each is then asked for again, from its state before."""
        states: list[Any] = [row.context["state"] if row.context else {} for row in rows]
        copies = self.isolates and len(rows) > 1
        saved = [{} if not state else _saved(state) if copies else None for state in states]
        try:
            return await self._call(rows)
        except _DrewInBatch:
            self._draws = True
            _log.warning(_DRAWS)
        except BaseException as error:
            if not (is_failure(error) if self.isolates else isinstance(error, Exception)):
                raise
            if not copies:
                return [error] * len(rows)
            _log.warning("a batch failed, so its rows are asked for one by one", exc_info=error)
        answers: list[Any] = []
        for row, state, before in zip(rows, states, saved, strict=True):
            if before is None or row.payload is None:
                self._suspects.append(row.memory.episode.seed)
                answers.append(PlayAgain(_SPOILT))
            else:
                state.clear()
                state.update(before)
                answers += await self._call_safely([row])
        return answers

    async def _call(self, rows: list[Row]) -> list[Any]:
        call, began = rows[0].memory.call, time.perf_counter()
        if len(rows) > 1:
            seeded = any(row.memory.episode.seed is not None for row in rows)
            call = self._batch_stream.call if seeded else call_plainly
        self._batch_stream.used = False
        if inspect.iscoroutinefunction(rows[0].predictor.method.function):
            answers: list[Any] = await self.driver.launch(self._think(rows, call))
        else:
            answers = await self.driver.call(self.parts.worker, self._think, rows, call)
        if self._batch_stream.used:
            raise _DrewInBatch
        if len(rows) > 1:
            self.has_predicted, share = True, (time.perf_counter() - began) / len(rows)
            for row in rows:
                row.memory.episode.add_work(share)
        return answers

    def _think(self, rows: list[Row], call: CallWrapper) -> Any:
        predictor = rows[0].predictor
        if rows[0].payload is None:
            payload = batch_payload([row.memory for row in rows], [row.observation for row in rows])
        elif len(rows) > 1:
            payload = join_batches([row.payload for row in rows], self.parts.inputs)
        else:
            payload = rows[0].payload
        return predictor.ask(call, payload, [row.context for row in rows], len(rows))
