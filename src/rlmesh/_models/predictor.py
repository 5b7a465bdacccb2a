"""Calls one of a model's predict methods, and turns what it returns into actions to play."""

from __future__ import annotations

from collections.abc import Coroutine, Mapping
from types import CoroutineType
from typing import Any

from rlmesh._data.frameworks import Framework, to_numpy
from rlmesh._data.values import Action, Payload, signature, snapshot
from rlmesh._models.core import ModelCore
from rlmesh._models.methods import Context, PredictMethod, choose
from rlmesh._models.rows import split_chunk, split_rows
from rlmesh._rlmesh import add_note
from rlmesh._runtime.thread_modes import CallWrapper, wrapped

Answers = list[list[Action]]
"""For each row of a batch, the actions to play."""


class Predictor:
    """A model's best predict method for one horizon. Building it checks that the horizon fits."""

    def __init__(
        self,
        model: ModelCore,
        methods: Mapping[str, PredictMethod],
        horizon: int,
        *,
        tuple_actions: bool,
        many_lanes: bool,
    ) -> None:
        """`many_lanes` says that more than one episode may ask at once."""
        blends = model.ensemble_decay is not None
        self.method = method = choose(methods, chunk=horizon > 1 or blends, batch=many_lanes)
        self.kind = method.name, horizon, tuple_actions
        """Predictors of one kind can share a batch."""
        self.takes_context = method.takes("context")
        self.chunked = method.chunked and horizon > 1
        """Whether more than one action is played for each prediction."""
        self.chunk_length = horizon if model.native_chunk and self.chunked else None
        """How many actions each answer gives to play. Without `native_chunk`, it may be fewer."""
        self._framework = Framework.of(model._rlmesh_framework, model.device)
        self.is_simple = method.name == "predict" and not (
            self.takes_context or self._framework or many_lanes
        )
        """Whether the method can be called directly, as `ask` would add nothing."""
        # The model may write its next answer into the same buffer, for another lane or step.
        self._copies = many_lanes or method.chunked or method.batched
        self._tuple_actions, self._native_chunk = tuple_actions, model.native_chunk
        self._start, self._asked = model.chunk_start, model.chunk_start + horizon
        self._stop: int | None = self._asked
        if blends:
            _check_ensemble(model, method, horizon)
            self._stop, self._asked = None, model.native_chunk or 1
        elif method.chunked and model.native_chunk and self._asked > model.native_chunk:
            start = f" from chunk_start={model.chunk_start}" if model.chunk_start else ""
            raise ValueError(
                f"execution_horizon={horizon}{start} is more than the model's "
                f"native_chunk={model.native_chunk}"
            )

    def ask(
        self,
        call: CallWrapper,
        payload: Payload,
        context: Context | list[Context | None] | None,
        rows: int,
    ) -> Answers | Coroutine[Any, Any, Answers]:
        """Call the method through `call`. An async method gives a coroutine, yet to be run."""
        if self._framework is not None:
            payload = self._framework.from_numpy(payload)
        try:
            result = call(self.method.call, payload, self._asked, context)
        except Exception as error:
            self.explain(error, payload)
            raise
        if type(result) is CoroutineType:
            return self.await_answer(call, result, payload, rows)
        return self._actions(result, rows)

    async def await_answer(
        self, call: CallWrapper, answer: Coroutine[Any, Any, object], payload: Payload, rows: int
    ) -> Answers:
        """The second half of `ask`, for an async method."""
        try:
            result = await wrapped(call, answer)
        except Exception as error:
            self.explain(error, payload)
            raise
        return self._actions(result, rows)

    def explain(self, error: Exception, payload: Payload) -> None:
        """Add the shapes of the model's input to its error."""
        add_note(error, f"{self.method.name} was given {signature(payload)}")

    def _actions(self, result: object, rows: int) -> Answers:
        if self._framework is not None:
            result = to_numpy(result)
        name, results = self.method.name, [snapshot(result) if self._copies else result]
        if self.method.batched:
            results = split_rows(results[0], name, tuple_is_tree=self._tuple_actions)
            if len(results) != rows:
                raise ValueError(f"{name} was given {rows} rows but returned {len(results)}")
        if not self.method.chunked:
            return [[action] for action in results]
        return [self._playable(chunk) for chunk in results]

    def _playable(self, chunk: object) -> list[Action]:
        name = self.method.name
        actions = split_chunk(chunk, name, tuple_is_tree=self._tuple_actions)
        if self._native_chunk not in (None, len(actions)):
            raise ValueError(
                f"{name} returned {len(actions)} actions, but the model declares "
                f"native_chunk={self._native_chunk}"
            )
        if len(actions) <= self._start:
            raise ValueError(
                f"{name} returned {len(actions)} actions, which leaves none to play from "
                f"chunk_start={self._start}"
            )
        return actions[self._start : self._stop]


def _check_ensemble(model: ModelCore, method: PredictMethod, horizon: int) -> None:
    if not method.chunked:
        raise ValueError("ensemble_decay averages overlapping chunks, so it needs a predict_chunk")
    if horizon > 1:
        raise ValueError(
            f"ensemble_decay predicts at every step, so execution_horizon must be 1, not {horizon}"
        )
    if method.takes("execution_horizon") and not model.native_chunk:
        raise ValueError(
            f"with ensemble_decay, set native_chunk= to say what horizon {method.name} is asked for"
        )
