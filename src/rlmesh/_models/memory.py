"""One episode's state on the model's side. It is an object of its own, as a cancelled call may
outlive its episode."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rlmesh._episode.ports import Episode
from rlmesh._models.ensemble import Ensemble
from rlmesh._random_streams import RandomStreams, predict_seed
from rlmesh._runtime.thread_modes import CallWrapper
from rlmesh.adapters import Adapter


def call_plainly(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _timed(episode: Episode, call: CallWrapper, *arguments: Any) -> Any:
    began = time.perf_counter()
    try:
        return call(*arguments)
    finally:
        episode.add_work(time.perf_counter() - began)


class EpisodeState:
    def __init__(
        self, episode: Episode, adapter: Adapter | None, decay: float | None, streams: RandomStreams
    ) -> None:
        self.episode = episode
        self.call: CallWrapper = call_plainly
        """Every call of the user's code for this episode goes through this."""
        self.call_with: CallWrapper = call_plainly
        """The same, for a call with one argument."""
        if episode.seed is not None:
            stream = streams.new(predict_seed(episode.seed, 0))
            self.call, self.call_with = stream.call, stream.call_with
        if episode.worked is not None:
            self.wrap_calls(partial(_timed, episode))
        self.unbatched = False
        """Whether the model must be asked about it alone."""
        self.adapter = adapter and adapter.fork()
        self.ensemble = None if decay is None else Ensemble(decay)
        self.payload: Any = None
        """A copy of the latest, if a prefetch may ask about the same step again."""
        self.answered: float | None = None
        """When it last left a batch."""
        self._state: dict[str, Any] = {}
        self._calls = 0

    def wrap_calls(self, wrapper: CallWrapper) -> None:
        """From now on they are made as `wrapper(call, function, *arguments)`."""
        self.call = self.call_with = partial(wrapper, self.call)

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
