"""What the model's side remembers during one episode."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from rlmesh._data.values import Action, Payload, map_leaves
from rlmesh._episode.ports import Episode
from rlmesh._models.methods import Context
from rlmesh._models.rows import stack_rows
from rlmesh._random_streams import RandomStreams, predict_seed
from rlmesh._runtime.thread_modes import CallWrapper
from rlmesh.adapters import Adapter

T = TypeVar("T")


def call_plainly(function: Callable[..., T], *arguments: object) -> T:
    return function(*arguments)


def _timed(episode: Episode, call: CallWrapper, *arguments: object) -> object:
    began = time.perf_counter()
    try:
        return call(*arguments)
    finally:
        episode.add_work(time.perf_counter() - began)


class Ensemble:
    """Temporal ensembling: each step's action is the average of every chunk that reached it."""

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self._chunks: list[deque[Action]] = []  # what is left of each, oldest first

    def blend(self, chunk: list[Action]) -> Action:
        """This step's action, given the chunk just predicted. The oldest chunk weighs most."""
        self._chunks = [*filter(None, self._chunks), deque(chunk)]
        weights = np.exp(-self._decay * np.arange(len(self._chunks)))

        def average(votes: object) -> object:
            if not (isinstance(votes, np.ndarray) and votes.dtype.kind == "f"):
                raise ValueError(f"ensembling averages actions, so they must be floats: {votes!r}")
            return np.average(votes, axis=0, weights=weights).astype(votes.dtype)

        return map_leaves(average, stack_rows([left.popleft() for left in self._chunks]))


class EpisodeState:
    """One episode's frame stacks, random stream and `context["state"]`.

    It is kept apart from the port because a cancelled call may go on running after its episode has
    ended, and must not touch the next one.
    """

    def __init__(
        self,
        episode: Episode,
        adapter: Adapter | None,
        ensemble_decay: float | None = None,
        streams: RandomStreams | None = None,
    ) -> None:
        self.episode = episode
        self.call: CallWrapper = call_plainly
        """Every call of the user's code for this episode goes through this."""
        self.call_with: CallWrapper = call_plainly
        """The same, but faster, for a call with one argument."""
        if streams is not None and episode.seed is not None:
            stream = streams.new(predict_seed(episode.seed, 0))
            self.call, self.call_with = stream.call, stream.call_with
        if episode.worked is not None:
            self.wrap_calls(partial(_timed, episode))
        self.unbatched = False
        """Whether the model must be asked about it alone."""
        self.adapter = adapter and adapter.fork()
        self.ensemble = None if ensemble_decay is None else Ensemble(ensemble_decay)
        self.payload: Payload = None
        """A copy of the model's latest input, if a prefetch may ask about the same step again."""
        self.answered_at: float | None = None
        """When a batch last answered it."""
        self._users_state: dict[str, Any] = {}
        self._predictions = 0

    def wrap_calls(self, wrapper: CallWrapper) -> None:
        """From now on, calls are made as `wrapper(call, function, *arguments)`."""
        self.call = self.call_with = partial(wrapper, self.call)

    def next_context(self) -> Context:
        """The `context` argument of the next prediction."""
        index, seed = self._predictions, self.episode.seed
        self._predictions += 1
        return {
            "episode_id": self.episode.id,
            "episode_seed": seed,
            "info": self.episode.info,
            "predict_index": index,
            "predict_seed": None if seed is None else predict_seed(seed, index),
            "state": self._users_state,
        }
