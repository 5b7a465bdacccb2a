"""A model in this process, bound to one horizon: from payloads to lists of raw actions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CoroutineType
from typing import Any

from rlmesh._data.frameworks import Framework, to_numpy
from rlmesh._data.values import signature, snapshot
from rlmesh._models.changes import ChangeDetector
from rlmesh._models.episode_lock import EpisodeLock
from rlmesh._models.methods import PredictMethod, choose
from rlmesh._models.rows import split_rows
from rlmesh._random_streams import RandomStreams
from rlmesh._rlmesh import add_note
from rlmesh._runtime.owner_thread import OwnerThread
from rlmesh._runtime.thread_modes import CallWrapper, wrapped


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelParts:
    """All that the loop needs of a Model."""

    methods: Mapping[str, PredictMethod]
    reset: Callable[[str], object] | None
    end_hooks: Sequence[Callable[[str], object]]
    """These and `reset` are given the episode's id."""
    stateless: bool | None
    """As the model declares. With None, it is judged by its hooks and by watching it."""
    changes: ChangeDetector | None
    """None for a plain function, which holds nothing."""
    streams: RandomStreams
    native_chunk: int | None
    chunk_start: int
    ensemble: float | None
    framework: Framework | None
    inputs: Any
    """The input tree of its spec, if it has one."""
    worker: OwnerThread
    turns: EpisodeLock


class Predictor:
    def __init__(
        self,
        parts: ModelParts,
        horizon: int,
        warn: Callable[[str], None],
        *,
        tuple_actions: bool,
        batch: bool,
    ) -> None:
        self.parts, self.has_many_lanes = parts, batch
        blends = parts.ensemble is not None
        self.method = method = choose(parts.methods, chunk=horizon > 1 or blends, batch=batch)
        self.kind = method.name, horizon, tuple_actions
        """Predictors of one kind can share a batch."""
        self.takes_context = method.takes("context")
        hooked = bool(parts.reset or parts.end_hooks)
        self.keeps_state = hooked if parts.stateless is None else not parts.stateless
        """Whether it is known beforehand to hold one episode at a time."""
        unknown = parts.stateless is None and not (hooked or method.batched)
        self.watched = unknown and parts.changes is not None
        """Whether that is to be learnt by seeing if a prediction changes it."""
        self.chunked = method.chunked and horizon > 1
        self.is_simple = method.name == "predict" and not (
            self.takes_context or parts.framework or batch
        )
        # The model may write its next answer into the same buffer, for another lane or step.
        self._copies = batch or method.chunked or method.batched
        self._tuple_actions = tuple_actions
        self._stop: int | None = parts.chunk_start + horizon
        self._asked = parts.chunk_start + horizon
        if blends:
            _check_ensemble(parts, method, horizon)
            self._stop, self._asked = None, parts.native_chunk or 1
        elif not method.chunked and horizon > 1:
            warn(
                f"execution_horizon={horizon}, but the model has no predict_chunk or "
                "predict_chunk_batch: running un-chunked"
            )
        elif method.chunked and parts.native_chunk and self._asked > parts.native_chunk:
            start = f" from chunk_start={parts.chunk_start}" if parts.chunk_start else ""
            raise ValueError(
                f"execution_horizon={horizon}{start} is more than the model's "
                f"native_chunk={parts.native_chunk}"
            )

    def ask(self, call: CallWrapper, payload: Any, context: Any, rows: int) -> Any:
        """For each row, the actions to play; or, if the model is async, a coroutine of that."""
        if self.parts.framework is not None:
            payload = self.parts.framework.from_numpy(payload)
        try:
            result = call(self.method.call, payload, self._asked, context)
        except Exception as error:
            self.explain(error, payload)
            raise
        if type(result) is CoroutineType:
            return self.await_answer(call, result, payload, rows)
        return self._actions(result, rows)

    async def await_answer(
        self, call: CallWrapper, answer: Any, payload: Any, rows: int
    ) -> list[list[Any]]:
        try:
            result = await wrapped(call, answer)
        except Exception as error:
            self.explain(error, payload)
            raise
        return self._actions(result, rows)

    def explain(self, error: Exception, payload: Any) -> None:
        add_note(error, f"{self.method.name} was given {signature(payload)}")

    def _actions(self, result: Any, rows: int) -> list[list[Any]]:
        if self.parts.framework is not None:
            result = to_numpy(result)
        name, results = self.method.name, [snapshot(result) if self._copies else result]
        if self.method.batched:
            results = split_rows(results[0], name, tuple_is_tree=self._tuple_actions)
            if len(results) != rows:
                raise ValueError(f"{name} was given {rows} rows but returned {len(results)}")
        if not self.method.chunked:
            return [[action] for action in results]
        return [self._playable(chunk) for chunk in results]

    def _playable(self, chunk: Any) -> list[Any]:
        name, parts = self.method.name, self.parts
        actions = split_rows(chunk, name, tuple_is_tree=self._tuple_actions)
        if not actions:
            raise ValueError(f"{name} returned an empty chunk")
        if parts.native_chunk not in (None, len(actions)):
            raise ValueError(
                f"{name} returned {len(actions)} actions, but the model declares "
                f"native_chunk={parts.native_chunk}"
            )
        if len(actions) <= parts.chunk_start:
            raise ValueError(
                f"{name} returned {len(actions)} actions, which leaves none to play from "
                f"chunk_start={parts.chunk_start}"
            )
        return actions[parts.chunk_start : self._stop]


def _check_ensemble(parts: ModelParts, method: PredictMethod, horizon: int) -> None:
    if not method.chunked:
        raise ValueError("ensemble_decay averages overlapping chunks, so it needs a predict_chunk")
    if horizon > 1:
        raise ValueError(
            f"ensemble_decay predicts at every step, so execution_horizon must be 1, not {horizon}"
        )
    if method.takes("execution_horizon") and not parts.native_chunk:
        raise ValueError(
            f"with ensemble_decay, set native_chunk= to say what horizon {method.name} is asked for"
        )
