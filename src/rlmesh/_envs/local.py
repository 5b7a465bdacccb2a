"""An env in this process, as a port."""

from __future__ import annotations

import threading
import types
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from rlmesh._core.checked_env import CheckedEnv
from rlmesh._core.tally import as_reward
from rlmesh._data.values import snapshot
from rlmesh._envs.env import Env
from rlmesh._envs.foreign import core_of
from rlmesh._envs.leaf_rules import checker_for
from rlmesh._envs.validator import ValueValidator, validation_policy
from rlmesh._episode.ports import SHARED_ENV, EnvPort, Episode, Transition, VectorEnvPort
from rlmesh._runtime.attached import Attached
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.future import AwaitInTask
from rlmesh._runtime.owner_thread import OwnerThread
from rlmesh.results.run import Advisories


@types.coroutine
def _one_turn() -> Generator[None, None, None]:
    yield  # which is all that asyncio.sleep(0) does


_occupant_of = Attached(lambda name: types.SimpleNamespace(port=None))


def _checked(env: Env, advisories: Advisories) -> CheckedEnv:
    contract, auditor = env.contract, ValueValidator(validation_policy(), advisories.warn)
    rows = contract.num_envs
    total: Callable[[Any], float] = as_reward if rows == 1 else np.sum
    return CheckedEnv(
        env,
        checker_for("observation", contract.observation_space, rows, auditor.observed),
        checker_for("action", contract.action_space, rows, auditor.commanded),
        lambda reward: auditor.rewarded(total(reward)),
        snapshot,
    )


class LocalEnvPort(EnvPort, VectorEnvPort):
    """An env in this process. Its values are checked, and it is called on its own thread."""

    def __init__(self, env: Env, worker: OwnerThread, driver: Driver) -> None:
        self.contract = env.contract
        self._env, self._worker, self._driver = env, worker, driver
        # It may hold an OpenGL context on the caller's thread. Anywhere else its frames are black.
        self.is_thread_bound = env.renders and not worker.pinned
        self._occupant = _occupant_of(core_of(env.source))
        self._key, self._thread = object(), 0

    def check_values(self, advisories: Advisories) -> None:
        """Begin a session's use, before its first reset. Lesser faults go to `advisories`."""
        self._checked = _checked(self._env, advisories)

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` on the thread where this env lives."""
        if not self.is_thread_bound:
            return await self._driver.call(self._worker, function, *arguments)
        return function(*arguments)

    async def _breathe(self) -> None:
        if self.is_thread_bound and not self._driver.blocking:
            await AwaitInTask(_one_turn())
            if self._driver.stopped:
                self._driver.raise_stop()

    def _occupy(self) -> None:
        self._occupant.port, self._thread = self._key, threading.get_ident()

    async def reset(
        self, episode: Episode, options: dict[str, Any] | None
    ) -> tuple[Any, dict[str, Any]]:
        self._checked.copies_observations = episode.keeps_observations
        return await self.reset_batch(episode.seed, options)

    async def reset_batch(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, Any]:
        await self._breathe()
        self._occupy()
        start: tuple[Any, Any] = await self.call(self._checked.reset, seed, options)
        return start

    async def step(self, action: Any) -> Transition:
        if self._occupant.port is not self._key:
            raise RuntimeError(SHARED_ENV)
        if self._driver.blocking and not (self._worker.pinned or self._worker.backlog):
            return self._checked.step(action)
        await self._breathe()
        transition: Transition = await self.call(self._checked.step, action)
        return transition

    async def render(self, lane: int = 0) -> Any:
        # Hooks render from inside a run, on a driver of their own, so ours has no say here.
        if self._worker.pinned and not self._worker.is_current:
            return await self._worker.submit(self._env.render, lane)
        if self.is_thread_bound and self._thread not in (0, threading.get_ident()):
            raise RuntimeError(
                "this env renders only on the thread that steps it; under a sync run, call "
                "render() from a plain hook, not an async one"
            )
        return self._env.render(lane)
