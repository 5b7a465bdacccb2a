"""The port of a policy object that does not say whether it keeps an episode's state on itself.

Its episodes overlap until a prediction is seen to change it. That episode then has the model to
itself, and the others that are open must begin again. A run of one lane is not watched until some
other run or session opens an episode on the same policy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from rlmesh._episode.ports import Episode
from rlmesh._models.changes import ChangeDetector
from rlmesh._models.engine import Engine
from rlmesh._models.episode_lock import EpisodeLock, advice
from rlmesh._models.local_model import Fitting, LocalModel
from rlmesh._models.memory import EpisodeState
from rlmesh._models.predictor import Predictor
from rlmesh._rlmesh import PlayAgain
from rlmesh._runtime.thread_modes import CallWrapper


def _spoilt(turns: EpisodeLock) -> PlayAgain:
    message = f"another episode has changed the model, so {advice(turns.name)}"
    return PlayAgain(message, one_at_a_time=True)


class WatchedModel(LocalModel):
    def __init__(self, engine: Engine, predictor: Predictor, fitting: Fitting) -> None:
        super().__init__(engine, predictor, fitting)
        assert engine.parts.changes is not None
        self._changes: ChangeDetector = engine.parts.changes
        self._watching = predictor.has_many_lanes
        self.has_siblings: Callable[[], bool] = lambda: engine.capacity.held > 1
        """Whether its run has other episodes open, which may be unable to step without it."""

    def _needs_turn(self, episode: Episode) -> bool:
        turns, self._has_predicted = self._parts.turns, False
        unwatched = None if self._watching else self._start_watching
        others = turns.overlap(episode, self._changes, self._caller(), unwatched)
        if others is not None:
            if others or self._watching:
                self._watch(self._memory)
            return False
        self.capacity.resize(1)
        if self.has_siblings() and turns.is_taken:  # by waiting, it could stop the one that has it
            raise _spoilt(turns)
        return True

    def _watch(self, memory: EpisodeState) -> None:
        memory.wrap_calls(partial(self._call_watched, memory.episode))
        self._watching = True

    def _start_watching(self) -> bool:
        """Another episode has opened. Returns whether this one has changed the model so far."""
        if memory := vars(self).get("_memory"):  # it may have just ended, on another thread
            self._watch(memory)
        return self._changes.changed()

    def _call_watched(
        self, episode: Episode, call: CallWrapper, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        turns = self._parts.turns
        if turns.changes_itself:
            if not turns.holds(episode):
                raise _spoilt(turns)
            return call(function, *arguments)
        # What others have changed says nothing of its predictions. But as a second run begins, a
        # prediction of the first may still be under way unwatched.
        if self._has_predicted or self._predictor.has_many_lanes:
            self._changes.refresh()
        try:
            return call(function, *arguments)
        finally:
            if self._changes.changed():
                turns.changed_by(episode)

    def infer(self, observation: Any) -> Coroutine[Any, Any, list[Any]]:
        if self._watching:
            return self._infer_watched(observation)
        self._has_predicted = True
        return LocalModel.infer(self, observation)

    async def _infer_watched(self, observation: Any) -> list[Any]:
        try:
            actions = await super().infer(observation)
        except PlayAgain:
            self.capacity.resize(1)
            if self._has_predicted:
                raise
            await self.begin(self._memory.episode)
            actions = await super().infer(observation)
        self._has_predicted = self._engine.has_predicted = True
        self.capacity.resize(1 if self._parts.turns.changes_itself else math.inf)
        return actions
