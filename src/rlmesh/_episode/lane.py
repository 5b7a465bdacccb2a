"""The episode: reset, predict, step. Every way of running an evaluation goes through here.

Invariants:
- `episode` is set from the model's `begin` to its `end`, which is called exactly once.
- `step` needs a `reset` that finished and no interruption since: a cancelled step may still have
  advanced the env.
- The model hears of every step exactly once: by `infer`, `infer_ahead` or `observe`.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from rlmesh._core.tally import Tally
from rlmesh._data.contract import TRIAL_INDEX
from rlmesh._episode.ports import DistantEnv, EnvPort, Episode, ModelPort, Served
from rlmesh._rlmesh import Cancelled
from rlmesh._runtime.driver import Driver
from rlmesh.results.telemetry import Telemetry

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class EpisodeRules:
    """How an episode is played. One that reaches a limit is truncated, not failed."""

    max_steps: int = 2**63 - 1
    max_seconds: float = math.inf
    stop_on_success: bool = False
    prefetch_lead: int = 0
    unwatched: bool = False
    """Nobody but the model sees the observations, and nobody can step in between steps."""
    among_others: bool = False
    """It waits for other lanes, so only the work done for it counts towards `max_seconds`."""


class Lane:
    def __init__(
        self, env: EnvPort, model: ModelPort, driver: Driver, telemetry: Telemetry
    ) -> None:
        self.env = env
        self.episode: Episode | None = None
        self.done = self.cut_short = False
        self.step_observer: Callable[[Any, bool], Awaitable[bool]] | None = None
        """Given each observation and whether it is the last, says whether to end the episode."""
        self._model, self._driver = model, driver
        self.capacity, self.batches = model.capacity, model.batches
        self._reset_series = telemetry.series("env.reset")
        self._series = [
            telemetry.series(op) for op in ("model.predict", "env.step", "runner.round")
        ]
        self._queue: deque[Any] = deque()
        self._ahead: Awaitable[list[Any]] | None = None
        self._steppable = False
        self._distant = env if isinstance(env, DistantEnv) else None
        self.may_continue_inline = env.contract.num_envs == 1 and not getattr(env, "stays", False)
        self._start_tally(EpisodeRules())

    def _start_tally(self, rules: EpisodeRules) -> None:
        predict, step, whole = self._series
        self._lead, self._stop_on_success = rules.prefetch_lead, rules.stop_on_success
        # A time cap is checked between steps, so it too needs them one by one.
        self._plans = self._distant and rules.unwatched and rules.max_seconds == math.inf
        self._max_seconds = rules.max_seconds
        seconds = math.inf if rules.among_others else rules.max_seconds
        self.tally = Tally(predict, step, whole, rules.max_steps, seconds, rules.stop_on_success)

    async def reset(
        self, seed: int | None, trial: int | None, rules: EpisodeRules
    ) -> tuple[Any, dict[str, Any]]:
        await self.end()
        if self._driver.stopped:
            self._driver.raise_stop()
        self._driver.clear_cleanup_deadline()
        episode = Episode(seed, prefetches=rules.prefetch_lead > 0)
        if rules.among_others and rules.max_seconds < math.inf:
            episode.worked = 0.0
        episode.projected = rules.unwatched and await self._agree_on_view()
        episode.keeps_observations = self._model.keeps_observations
        wanted = trial is not None and self.env.contract.wants_trial_index
        began = time.perf_counter_ns()
        observation, episode.info = await self.env.reset(
            episode, {TRIAL_INDEX: trial} if wanted else None
        )
        self._reset_series.add(time.perf_counter_ns() - began)
        await self._begin(episode, rules)
        self._steppable, self.cut_short = True, False
        if self.step_observer is not None:
            await self.unclocked(self.step_observer(observation, False))
        return observation, episode.info

    async def _agree_on_view(self) -> bool:
        # For each episode, as another session on the same handle may have set a view of its own.
        if self._distant is None or (view := self._model.view) is None:
            return False
        return await self._distant.use_projection(view)

    async def _begin(self, episode: Episode, rules: EpisodeRules) -> None:
        await self._model.begin(episode)
        self.episode, self.done = episode, False
        self._start_tally(rules)

    async def predict(self, observation: Any) -> Any:
        if self._driver.stopped:
            self._driver.raise_stop()
        if self.episode is None:  # the caller steps an env of its own
            await self._begin(Episode(), EpisodeRules())
        queue, model = self._queue, self._model
        self.tally.start()
        if self._lead:
            return await self._predict_and_prefetch(observation)
        if queue:
            model.observe(observation)
            raw, replayed = queue.popleft(), True
        else:
            actions, replayed = await model.infer(observation), False
            raw = actions[0]
            if len(actions) > 1:
                queue.extend(actions[1:])
        action = model.ready(raw) if model.adapts_actions else raw
        if queue and self._plans:
            self._plan()
        self.tally.predicted(replayed)
        return action

    def _plan(self) -> None:
        """Let the env play the rest of the chunk in the next step's round trip."""
        assert self._distant is not None
        if not self._distant.steps_ahead:
            return
        actions, room = [], self.tally.max_steps - self.tally.steps - 1
        with contextlib.suppress(Exception):  # it will be raised when its step comes
            for raw in itertools.islice(self._queue, room):
                actions.append(self._model.preview(raw))
        every, stop = self._model.sees_every_step, self._stop_on_success
        self._distant.plan(actions, every_observation=every, stop_on_success=stop)

    async def _predict_and_prefetch(self, observation: Any) -> Any:
        queue, model = self._queue, self._model
        replayed, seen = bool(queue), False
        if not queue and self._ahead is not None:
            queue.extend(await self._ahead)
            self._ahead = None
        elif not queue:
            queue.extend(await model.infer(observation))
            seen = True
        raw = queue.popleft()
        if self._ahead is None and len(queue) <= self._lead:
            self._ahead = await model.infer_ahead(observation, seen=seen)
        elif not seen:
            model.observe(observation)
        action = model.ready(raw)
        self.tally.predicted(replayed)
        return action

    async def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._driver.stopped:
            self._driver.raise_stop()
        episode, tally = self.episode, self.tally
        if episode is None or not self._steppable:
            raise RuntimeError(
                "the episode is done; call reset() before step()"
                if self.done
                else "no episode is in progress; call reset() before step()"
            )
        tally.start()
        observation, reward, terminated, truncated, info = await self.env.step(action)
        at_limit = tally.stepped(reward, info)
        episode.info = info
        if episode.worked is not None and episode.worked >= self._max_seconds:
            at_limit = True
        if self.step_observer is not None:
            ended = bool(terminated or truncated or at_limit)
            self.cut_short = (
                await self.unclocked(self.step_observer(observation, ended)) and not ended
            )
            at_limit |= self.cut_short
        if not (terminated or truncated or at_limit):
            return observation, tally.last_reward, False, False, info
        self.done = True
        self._steppable = False
        return (
            observation,
            tally.last_reward,
            bool(terminated),
            bool(truncated or not terminated),
            info,
        )

    async def finish(self, observation: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Play the episode out. Returns its last step."""
        while True:
            action = await self.predict(observation)
            del observation  # so that a large one is freed before the next arrives
            last = await self.step(action)
            if self.done:
                return last
            observation = last[0]
            del last

    def rest(self) -> None:
        """The episode is done, but its caller may take any time to end it."""
        self._model.rest()

    async def end(self) -> None:
        """End the open episode for the model, if there is one."""
        self._steppable = False
        if self.episode is None:
            return
        self._queue.clear()
        if self._ahead is not None:
            # It runs to its end, so that the model's calls do not depend on timing.
            with contextlib.suppress(Exception):
                await self._ahead
        self.episode = self._ahead = None
        await self._model.end()

    async def unclocked(self, watching: Awaitable[T]) -> T:
        """Being watched or filmed must not use up an episode's time."""
        self.tally.start()
        result = await watching
        self.tally.excuse()
        return result

    def twin(self) -> Lane:
        """On the same ports, for work that is to leave no trace in the telemetry."""
        return Lane(self.env, self._model, self._driver, Telemetry())

    async def explain(self, error: Exception) -> None:
        """Add what the env's port knows of the cause, such as how a worker died."""
        if explain := getattr(self.env, "explain", None):
            await explain(error)

    async def reconnect(self) -> None:
        for port in (self.env, self._model):
            if isinstance(port, Served):
                await port.reconnect()

    async def fail(self, error: BaseException) -> None:
        """Called when a reset, predict or step made by hand has raised."""
        interrupted = isinstance(error, Cancelled) or not isinstance(error, Exception)
        if interrupted and not isinstance(error, GeneratorExit):
            await self._driver.clean_up([self.end], error)
