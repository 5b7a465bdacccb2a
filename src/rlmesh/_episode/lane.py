"""The episode: reset, predict, step. Every way of running an evaluation goes through here.

Invariants:
- `episode` is set from the model's `begin_episode` to its `end_episode`, which is called once.
- `step` needs a `reset` that finished and no interruption since: a cancelled step may still have
  advanced the env.
- The model hears of every step exactly once: by `infer`, `infer_ahead` or `observe`.
- Before each step, `episode.unread` holds only frames that nobody will read, then or later.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from rlmesh._core.tally import Tally
from rlmesh._data.contract import TRIAL_INDEX
from rlmesh._data.values import Action, Info, Observation, digest
from rlmesh._episode.frames import NO_FRAMES, Frames, FrameSchedule
from rlmesh._episode.ports import EnvPort, Episode, ModelPort, Start
from rlmesh._rlmesh import Cancelled
from rlmesh._runtime.driver import Driver
from rlmesh.results.telemetry import Telemetry

T = TypeVar("T")
Step = tuple[Observation, float, bool, bool, Info]
"""The observation, the reward, `terminated`, `truncated` and the info."""


class StepObserver(Protocol):
    """Looks on at a lane's episodes, as the viewer does."""

    def wants_frames(self) -> bool:
        """Whether it will look at the observation of the coming step."""

    async def observe(self, observation: Observation, *, whole: bool, ended: bool) -> bool:
        """Take an observation, whose frames are not to be read unless it is `whole`.

        Returns whether to end the episode.
        """


@dataclass(frozen=True, slots=True, kw_only=True)
class EpisodeRules:
    """How an episode is played. One that reaches a limit is truncated, not failed."""

    max_steps: int = 2**63 - 1
    max_seconds: float = math.inf
    stop_on_success: bool = False
    prefetch_lead: int = 0
    unwatched: bool = False
    """No hook reads the observations, so those that the model skips need not be sent."""
    watched_frames: Frames | None = None
    """The only frames that hooks read. With None, the caller may read any, and may render."""
    among_others: bool = False
    """It waits for other lanes, so only the work done for it counts towards `max_seconds`."""


