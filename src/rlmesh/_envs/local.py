"""An env in this process, as a port."""

from __future__ import annotations

import threading
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

import numpy as np

from rlmesh._core.checked_env import CheckedEnv, EnvStepper
from rlmesh._core.tally import as_reward
from rlmesh._data.values import Action, snapshot
from rlmesh._envs.env import Env
from rlmesh._envs.foreign import unwrap_env
from rlmesh._envs.leaf_rules import checker_for
from rlmesh._envs.validator import ValueValidator, validation_policy
from rlmesh._episode.ports import (
    SHARED_ENV,
    EnvPort,
    Episode,
    ResetOptions,
    Start,
    Transition,
    VectorEnvPort,
)
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.future import AwaitInTask
from rlmesh._runtime.owner_thread import OwnerThread, PerObject
from rlmesh.results.run import Advisories

T = TypeVar("T")


@types.coroutine
def _one_loop_turn() -> Generator[None, None, None]:
    yield  # which is all that asyncio.sleep(0) does


_claimant_of = PerObject(lambda name: types.SimpleNamespace(port=None))
"""Which port reset each env last. Two sessions that share an env find out by it."""


class _SkippingEnv(EnvStepper):
    """An env that can skip frames. Each step leaves out those that its episode says are unread."""

    def __init__(self, env: Env) -> None:
        self.contract, self.reset, self.episode = env.contract, env.reset, Episode()
        self._step_without = env.step_without

    def step(self, action: Action) -> Transition:
        return self._step_without(action, self.episode.unread)


def _checked(env: Env | _SkippingEnv, advisories: Advisories) -> CheckedEnv:
    """The env, with its values checked against its spaces and copied as the wire would."""
    contract, validator = env.contract, ValueValidator(validation_policy(), advisories.warn)
    rows = contract.num_envs
    total: Callable[[Any], float] = as_reward if rows == 1 else np.sum
    return CheckedEnv(
        env,
        checker_for("observation", contract.observation_space, rows, validator.check_observation),
        checker_for("action", contract.action_space, rows, validator.check_action),
        lambda reward: validator.check_reward(total(reward)),
        snapshot,
    )


class LocalEnvPort(EnvPort, VectorEnvPort):
    """An env in this process. Its values are checked, and it is called on its own thread."""

    def __init__(self, env: Env, owner: OwnerThread, driver: Driver) -> None:
        self.contract = env.contract
        self._env, self._owner, self._driver = env, owner, driver
        # It may hold an OpenGL context on the caller's thread. Anywhere else its frames are black.
        self.is_thread_bound = env.renders and not owner.pinned
        self._claimant = _claimant_of(unwrap_env(env.source))
        self._key, self._stepping_thread = object(), 0
        self._skipping = _SkippingEnv(env) if env.contract.skips_frames else None

    def check_values(self, advisories: Advisories) -> None:
        """Begin a session's use, before its first reset. Lesser faults go to `advisories`."""
        self._checked = _checked(self._skipping or self._env, advisories)

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function` on the thread where this env lives."""
        if not self.is_thread_bound:
            result: T = await self._driver.call(self._owner, function, *arguments)
            return result
        return function(*arguments)

    async def _yield_to_loop(self) -> None:
        """Let the caller's event loop run once, as a thread-bound env is about to block it."""
        if self.is_thread_bound and not self._driver.blocking:
            await AwaitInTask(_one_loop_turn())
            self._driver.raise_if_stopped()

    def _claim(self) -> None:
        """Mark the env as this port's, and note the thread that steps it."""
        self._claimant.port, self._stepping_thread = self._key, threading.get_ident()

    async def reset(self, episode: Episode, options: ResetOptions) -> Start:
        self._checked.copies_observations = episode.keeps_observations
        if self._skipping is not None:
            self._skipping.episode = episode
        return await self.reset_batch(episode.seed, options)

    async def reset_batch(
        self, seed: int | list[int | None] | None, options: ResetOptions
    ) -> Start:
        await self._yield_to_loop()
        self._claim()
        return await self.call(self._checked.reset, seed, options)

    def step_eagerly(self, action: Action) -> Transition | Awaitable[Transition]:
        on_the_spot = self._driver.blocking and not (self._owner.pinned or self._owner.backlog)
        if on_the_spot and self._claimant.port is self._key:
            return self._checked.step(action)
        return self.step(action)

    async def step(self, action: Action) -> Transition:
        if self._claimant.port is not self._key:
            raise RuntimeError(SHARED_ENV)
        await self._yield_to_loop()
        return await self.call(self._checked.step, action)

    async def render(self, lane: int = 0) -> object:
        # Hooks render from inside a run, on a driver of their own, so ours has no say here.
        if self._owner.pinned and not self._owner.is_current:
            return await self._owner.submit(self._env.render, lane)
        if self.is_thread_bound and self._stepping_thread not in (0, threading.get_ident()):
            raise RuntimeError(
                "this env renders only on the thread that steps it; under a sync run, call "
                "render() from a plain hook, not an async one"
            )
        return self._env.render(lane)
