"""A model paired with one client's env, and that env's episodes.

Everything here runs in the model server's scheduler, so nothing needs a lock.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rlmesh._core.meta import read_map
from rlmesh._envs.vector import batch_of, row_of
from rlmesh._episode.ports import Episode
from rlmesh._models.binding import ModelBinding
from rlmesh._models.local_port import LocalModelPort
from rlmesh._remote.wire.errors import Declined
from rlmesh._remote.wire.schema import EXACT_VALUES, MODEL_SESSION, VIEW
from rlmesh._remote.wire.space_codec import view_codecs
from rlmesh._remote.wire.value_codec import Codecs
from rlmesh._runtime.future import is_failure
from rlmesh._runtime.scheduler import gather

_MOST_EPISODES = 1 << 16


@dataclass(slots=True, eq=False)
class _Play:
    episode: Episode
    port: LocalModelPort
    replica: int
    begun: bool = False
    busy: bool = False
    dropped: bool = False
    next_step: int | None = None
    unplayed: deque[Any] = field(default_factory=deque)
    """The raw actions that the client still holds, for an adapter that reads the previous one."""


class Route:
    def __init__(self, binding: ModelBinding, spec: Any, request: Any, load: list[int]) -> None:
        """`load` counts the open episodes on each replica, over all routes."""
        self._binding, self._load, self._contract = binding, load, binding.spec.contract
        self._codecs = Codecs(binding.spec.contract, spec)
        self.projection = binding.spec.projection if VIEW in request.extensions else None
        if self.projection is not None:
            self._codecs.observations = view_codecs(self.projection)
        self.extensions = [
            name for name in (EXACT_VALUES, MODEL_SESSION, VIEW) if name in request.extensions
        ]
        self._exact = EXACT_VALUES in self.extensions
        self.history_keys = binding.spec.adapter.history_keys() if binding.spec.adapter else ()
        self.takes_history = bool(self.history_keys) and request.delivers_history
        if self.history_keys and binding.chunked and not request.delivers_history:
            raise ValueError("this model must see every step, so a chunk needs delivers_history")
        self._plays: dict[str, _Play] = {}
        self.may_take_turns = binding.takes_turns or binding.watched

    @property
    def max_episodes(self) -> int:
        """0 is no limit."""
        return self._binding.replicas if self._binding.takes_turns else 0

    def _play(self, row: Any, *, prefetches: bool = False) -> _Play:
        if row.episode_id not in self._plays:
            if len(self._plays) >= _MOST_EPISODES:
                raise Declined("BUSY", f"{_MOST_EPISODES} episodes are open; end some of them")
            seed = row.seed % 2**64 if row.unsigned_seed and row.seed is not None else row.seed
            replica = self._load.index(min(self._load))
            self._load[replica] += 1
            episode = Episode(
                seed, row.episode_id, prefetches=prefetches, projected=self.projection is not None
            )
            ours = MODEL_SESSION in self.extensions
            port = self._binding.port(replica, (lambda: len(self._plays) > 1) if ours else None)
            self._plays[row.episode_id] = _Play(episode, port, replica)
        return self._plays[row.episode_id]

    def _rows(self, message: Any) -> list[Any]:
        ids = [row.episode_id for row in message.episode_info]
        if not ids or not all(ids) or len(set(ids)) < len(ids):
            raise Declined("INVALID_REQUEST", "each row needs an episode id of its own")
        try:
            value = self._codecs.observations[len(ids)].decode(message.observation)
        except ValueError as error:
            raise Declined("INVALID_REQUEST", error) from None
        if len(ids) == 1:
            return [value]
        return [row_of(self._codecs.observations.space, value, row) for row in range(len(ids))]

    async def predict(self, request: Any, clock: Callable[[], None]) -> list[Any]:
        """The encoded actions of each step. `clock` is called before and after the model's work."""
        observations = self._rows(request)
        if len(observations) > self._binding.max_episodes:
            raise Declined("INVALID_REQUEST", self._binding.advice)
        if self.takes_history and request.step is None:
            raise Declined("INVALID_REQUEST", "this model must see every step, so send `step`")
        pasts: dict[str, list[tuple[int, Any]]] = {}
        for frame in request.history:
            for row, observation in zip(frame.episode_info, self._rows(frame), strict=True):
                pasts.setdefault(row.episode_id, []).append((frame.step, observation))
        clock()
        results = await gather(
            self._attempt(row, request, observation, pasts.get(row.episode_id, []))
            for row, observation in zip(request.episode_info, observations, strict=True)
        )
        clock()
        if failure := next(
            (result for result in results if isinstance(result, BaseException)), None
        ):
            raise failure
        codec, space = self._codecs.actions[len(results)], self._contract.action_space
        steps = (
            results[0]
            if len(results) == 1
            else (batch_of(space, rows) for rows in zip(*results, strict=False))
        )
        try:
            return [codec.encode(action, self._exact) for action in steps]
        except ValueError as error:
            raise Declined("INTERNAL", error) from None

    async def _attempt(self, row: Any, request: Any, observation: Any, past: Any) -> Any:
        """Returns a failure instead of raising it, so that no row is cut off inside a batch."""
        try:
            play = self._play(row, prefetches=request.prefetches)
            if play.busy:
                raise Declined("BUSY", f"episode {row.episode_id} has a prediction in progress")
            play.busy = True
            try:
                play.episode.info = read_map(row.info)
                await self._begin(play)
                return (
                    []
                    if play.dropped
                    else await self._advance(play, request.step, observation, past)
                )
            finally:
                play.busy = False
                if play.dropped:
                    await self._end(play)
        except BaseException as error:
            if not is_failure(error):
                raise
            return error

    async def _begin(self, play: _Play) -> None:
        if not play.begun:
            await play.port.begin_episode(play.episode)
            play.begun = True

    async def _advance(
        self, play: _Play, step: int | None, observation: Any, past: Any
    ) -> list[Any]:
        port, prefetches = play.port, play.episode.prefetches
        if prefetches and step is not None and step + 1 == play.next_step:
            raws = await port.infer_again()
            play.unplayed.extend(raws if self.history_keys else ())
            return [port.preview_action(raw) for raw in raws]
        if self.takes_history:
            steps = [number for number, _ in past] + [step]
            first = steps[0] if play.next_step is None else play.next_step
            if steps != list(range(first, first + len(steps))):
                raise Declined(
                    "INVALID_REQUEST", f"expected steps from {first} on, got {steps[:20]}"
                )
            for _, earlier in past:
                port.observe(earlier)
                if play.unplayed:
                    port.adapt_action(play.unplayed.popleft())
        raws = await port.infer(observation)
        play.next_step = None if step is None else step + 1
        if self.history_keys:
            play.unplayed = deque([*(play.unplayed if prefetches else ()), *raws])
            port.adapt_action(play.unplayed.popleft())
        return [port.preview_action(raw) for raw in raws]

    async def _end(self, play: _Play) -> None:
        try:
            if play.begun or not self._binding.watched:  # which has no hook to hear of it
                await self._begin(play)
                await play.port.end_episode()
        finally:
            self._load[play.replica] -= 1

    async def drop(self, ids: list[str] | None = None) -> None:
        """End episodes, all of them by default. One that is mid-prediction ends after it."""
        for name in ids if ids and MODEL_SESSION in self.extensions else ():
            self._play(
                _Unseen(name)
            )  # it ended before its first prediction, and the model must hear
        plays = [play for name in ids or list(self._plays) if (play := self._plays.pop(name, None))]
        failure = None
        for play in plays:
            play.dropped = True
        for play in [play for play in plays if not play.busy]:
            try:
                await self._end(play)
            except Exception as error:
                failure = failure or error
        if failure:
            raise failure


@dataclass(frozen=True, slots=True)
class _Unseen:
    episode_id: str
    seed = unsigned_seed = None