class Lane:
    """One env's port and one model's, on which episodes are played one after another.

    It holds the rules of an episode: caps, success, and playing the actions of a chunk.
    """

    def __init__(
        self, env: EnvPort, model: ModelPort, driver: Driver, telemetry: Telemetry
    ) -> None:
        self.env = env
        self.episode: Episode | None = None
        self.done = self.cut_short = False
        self.step_observer: StepObserver | None = None
        self._model, self._driver = model, driver
        self.capacity, self.batches = model.capacity, model.batches
        self._reset_series = telemetry.series("env.reset")
        self._series = [
            telemetry.series(op) for op in ("model.predict", "env.step", "runner.round")
        ]
        self._queue: deque[Action] = deque()
        self._ahead: Awaitable[list[Action]] | None = None
        self._steppable = False
        self.may_continue_inline = env.contract.num_envs == 1 and not env.is_thread_bound
        self._start_tally(EpisodeRules())

    def _start_tally(self, rules: EpisodeRules) -> None:
        predict, step, whole = self._series
        self._lead, self._stop_on_success = rules.prefetch_lead, rules.stop_on_success
        unseen = self.step_observer is None
        # A time cap is checked between steps, and a render shows the latest, so those need the
        # steps one by one.
        in_one_go = unseen and rules.watched_frames is not None and rules.max_seconds == math.inf
        self._plans = self.env.can_step_ahead and in_one_go
        self._reads_every_step = self._model.sees_every_step or not rules.unwatched
        self._frames: FrameSchedule | None = None
        if self.env.contract.skips_frames and (watched := rules.watched_frames) is not None:
            frames, model = self.env.contract.frames, self._model
            self._frames = FrameSchedule(frames, model.reads, watched, model.chunk_length)
        self._max_seconds = rules.max_seconds
        seconds = math.inf if rules.among_others else rules.max_seconds
        self.tally = Tally(predict, step, whole, rules.max_steps, seconds, rules.stop_on_success)

    async def reset(
        self,
        seed: int | None,
        trial: int | None,
        rules: EpisodeRules,
        wait_for_model: Callable[[], Awaitable[None]] | None = None,
    ) -> Start:
        """End the open episode, if there is one, and begin another.

        `wait_for_model` is awaited between the env's reset and the model's.
        """
        await self.end()
        self._driver.raise_if_stopped()
        self._driver.clear_cleanup_deadline()
        episode = Episode(seed, prefetches=rules.prefetch_lead > 0)
        if rules.among_others and rules.max_seconds < math.inf:
            episode.worked = 0.0
        unwatched = rules.unwatched and self.step_observer is None
        episode.projected = unwatched and await self._agree_on_projection()
        episode.keeps_observations = self._model.keeps_observations
        wanted = trial is not None and self.env.contract.wants_trial_index
        began = time.perf_counter_ns()
        observation, episode.info = await self.env.reset(
            episode, {TRIAL_INDEX: trial} if wanted else None
        )
        self._reset_series.add(time.perf_counter_ns() - began)
        if wait_for_model is not None:
            await wait_for_model()
        await self._begin(episode, rules)
        self._steppable, self.cut_short = True, False
        if self.step_observer is not None:
            await self.off_the_clock(
                self.step_observer.observe(observation, whole=True, ended=False)
            )
        return observation, episode.info

    def start_digest(self, observation: Observation) -> str | None:
        """The digest of the whole first observation, given what `reset` has returned."""
        assert self.episode is not None
        return self.episode.start_digest if self.episode.projected else digest(observation)

    async def _agree_on_projection(self) -> bool:
        # For each episode, as another session on the same handle may have set its own.
        if not self.env.can_project or (projection := self._model.projection) is None:
            return False
        return await self.env.use_projection(projection)

    async def _begin(self, episode: Episode, rules: EpisodeRules) -> None:
        await self._model.begin_episode(episode)
        self.episode, self.done = episode, False
        self._start_tally(rules)

    async def predict(self, observation: Observation) -> Action:
        """The next action, in the env's form: from the present chunk, or else from the model."""
        if self._driver.stopped:
            self._driver.raise_stop()
        if (episode := self.episode) is None:  # the caller steps an env of its own
            await self._begin(episode := Episode(), EpisodeRules())
        queue, model = self._queue, self._model
        self.tally.start()
        if self._lead:
            return await self._predict_and_prefetch(episode, observation)
        if queue:
            model.observe(observation)
            raw, replayed = queue.popleft(), True
        else:
            asked = model.infer_eagerly(observation)
            actions = asked if isinstance(asked, list) else await asked
            raw, replayed = actions[0], False
            if len(actions) > 1:
                queue.extend(actions[1:])
        action = model.adapt_action(raw) if model.adapts_actions else raw
        if self._frames is not None:
            episode.unread = self._unread(self._frames, len(queue))
        if queue and self._plans:
            self._plan()
        self.tally.predicted(replayed)
        return action

    def _unread(self, frames: FrameSchedule, wait: int, ahead: int = 0) -> Frames:
        """The unread frames of the coming step, or of the one that is so many steps `ahead` of it.

        The next prediction comes `wait` steps after the coming one.
        """
        if self.step_observer is not None and self.step_observer.wants_frames():
            return NO_FRAMES
        return frames.unread(wait - ahead, self.tally.max_steps - self.tally.steps - 1 - ahead)

    def _plan(self) -> None:
        """Let the env play the rest of the chunk in the next step's round trip."""
        if not self.env.wants_plan:
            return
        actions, room = [], self.tally.max_steps - self.tally.steps - 1
        with contextlib.suppress(Exception):  # it will be raised when its step comes
            for raw in itertools.islice(self._queue, room):
                actions.append(self._model.preview_action(raw))
        frames, wait, later = self._frames, len(self._queue), range(1, len(actions) + 1)
        unread = [] if frames is None else [self._unread(frames, wait, step) for step in later]
        every, stop = self._reads_every_step, self._stop_on_success
        self.env.plan(actions, unread, every_observation=every, stop_on_success=stop)

    async def _predict_and_prefetch(self, episode: Episode, observation: Observation) -> Action:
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
        if self._frames is not None:
            # A step asks the model if it leaves no more actions than the lead. The chunk that is
            # on its way has at least one.
            coming = 0 if self._ahead is None else model.chunk_length or 1
            wait = max(len(queue) + coming - 1 - self._lead, len(queue) if coming else 0)
            episode.unread = self._unread(self._frames, wait)
        action = model.adapt_action(raw)
        self.tally.predicted(replayed)
        return action

    async def step(self, action: Action) -> Step:
        """Step the env, count the step, and apply the caps."""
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
        outcome = self.env.step_eagerly(action)
        if not isinstance(outcome, tuple):
            outcome = await outcome
        observation, reward, terminated, truncated, info = outcome
        at_limit = tally.stepped(reward, info)
        episode.info = info
        if episode.worked is not None and episode.worked >= self._max_seconds:
            at_limit = True
        if self.step_observer is not None:
            ended = bool(terminated or truncated or at_limit)
            seeing = self.step_observer.observe(observation, whole=not episode.unread, ended=ended)
            self.cut_short = await self.off_the_clock(seeing) and not ended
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

    async def finish(self, observation: Observation) -> Step:
        """Play the episode out. Returns its last step."""
        while True:
            action = await self.predict(observation)
            del observation  # so that a large one is freed before the next arrives
            last = await self.step(action)
            if self.done:
                return last
            observation = last[0]
            del last

    def release_model(self) -> None:
        """The episode is done, but whoever steps it by hand may take any time to end it."""
        self._model.episode_done()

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
        await self._model.end_episode()

    async def off_the_clock(self, watching: Awaitable[T]) -> T:
        """Being watched or filmed must not use up an episode's time."""
        self.tally.start()
        result = await watching
        self.tally.excuse()
        return result

    def unobserved_copy(self, model: ModelPort | None = None) -> Lane:
        """A lane on the same env, whose episodes reach neither the telemetry nor the viewer."""
        return Lane(self.env, model or self._model, self._driver, Telemetry())

    async def reconnect(self) -> None:
        await self.env.reconnect()
        await self._model.reconnect()

    async def fail(self, error: BaseException) -> None:
        """Called when a reset, predict or step made by hand has raised."""
        interrupted = isinstance(error, Cancelled) or not isinstance(error, Exception)
        if interrupted and not isinstance(error, GeneratorExit):
            await self._driver.clean_up([self.end], error)
