"""An env in this process, as a port."""

from __future__ import annotations

import types
from collections.abc import Callable, Generator
from typing import Any

from rlmesh._env import Env, Transition
from rlmesh._run.driver import Driver
from rlmesh._run.pending import InTask
from rlmesh._run.ports import Episode
from rlmesh._run.worker import Worker
from rlmesh._values import refuse_transposed_frames


@types.coroutine
def _one_turn() -> Generator[None, None, None]:
    yield  # which is all that asyncio.sleep(0) does


class LocalEnv:
    def __init__(self, env: Env, worker: Worker, driver: Driver) -> None:
        self.contract = env.contract
        self._env, self._worker, self._driver = env, worker, driver
        # It may hold an OpenGL context on the caller's thread. Anywhere else its frames are black.
        self._stays = env.renders and not worker.pinned
        self._frames_checked = False

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` on the thread where this env lives."""
        if not self._stays:
            return await self._driver.call(self._worker, function, *arguments)
        return function(*arguments)

    async def _breathe(self) -> None:
        if self._stays and not self._driver.blocking:
            await InTask(_one_turn())
            if self._driver.stopped:
                self._driver.raise_stop()

    async def reset(
        self, episode: Episode, options: dict[str, Any] | None
    ) -> tuple[Any, dict[str, Any]]:
        await self._breathe()
        observation, info = await self.call(self._env.reset, episode.seed, options)
        if not self._frames_checked:
            refuse_transposed_frames(self.contract.observation_space, observation)
            self._frames_checked = True
        return observation, info

    async def step(self, action: Any) -> Transition:
        if self._driver.blocking and not (self._worker.pinned or self._worker.backlog):
            return self._env.step(action)
        await self._breathe()
        transition: Transition = await self.call(self._env.step, action)
        return transition

    async def render(self) -> Any:
        # Hooks render from inside a run, on a driver of their own, so ours has no say here.
        if self._worker.pinned and not self._worker.is_current:
            return await self._worker.submit(self._env.render)
        return self._env.render()
