"""One task's part of a run: which episodes are left, its hooks, and what becomes of each."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rlmesh._data.values import digest, snapshot
from rlmesh._episode.lane import Lane
from rlmesh._identity.provenance import Provenance
from rlmesh._identity.tree import ContentTracker
from rlmesh._options import PlayOptions
from rlmesh._rlmesh import Cancelled, PlayAgain, RetryableError, add_note
from rlmesh._runner.connected import Connected
from rlmesh._runner.episode_queue import EpisodeQueue
from rlmesh._runner.result_builder import ResultBuilder
from rlmesh._runtime.driver import Cleanup, Driver
from rlmesh._runtime.future import SingleFlight
from rlmesh._runtime.inline import continue_inline
from rlmesh._watch.hooks import HookCaller, Render, RunContext, StepEvent
from rlmesh.results import EpisodeResult, RunResult

if TYPE_CHECKING:
    from rlmesh._runner.run_writer import RunWriter

_log = logging.getLogger("rlmesh")
_MOST_TRACEBACKS = 3


class TaskRun:
    def __init__(
        self,
        options: PlayOptions,
        hooks: Sequence[Any],
        driver: Driver,
        *,
        name: str | None = None,
        session: RunContext | None = None,
        model_content: ContentTracker | None = None,
    ) -> None:
        """`name` is a suite's for its task. A `session` outlives the run, and is hooks' context.

        The tasks of a suite share one `model_content`, as they share the model.
        """
        self.options, self.name, self.card = options, name, ResultBuilder(options)
        self.pair: Connected | None = None
        self.met = False
        self.playing = 0
        self.releases: list[Cleanup] = []
        """For what only this task uses."""
        self._driver, self._session = driver, session
        self._listeners, self._meeting = HookCaller(hooks, driver), SingleFlight()
        self._keeper: RunWriter | None = None
        self._model_content = model_content or ContentTracker()
        self.queue = EpisodeQueue(options.count)
        self._endings: deque[Cleanup] | None = None
        self._tracebacks = 0

    @property
    def unplayed(self) -> int:
        """How many episodes are waiting for a lane."""
        stopped = self.card.stopped_at or self.quitting
        return 0 if stopped else len(self.queue)

    def has_work(self, share: int) -> bool:
        return bool(self.unplayed and self.queue.left(share))

    @property
    def quitting(self) -> bool:
        return self.pair is not None and self.pair.quitting

    @property
    def unchecked(self) -> bool:
        """Whether it has saved episodes, and does not know yet that they are of this model."""
        return not self.met and self._keeper is not None and bool(self._keeper.saved)

    @property
    def finished(self) -> bool:
        return self.met and not (self.unplayed or self.playing)

    def take(self, share: int) -> tuple[int, int]:
        """The index of the next episode, and which attempt at it this is."""
        self.playing += 1
        return self.queue.take(share)

    async def open(self) -> None:
        """Before anything is built, so that a folder which cannot be used is refused at once."""
        if self.options.out is not None:
            self.options.use_default_seeds(True)
            await self._driver.to_thread(self._open_folder, self.options.out)

    def _open_folder(self, out: str | os.PathLike[str]) -> None:
        from rlmesh._runner.run_writer import RunWriter  # msgspec is imported only for a saved run

        in_suite = self.name is not None  # whose own lock covers it
        options, advisories = self.options, self.card.advisories
        self._keeper = RunWriter(out, options, advisories, self._model_content, lock=not in_suite)
        self.queue = EpisodeQueue(options.count, self._keeper.saved)

    async def meet(self, pair: Connected, lane: Lane) -> None:
        """The task's env and the model are connected. Only the first lane to say so matters."""
        self.pair = pair
        if not self.met:
            await self._meeting.run(functools.partial(self._meet, pair, lane))

    async def _meet(self, pair: Connected, lane: Lane) -> None:
        options, card, keeper = self.options, self.card, self._keeper
        self._by_step = bool(self._listeners.methods["on_step"])
        self._renders = self._by_step and pair.contract.renders_rgb
        unwatched = not self._by_step and lane.step_observer is None
        rules = dataclasses.replace(options.rules(chunked=pair.chunked), unwatched=unwatched)
        self._rules = {True: rules, False: dataclasses.replace(rules, among_others=True)}
        if not pair.contract.resets_lanes:
            options.refuse_if_resets_are_needed()
            options.use_default_seeds(False)
        if not pair.lanes_alike:
            self.queue = EpisodeQueue(
                options.count, keeper.saved if keeper else (), len(pair.lanes)
            )
        card.meet(pair.contract)
        if keeper or options.fingerprint or options.survives_errors:
            found = await pair.provenance()
            own = options.identity() | card.rule_identity()
            card.provenance = Provenance(found.identity | own, found.fingerprint)
        if keeper:
            lanes = [lane] if pair.lanes_alike else pair.lanes
            await keeper.begin(card.provenance, card.rule_declared, pair, lanes)
            card.resume([keeper.saved[i] for i in sorted(keeper.saved) if i < options.count])
            await self._listeners.fire("_on_resume", keeper.saved.values())
        await self._listeners.fire("on_run_start", self._session or pair)
        self.met = True

    async def play(self, lane: Lane, index: int, attempt: int, *, alone: bool) -> bool:
        """Returns False if a connection was lost, so that the lane must be revived."""
        options, fire, seed = self.options, self._listeners.fire, self.options.seed(index)
        tally = start = None
        try:
            try:
                observation, _ = await lane.reset(
                    seed, options.trial_index_base + index, self._rules[alone]
                )
                assert lane.episode is not None
                start = lane.episode.start_digest if lane.episode.projected else digest(observation)
                tally = lane.tally
                self.card.started(seed, start)
                await fire("on_episode_start", episode=index, seed=seed)
                if not (self._by_step or (self._keeper and self._keeper.wants_trace)):
                    rest = lane.finish(observation)
                else:
                    rest = self._finish_slowly(lane, index, start, observation, alone=alone)
                    alone = False
                del observation  # or it would be held for the whole episode
                # Lanes share a batcher and the like, which count on being used from one thread.
                roams = alone and lane.may_continue_inline and not self._driver.blocking
                last = await (continue_inline(rest, self._driver.is_cancelled) if roams else rest)
            except Exception as error:
                if isinstance(error, PlayAgain) and not self._is_fatal(error, True):
                    self.queue.put_back(index, attempt)
                    return await self._end(lane)
                lost = isinstance(error, RetryableError)
                await lane.explain(error)
                if self._is_fatal(error, retry := lost and attempt <= options.retries):
                    raise
                self._log(error, index, retry=retry)
                if retry:
                    self.queue.put_back(index, attempt + 1)
                else:
                    await self._record(self.card.failed(index, attempt, start, tally, error))
                return await self._end(lane) and not lost
            await self._record(self.card.finished(index, attempt, start, lane, last))
            return await self._end(lane)
        except BaseException as error:
            moment = "at its reset" if tally is None else f"at step {tally.steps}"
            add_note(error, f"in {self._episode_name(index)} (seed {seed}), {moment}")
            raise
        finally:
            self.playing -= 1

    def _episode_name(self, index: int) -> str:
        return f"episode {index}" + ("" if self.name is None else f" of {self.name!r}")

    def _is_fatal(self, error: Exception, retry: bool) -> bool:
        stopped = self._driver.stopped or isinstance(error, Cancelled)
        survivable = retry or self.options.on_error == "record"
        return stopped or error is self._listeners.failure or not survivable

    def _log(self, error: Exception, index: int, *, retry: bool) -> None:
        self._tracebacks += not retry
        shown = None if retry or self._tracebacks > _MOST_TRACEBACKS else error
        fate = "is to be played again" if retry else "is recorded as an error"
        name, cause = self._episode_name(index), self.card.error_text(error)
        _log.warning("%s %s: %r", name, fate, cause, exc_info=shown)

    async def _record(self, result: EpisodeResult) -> None:
        self.card.add(result)
        if self._keeper is not None:
            self._gather_advisories()
            await self._keeper.add(result)
        await self._listeners.fire("on_episode_end", result)

    def _gather_advisories(self) -> None:
        for advisory in self.pair.resources.advisories if self.pair else ():
            self.card.advisories.add(advisory, severity=advisory.severity)

    async def _end(self, lane: Lane) -> bool:
        try:
            await lane.end()
        except RetryableError:
            if not self.options.survives_errors:
                raise
            return False
        return True

    async def _finish_slowly(
        self, lane: Lane, index: int, start: str | None, observation: Any, *, alone: bool
    ) -> Any:
        """As `lane.finish`, while hooks want each step or the keeper a trace of the actions."""
        watched, keeper, trace = self._by_step, self._keeper, None
        if keeper is not None and keeper.wants_trace:
            trace = keeper.trace(index, start, batched=lane.batches and not alone)
        while True:
            # Copied first: a policy may change its observation, and an env its action.
            seen = snapshot(observation) if watched else None
            action = await lane.predict(observation)
            if trace is not None:
                trace.add(action)
            sent = snapshot(action) if watched else None
            last = await lane.step(action)
            if watched:
                hearing = self._listeners.fire(
                    "on_step", self._event(lane, index, seen, sent, last)
                )
                await (lane.unclocked(hearing) if self._listeners.films else hearing)
            if lane.done:
                return last
            observation = last[0]

    def _event(self, lane: Lane, index: int, seen: Any, sent: Any, last: Any) -> StepEvent:
        pair, (_, reward, terminated, truncated, info) = self.pair, last
        assert pair is not None
        return StepEvent(
            index,
            self.options.seed(index),
            lane.tally.steps - 1,
            pair.shown(seen),
            pair.shown(sent),
            reward,
            terminated,
            truncated,
            snapshot(info),
            *lane.tally.last_ms,
            functools.partial(pair.read, seen),
            Render(lane.env) if self._renders else None,
        )

    def name_task_in(self, error: Exception) -> None:
        if self.name is not None:
            add_note(error, f"in the task {self.name!r}")

    async def wrap_up(self) -> None:
        """End this task while the run goes on with others."""
        self.card.conclude()
        for step in self.endings():
            await step()

    def endings(self) -> Iterator[Cleanup]:
        """What remains to be done once no more will be played. Each step is given only once."""
        if self._endings is None:
            pair, call = self.pair, self._listeners.call
            rows = pair.resources.telemetry.rows() if pair and self._session is None else ()
            self._gather_advisories()
            self.result: RunResult = dataclasses.replace(
                self.card.result(rows),
                execution_horizon=pair.horizon if pair else None,
                shares=self.queue.shares,
                overruled=tuple(self._keeper.overruled if self._keeper else ()),
            )
            self._endings = deque(lane.end for lane in (pair.lanes if pair else ()))
            self._endings += [self._keeper.note_what_changes] if self._keeper else []
            self._endings.append(self._close_folder)
            hooks = self._listeners.methods["on_run_end"]
            self._endings += [functools.partial(call, method, self.result) for method in hooks]
            self._endings += self.releases
        while self._endings:
            yield self._endings.popleft()

    async def _close_folder(self) -> None:
        if self._keeper is not None:
            await self._driver.to_thread(self._keeper.close, self.result, self.card.stopped_at)
