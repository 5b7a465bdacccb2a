"""The policy behind RANDOM_SAMPLE, as a port."""

from __future__ import annotations

import copy
from typing import Any

from rlmesh._episode.ports import Episode
from rlmesh._episode.resources import Capacity
from rlmesh._random_streams import predict_seed
from rlmesh._runtime.future import Future
from rlmesh.adapters._projection import ObservationProjection


class RandomModel:
    """Samples the action space, from the episode's seed."""

    view: ObservationProjection | None = None
    sees_every_step = adapts_actions = batches = keeps_observations = False

    def __init__(self, action_space: Any) -> None:
        if action_space is None:
            raise ValueError("RANDOM_SAMPLE needs an env that has an action_space")
        self.capacity = Capacity()
        self._unseeded = self._space = action_space
        self._seeded = copy.deepcopy(action_space)

    async def begin(self, episode: Episode) -> None:
        self._space = self._unseeded
        if episode.seed is not None:
            self._space = self._seeded
            # Not the seed itself: the env would draw the very same numbers, and be guessed right.
            self._space.seed(predict_seed(episode.seed, 0))

    async def infer(self, observation: Any) -> list[Any]:
        return [self._space.sample()]

    async def infer_ahead(self, observation: Any, *, seen: bool) -> Future[list[Any]]:
        ahead = Future[list[Any]]()
        ahead.finish(await self.infer(observation))
        return ahead

    def observe(self, observation: Any) -> None:
        pass

    def ready(self, action: Any) -> Any:
        return action

    preview = ready

    def rest(self) -> None:
        pass

    async def end(self) -> None:
        pass
