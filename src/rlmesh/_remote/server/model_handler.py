"""Carries out the predictions for one env of one client, and keeps that env's open episodes.

Everything here runs in the model server's scheduler, so nothing needs a lock.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlmesh._core.meta import read_map
from rlmesh._core.wire import Writer
from rlmesh._data.values import Action, Observation
from rlmesh._envs.vector import batch_of, row_of
from rlmesh._episode.ports import Episode
from rlmesh._models.binding import ModelBinding
from rlmesh._models.local_port import LocalModelPort
from rlmesh._remote.server.session import RequestError
from rlmesh._remote.wire.messages import (
    EpisodeInfo,
    ObservationHistoryFrame,
    PredictRequest,
    ResolveAdapterRequest,
)
from rlmesh._remote.wire.schema import EXACT_VALUES, MODEL_SESSION, VIEW
from rlmesh._remote.wire.space_codec import projection_codecs
from rlmesh._remote.wire.value_codec import Codecs
from rlmesh._runtime.future import is_failure
from rlmesh._runtime.scheduler import gather

_MAX_EPISODES = 1 << 16
_now = time.perf_counter_ns
_History = list[tuple[int, Observation]]
"""The steps that a client has played from a chunk since it last asked, with their observations."""


@dataclass(slots=True, eq=False)
class _OpenEpisode:
    """An episode that a client has asked about and not yet ended, with its port on a replica."""

    episode: Episode
    port: LocalModelPort
    replica: int
    begun: bool = False
    busy: bool = False
    dropped: bool = False
    """Whether the client has ended it. If it is `busy`, it ends after that prediction."""
    next_step: int | None = None
    unplayed: deque[Action] = field(default_factory=deque)
    """The raw actions that the client still holds, for an adapter that reads the previous one."""


class PredictHandler:
    """Answers predictions with a model that is bound to one env. `spec` is that env's EnvSpec."""

    def __init__(
        self, binding: ModelBinding, spec: Any, request: ResolveAdapterRequest, load: list[int]
    ) -> None:
        """`load` counts the open episodes on each replica, over all handlers."""
        self._binding, self._load, self._contract = binding, load, binding.spec.contract
        self._codecs = Codecs(binding.spec.contract, spec)
        self.projection = binding.spec.projection if VIEW in request.extensions else None
        if self.projection is not None:
            self._codecs.observations = projection_codecs(self.projection)
        self.extensions = [
            name for name in (EXACT_VALUES, MODEL_SESSION, VIEW) if name in request.extensions
        ]
        self._exact = EXACT_VALUES in self.extensions
        self.history_keys = binding.spec.adapter.history_keys() if binding.spec.adapter else ()
        self.takes_history = bool(self.history_keys) and request.delivers_history
        if self.history_keys and binding.chunked and not request.delivers_history:
            raise ValueError("this model must see every step, so a chunk needs delivers_history")
        self._episodes: dict[str, _OpenEpisode] = {}
        self.may_take_turns = binding.takes_turns or binding.watched

    @property
    def max_episodes(self) -> int:
        """How many episodes may be open at once, or 0 for no limit."""
        return self._binding.replicas if self._binding.takes_turns else 0

    def _find_or_open(
        self, episode_id: str, seed: int | None = None, *, prefetches: bool = False
    ) -> _OpenEpisode:
        """The open episode with that id. A new one goes to the replica with the least load."""
        if episode_id not in self._episodes:
            if len(self._episodes) >= _MAX_EPISODES:
                raise RequestError("BUSY", f"{_MAX_EPISODES} episodes are open; end some of them")
            replica = self._load.index(min(self._load))
            self._load[replica] += 1
            episode = Episode(
                seed, episode_id, prefetches=prefetches, projected=self.projection is not None
            )
            has_session = MODEL_SESSION in self.extensions
            port = self._binding.port(
                replica, (lambda: len(self._episodes) > 1) if has_session else None
            )
            self._episodes[episode_id] = _OpenEpisode(episode, port, replica)
        return self._episodes[episode_id]

    def _read_rows(self, message: PredictRequest | ObservationHistoryFrame) -> list[Observation]:
        """The observation of each episode that the message names."""
        ids = [row.episode_id for row in message.episode_info]
        if not ids or not all(ids) or len(set(ids)) < len(ids):
            raise RequestError("INVALID_REQUEST", "each row needs an episode id of its own")
        try:
            value = self._codecs.observations[len(ids)].decode(message.observation)
        except ValueError as error:
            raise RequestError("INVALID_REQUEST", error) from None
        if len(ids) == 1:
            return [value]
        return [row_of(self._codecs.observations.space, value, row) for row in range(len(ids))]

    async def predict(self, request: PredictRequest, times: list[int]) -> list[Writer]:
        """The encoded actions of each step. It adds to `times` before and after the model works."""
        observations = self._read_rows(request)
        if len(observations) > self._binding.max_episodes:
            raise RequestError("INVALID_REQUEST", self._binding.advice)
        if self.takes_history and request.step is None:
            raise RequestError("INVALID_REQUEST", "this model must see every step, so send `step`")
        histories: dict[str, _History] = {}
        for frame in request.history:
            for row, observation in zip(frame.episode_info, self._read_rows(frame), strict=True):
                histories.setdefault(row.episode_id, []).append((frame.step, observation))
        times.append(_now())
        if len(observations) == 1 and not histories:  # the usual request, which needs no gather
            results = [
                await self._predict_row(request.episode_info[0], request, observations[0], [])
            ]
        else:
            results = await gather(
                self._predict_row(row, request, observation, histories.get(row.episode_id, []))
                for row, observation in zip(request.episode_info, observations, strict=True)
            )
        times.append(_now())
        for result in results:
            if isinstance(result, BaseException):
                raise result
        codec, space = self._codecs.actions[len(results)], self._contract.action_space
        steps = (
            results[0]
            if len(results) == 1
            else (batch_of(space, rows) for rows in zip(*results, strict=False))
        )
        try:
            return [codec.encode(action, self._exact) for action in steps]
        except ValueError as error:
            raise RequestError("INTERNAL", error) from None

    async def _predict_row(
        self, row: EpisodeInfo, request: PredictRequest, observation: Observation, history: _History
    ) -> Any:
        """One episode's actions, or else its error, which is returned and not raised.

        Raising it would cut the other rows off inside a batch.
        """
        try:
            seed = row.seed % 2**64 if row.unsigned_seed and row.seed is not None else row.seed
            state = self._find_or_open(row.episode_id, seed, prefetches=request.prefetches)
            if state.busy:
                raise RequestError("BUSY", f"episode {row.episode_id} has a prediction in progress")
            state.busy = True
            try:
                state.episode.info = read_map(row.info)
                if not state.begun:
                    await self._begin(state)
                return (
                    []
                    if state.dropped
                    else await self._infer(state, request.step, observation, history)
                )
            finally:
                state.busy = False
                if state.dropped:
                    await self._end(state)
        except BaseException as error:
            if not is_failure(error):
                raise
            return error

    async def _begin(self, state: _OpenEpisode) -> None:
        await state.port.begin_episode(state.episode)
        state.begun = True

    async def _infer(
        self, state: _OpenEpisode, step: int | None, observation: Observation, history: _History
    ) -> list[Action]:
        """Show the adapter the steps in `history`, and then infer from this one."""
        port, prefetches = state.port, state.episode.prefetches
        if prefetches and step is not None and step + 1 == state.next_step:
            raws = await port.infer_again()
            state.unplayed.extend(raws if self.history_keys else ())
            return [port.preview_action(raw) for raw in raws]
        if self.takes_history:
            assert step is not None
            steps = [number for number, _ in history] + [step]
            first = steps[0] if state.next_step is None else state.next_step
            if steps != list(range(first, first + len(steps))):
                raise RequestError(
                    "INVALID_REQUEST", f"expected steps from {first} on, got {steps[:20]}"
                )
            for _, earlier in history:
                port.observe(earlier)
                if state.unplayed:
                    port.adapt_action(state.unplayed.popleft())
        raws = await port.infer(observation)
        state.next_step = None if step is None else step + 1
        if self.history_keys:
            state.unplayed = deque([*(state.unplayed if prefetches else ()), *raws])
            port.adapt_action(state.unplayed.popleft())
        return [port.preview_action(raw) for raw in raws]

    async def _end(self, state: _OpenEpisode) -> None:
        try:
            if not (state.begun or self._binding.watched):  # a watched model has no end hook
                await self._begin(state)
            if state.begun:
                await state.port.end_episode()
        finally:
            self._load[state.replica] -= 1

    async def end_episodes(self, ids: Sequence[str] = ()) -> None:
        """End episodes, all of them by default. One that is mid-prediction ends after it."""
        for name in ids if ids and MODEL_SESSION in self.extensions else ():
            self._find_or_open(
                name
            )  # if it ended before its first prediction, the model must still hear
        ending = [
            state
            for name in ids or list(self._episodes)
            if (state := self._episodes.pop(name, None))
        ]
        failure = None
        for state in ending:
            state.dropped = True
        for state in [state for state in ending if not state.busy]:
            try:
                await self._end(state)
            except Exception as error:
                failure = failure or error
        if failure:
            raise failure
