"""One instance of a model at work: its thread, its turns, and the batches that it is called on."""

from __future__ import annotations

import copy
import inspect
import logging
import random
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlmesh._run.batcher import Batcher
from rlmesh._run.crowd import Crowd
from rlmesh._run.driver import Driver
from rlmesh._run.memory import Memory
from rlmesh._run.pending import is_failure
from rlmesh._run.predictor import ModelParts, Predictor
from rlmesh._run.rows import join_batches, stack_rows
from rlmesh._values import signature, snapshot
from rlmesh.adapters import Adapter

_log = logging.getLogger("rlmesh")
_MOST_SAVED = 1 << 18
_SPOILT = (
    "a batch shared with other clients failed, and this episode's state is too large or not plain "
    "enough to be put back; the server's log has the cause"
)


@dataclass(slots=True, eq=False)
class Row:
    """One episode's share of a batch: an observation, or the payload already made of it."""

    predictor: Predictor
    memory: Memory
    observation: Any = None
    payload: Any = None
    context: Any = None


def batch_payload(memories: list[Memory], observations: list[Any]) -> Any:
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


class Engine:
    def __init__(self, parts: ModelParts, driver: Driver, crowd: Crowd | None) -> None:
        """`crowd` is a run's lanes. A server has none: its rows come from strangers."""
        self.parts, self.driver, self.shared = parts, driver, crowd is None
        self.isolates = crowd is None or crowd.survives_errors
        """Whether a row's failure is kept from the others. Rows then come with their payloads."""
        self.batcher = Batcher(self._answer, crowd)

    async def _answer(self, rows: list[Row]) -> list[Any]:
        if not self.isolates:
            if all(row.predictor is rows[0].predictor for row in rows):
                return await self._call_for_all(rows)
            for row in rows:  # they are of several tasks, each with an adapter of its own
                if row.payload is None:
                    row.payload = batch_payload([row.memory], [row.observation])
        call = self._call_for_strangers if self.isolates else self._call_for_all
        alike: dict[object, list[Row]] = defaultdict(list)
        for row in rows:
            form = signature(row.payload) if len(rows) > 1 else None
            alike[row.predictor.kind, form].append(row)
        answers: dict[Row, Any] = {}
        for group in alike.values():
            answers.update(zip(group, await call(group), strict=True))
        return [answers[row] for row in rows]

    async def _call_for_all(self, rows: list[Row]) -> list[Any]:
        try:
            return await self._call(rows)
        except Exception as error:
            return [error] * len(rows)

    async def _call_for_strangers(self, rows: list[Row]) -> list[Any]:
        """One row may spoil a batch. The others are then asked again, from their state before."""
        mixed = len(rows) > 1
        states: list[Any] = [row.context["state"] if row.context else {} for row in rows]
        saved = [_saved(state) if mixed else None for state in states]
        try:
            return await self._call(rows)
        except BaseException as error:
            if not is_failure(error):
                raise
            if not mixed or (None in saved and len({row.predictor for row in rows}) == 1):
                return [error] * len(rows)
            _log.warning("a batch failed, so its rows are asked for one by one", exc_info=error)
        answers: list[Any] = []
        for row, state, before in zip(rows, states, saved, strict=True):
            if before is None:
                answers.append(RuntimeError(_SPOILT))
            else:
                state.clear()
                state.update(before)
                answers += await self._call_for_strangers([row])
        return answers

    async def _call(self, rows: list[Row]) -> list[Any]:
        if inspect.iscoroutinefunction(rows[0].predictor.method.function):
            answers: list[Any] = await self.driver.launch(self._think(rows))
        else:
            answers = await self.driver.call(self.parts.worker, self._think, rows)
        return answers

    def _think(self, rows: list[Row]) -> Any:
        predictor = rows[0].predictor
        if rows[0].payload is None:
            payload = batch_payload([row.memory for row in rows], [row.observation for row in rows])
        elif len(rows) > 1:
            payload = join_batches([row.payload for row in rows], self.parts.inputs)
        else:
            payload = rows[0].payload
        return predictor.ask(payload, [row.context for row in rows], len(rows))
