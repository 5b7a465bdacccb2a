"""One instance of a model at work: its thread, its turns, and the batches that it is called on."""

from __future__ import annotations

import inspect
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from rlmesh._run.batcher import Batcher
from rlmesh._run.crowd import Crowd
from rlmesh._run.driver import Driver
from rlmesh._run.memory import Memory
from rlmesh._run.predictor import ModelParts, Predictor
from rlmesh._run.rows import join_batches, stack_rows
from rlmesh._values import signature
from rlmesh.adapters import Adapter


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


class Engine:
    def __init__(self, parts: ModelParts, driver: Driver, crowd: Crowd | None) -> None:
        """`crowd` is a run's lanes. A server has none: its rows come from strangers."""
        self.parts, self.driver, self.shared = parts, driver, crowd is None
        self.batcher = Batcher(self._answer, crowd)

    async def _answer(self, rows: list[Row]) -> list[Any]:
        if not self.shared:
            return await self._call(rows)
        alike: dict[object, list[Row]] = defaultdict(list)
        for row in rows:
            form = signature(row.payload) if len(rows) > 1 else None
            alike[row.predictor.kind, form].append(row)
        answers: dict[Row, Any] = {}
        for group in alike.values():
            answers.update(zip(group, await self._call_for_strangers(group), strict=True))
        return [answers[row] for row in rows]

    async def _call_for_strangers(self, rows: list[Row]) -> list[Any]:
        try:
            return await self._call(rows)
        except (Exception, SystemExit) as error:
            failure = error
        # One row may have spoilt the batch, so ask about each alone; but not where the failed call
        # could have left its mark on the episode's state.
        return [
            (await self._call_for_strangers([row]))[0]
            if len(rows) > 1 and not (row.context and row.context["state"])
            else failure
            for row in rows
        ]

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
