"""Calls a model on a batch, so that no episode's fault or randomness reaches another episode."""

from __future__ import annotations

import copy
import inspect
import logging
import random
import time
from collections import defaultdict, deque
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlmesh._data.values import Action, Observation, Payload, signature, snapshot
from rlmesh._episode.ports import Episode
from rlmesh._episode.resources import LaneCounter
from rlmesh._models.batcher import Batcher
from rlmesh._models.core import ModelCore
from rlmesh._models.episode_state import EpisodeState, call_plainly
from rlmesh._models.methods import Context
from rlmesh._models.predictor import Answers, Predictor
from rlmesh._models.rows import join_batches, stack_rows
from rlmesh._random_streams import RandomStreams
from rlmesh._rlmesh import PlayAgain
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.future import is_failure
from rlmesh._runtime.owner_thread import OwnerThread
from rlmesh._runtime.thread_modes import CallWrapper
from rlmesh.adapters import Adapter, ModelSpec

Outcome = list[Action] | BaseException

_log = logging.getLogger("rlmesh")
_MOST_SAVED, _MOST_SUSPECTS = 1 << 18, 4096
_STATE_LOST = (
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
    state: EpisodeState
    observation: Observation = None
    payload: Payload = None
    context: Context | None = None


def batch_payload(states: list[EpisodeState], observations: list[Observation]) -> Payload:
    """The model's input for these episodes' observations, with a row for each."""
    if adapters := [state.adapter for state in states if state.adapter is not None]:
        return Adapter.transform_obs_batch(adapters, observations)
    return stack_rows(observations)


def _backup_of(state: dict[str, Any]) -> dict[str, Any] | None:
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


class BatchCaller:
    """Answers the batches that its `batcher` gathers for one instance of a model."""

    def __init__(
        self,
        model: ModelCore,
        thread: OwnerThread,
        streams: RandomStreams,
        driver: Driver,
        lanes: LaneCounter | None,
    ) -> None:
        self.batcher = Batcher(self._answer, lanes)
        self.isolates = lanes is None or lanes.survives_errors
        """Whether a row's failure is kept from the others. Rows then come with their payloads."""
        self._thread, self._driver = thread, driver
        self._inputs = model.spec.input if isinstance(model.spec, ModelSpec) else None
        self._has_batched = False  # until it has, it may turn out to draw
        self._draws = False  # from a global generator
        self._batch_stream = streams.new(None)
        self._suspects: deque[int | None] = deque(maxlen=_MOST_SUSPECTS)

    def is_suspect(self, episode: Episode) -> bool:
        """Whether it replays an episode of a failed batch. Alone, only the guilty one will fail."""
        if suspect := episode.seed in self._suspects:
            self._suspects.remove(episode.seed)
        return suspect

    async def _answer(self, rows: list[Row]) -> list[Outcome]:
        """Split the rows into groups that can share a call, and make those calls."""
        usual = self._has_batched and not (self.isolates or self._draws)
        if len(rows) == 1 or (usual and all(row.predictor is rows[0].predictor for row in rows)):
            return await self._call_safely(rows)
        alike: dict[object, list[Row]] = defaultdict(list)
        for row in rows:
            if row.payload is None:
                row.payload = batch_payload([row.state], [row.observation])
            alone = row.state.unbatched or (self._draws and row.state.episode.seed is not None)
            alike[row if alone else (row.predictor.kind, signature(row.payload))].append(row)
        outcomes: dict[Row, Outcome] = {}
        for group in alike.values():
            outcomes.update(zip(group, await self._call_safely(group), strict=True))
        return [outcomes[row] for row in rows]

    async def _call_safely(self, rows: list[Row]) -> list[Outcome]:
        """One row may spoil a batch. Each is then asked for again, from its state before."""
        states: list[dict[str, Any]] = [row.context["state"] if row.context else {} for row in rows]
        copies = self.isolates and len(rows) > 1
        backups = [{} if not state else _backup_of(state) if copies else None for state in states]
        try:
            return [*await self._call(rows)]
        except _DrewInBatch:
            self._draws = True
            _log.warning(_DRAWS)
        except BaseException as error:
            if not (is_failure(error) if self.isolates else isinstance(error, Exception)):
                raise
            if not copies:
                return [error] * len(rows)
            _log.warning("a batch failed, so its rows are asked for one by one", exc_info=error)
        outcomes: list[Outcome] = []
        for row, state, backup in zip(rows, states, backups, strict=True):
            if backup is None or row.payload is None:
                self._suspects.append(row.state.episode.seed)
                outcomes.append(PlayAgain(_STATE_LOST))
            else:
                state.clear()
                state.update(backup)
                outcomes += await self._call_safely([row])
        return outcomes

    async def _call(self, rows: list[Row]) -> Answers:
        call, began = rows[0].state.call, time.perf_counter()
        if len(rows) > 1:
            seeded = any(row.state.episode.seed is not None for row in rows)
            call = self._batch_stream.call if seeded else call_plainly
        self._batch_stream.used = False
        answers: Answers
        if inspect.iscoroutinefunction(rows[0].predictor.method.function):
            asked = self._predict(rows, call)
            answers = asked if isinstance(asked, list) else await self._driver.launch(asked)
        else:
            answers = await self._driver.call(self._thread, self._predict, rows, call)
        if self._batch_stream.used:
            raise _DrewInBatch
        if len(rows) > 1:
            self._has_batched, share = True, (time.perf_counter() - began) / len(rows)
            for row in rows:
                row.state.episode.add_work(share)
        return answers

    def _predict(
        self, rows: list[Row], call: CallWrapper
    ) -> Answers | Coroutine[Any, Any, Answers]:
        if rows[0].payload is None:
            payload = batch_payload([row.state for row in rows], [row.observation for row in rows])
        elif len(rows) > 1:
            payload = join_batches([row.payload for row in rows], self._inputs)
        else:
            payload = rows[0].payload
        return rows[0].predictor.ask(call, payload, [row.context for row in rows], len(rows))
