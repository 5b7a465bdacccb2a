"""One episode's state on the model's side. It is an object of its own, as a cancelled call may
outlive its episode."""

from __future__ import annotations

from typing import Any

from rlmesh._run.ensemble import Ensemble
from rlmesh._run.methods import predict_seed
from rlmesh._run.ports import Episode
from rlmesh.adapters import Adapter


class Memory:
    def __init__(self, episode: Episode, adapter: Adapter | None, decay: float | None) -> None:
        self.episode = episode
        self.adapter = adapter and adapter.fork()
        self.ensemble = None if decay is None else Ensemble(decay)
        self.payload: Any = None
        """A copy of the latest, if a prefetch may ask about the same step again."""
        self.answered: float | None = None
        """When it last left a batch."""
        self._state: dict[str, Any] = {}
        self._calls = 0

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
