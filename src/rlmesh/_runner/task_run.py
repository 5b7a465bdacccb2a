"""One task's part of a run: which episodes are left, how one is played, and what becomes of it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import os
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rlmesh._data.contract import BENCHMARK_KEY
from rlmesh._data.values import Action, Observation, digest, snapshot
from rlmesh._episode.lane import Lane, Step
from rlmesh._identity.provenance import Provenance
from rlmesh._identity.tree import ContentTracker
from rlmesh._options import PlayOptions
from rlmesh._rlmesh import Cancelled, PlayAgain, RetryableError, add_note
from rlmesh._runner.bound_task import BoundTask
from rlmesh._runner.resources import RunResources
from rlmesh._runner.result_builder import Attempt, ResultBuilder
from rlmesh._runtime.cleanup import Cleanup, CleanupStack
from rlmesh._runtime.future import SingleFlight
from rlmesh._runtime.inline import continue_inline
from rlmesh._watch.hooks import HookCaller, Render, RunContext, RunHooks, StepEvent
from rlmesh.results import EpisodeResult, RunResult

if TYPE_CHECKING:
    from rlmesh._runner.run_writer import RunWriter

_log = logging.getLogger("rlmesh")
_MOST_TRACEBACKS = 3


class EpisodeQueue:
    """The episodes of one task that are waiting for a lane.

    With N `shares`, episode i belongs to share i mod N, and only that share's lane plays it. That
    is for lanes that may differ: one with short episodes would otherwise weigh more in the result.
    """

    def __init__(self, count: int, saved: Collection[int] = (), shares: int = 1) -> None:
        self.shares = shares
        played = Counter(index % shares for index in saved if index < count)
        indices = [range(share, count, shares) for share in range(shares)]
        self._fresh = [itertools.filterfalse(saved.__contains__, one) for one in indices]
        self._again = [deque[Attempt]() for _ in indices]
        self._left = [len(one) - played[share] for share, one in enumerate(indices)]
        self._total = sum(self._left)

    def __len__(self) -> int:
        return self._total

    def left(self, share: int) -> int:
        return self._left[share]

    def take(self, share: int) -> Attempt:
        self._left[share] -= 1
        self._total -= 1
        again = self._again[share]
        return again.popleft() if again else Attempt(next(self._fresh[share]))

    def put_back(self, index: int, number: int) -> None:
        """Queue that attempt at an episode, ahead of the episodes that have had none."""
        self._again[index % self.shares].append(Attempt(index, number))
        self._left[index % self.shares] += 1
        self._total += 1


class TaskRun:
    """One task of a run, from opening its folder to its result.

    Its life is `open_folder`, `start`, one `play` for each episode, and then `closing_steps`.
    """

    def __init__(
        self,
        name: str | None,
        options: PlayOptions,
        hooks: Sequence[RunHooks],
        run: RunResources,
        model_content: ContentTracker,
        context: RunContext | None = None,
    ) -> None:
        """A suite's tasks have names, and share `model_content`. A session is hooks' `context`."""
        self.name, self.options, self.results = name, options, ResultBuilder(options)
        self.queue = EpisodeQueue(options.count)
        self.cleanup = CleanupStack()
        """For what only this task uses. It is emptied when the task is finished, or the run."""
        self.bound: BoundTask | None = None
        self.started = False
        self.playing = 0
        """How many of its episodes are in progress."""
        self._run, self._driver, self._context = run, run.driver, context
        self._hooks, self._starting = HookCaller(hooks, run.driver), SingleFlight()
        self._writer: RunWriter | None = None
        self._model_content = model_content
        self._closing: deque[Cleanup] | None = None
        self._tracebacks = 0

    @property
    def unplayed(self) -> int:
        """How many episodes are waiting for a lane."""
        return 0 if self.results.stopped_at or self._run.quitting else len(self.queue)

    def has_work(self, share: int) -> bool:
        return bool(self.unplayed and self.queue.left(share))

    @property
    def unchecked(self) -> bool:
        """Whether it has saved episodes, and does not know yet that they are of this model."""
        return not self.started and self._writer is not None and bool(self._writer.saved)

    @property
    def finished(self) -> bool:
        return self.started and not (self.unplayed or self.playing)

    def use_official_settings(self, benchmark: Mapping[str, Any] | None) -> None:
        """Take a benchmark's defaults, as soon as the task's env is known to belong to one."""
        if benchmark:
            self.options.use_official_settings(benchmark)
            self._fill_queue()

    def _fill_queue(self, shares: int = 1) -> None:
        saved = self._writer.saved if self._writer else ()
        self.queue = EpisodeQueue(self.options.count, saved, shares)

    async def open_folder(self) -> None:
        """Called before anything is built, so that a folder which cannot be used fails at once."""
        if self.options.out is not None:
            self.options.use_default_seeds(True)
            await self._driver.to_thread(self._open_writer, self.options.out)

    def _open_writer(self, out: str | os.PathLike[str]) -> None:
        from rlmesh._runner.run_writer import RunWriter  # msgspec is imported only for a saved run

        in_suite = self.name is not None  # whose own lock covers it
        options, advisories = self.options, self.results.advisories
        self._writer = RunWriter(out, options, advisories, self._model_content, lock=not in_suite)
        self._fill_queue()

    async def start(self, bound: BoundTask, lane: Lane) -> None:
        """Check any saved episodes on `lane`, and tell the hooks. Only the first call does so."""
        self.bound = bound
        if not self.started:
            await self._starting.run(functools.partial(self._start, bound, lane))

    async def _start(self, bound: BoundTask, lane: Lane) -> None:
        options, results, writer, hooks = self.options, self.results, self._writer, self._hooks
        self.use_official_settings(benchmark := bound.contract.metadata.get(BENCHMARK_KEY))
        unwatched = not hooks.read_observations and lane.step_observer is None
        rules = dataclasses.replace(options.rules(chunked=bound.model.chunked), unwatched=unwatched)
        self._rules = {True: rules, False: dataclasses.replace(rules, among_others=True)}
        if not bound.contract.resets_lanes:
            options.refuse_if_resets_are_needed()
            options.use_default_seeds(False)
        if not bound.env.lanes_alike:
            self._fill_queue(shares=len(bound.lanes))
        results.start(bound.contract)
        if writer or options.fingerprint or options.survives_errors or benchmark:
            found = await bound.provenance()
            own = options.identity() | results.rule_identity()
            results.provenance = Provenance(found.identity | own, found.fingerprint)
        if writer:
            lanes = [lane] if bound.env.lanes_alike else bound.lanes
            await writer.begin(results.provenance, results.rule_declared, bound, lanes)
            for index in sorted(index for index in writer.saved if index < options.count):
                results.add(writer.saved[index])
            await hooks.fire("_on_resume", writer.saved.values())
        await hooks.fire("on_run_start", self._context or bound)
        self.started = True

    async def play(self, lane: Lane, share: int, *, alone: bool) -> bool:
        """Play the next episode of that share. Returns False if the lane must reconnect.

        `alone` says that the run has no other lane.
        """
        attempt = self.queue.take(share)
        self.playing += 1
        try:
            try:
                last = await self._play_to_end(lane, attempt, alone=alone)
            except Exception as error:
                if not await self._recover(lane, attempt, error):
                    raise
                return await self._end_episode(lane) and not isinstance(error, RetryableError)
            await self._record(self.results.finished(attempt, last, cut_short=lane.cut_short))
            return await self._end_episode(lane)
        except BaseException as error:
            moment = "at its reset" if attempt.tally is None else f"at step {attempt.tally.steps}"
            seed = self.options.seed(attempt.index)
            add_note(error, f"in {self._episode_name(attempt)} (seed {seed}), {moment}")
            raise
        finally:
            self.playing -= 1

    async def _play_to_end(self, lane: Lane, attempt: Attempt, *, alone: bool) -> Step:
        index, seed = attempt.index, self.options.seed(attempt.index)
        trial = self.options.trial_index_base + index
        observation, _ = await lane.reset(seed, trial, self._rules[alone])
        episode = lane.episode
        assert episode is not None
        attempt.start_digest = episode.start_digest if episode.projected else digest(observation)
        attempt.tally = lane.tally
        self.results.note_start(seed, attempt.start_digest)
        await self._hooks.fire("on_episode_start", episode=index, seed=seed)
        if self._hooks.want_steps or (self._writer and self._writer.wants_trace):
            rest, inline = self._finish_step_by_step(lane, attempt, observation, alone=alone), False
        else:
            # Lanes share a batcher and the like, which count on being used from one thread.
            inline = alone and lane.may_continue_inline and not self._driver.blocking
            rest = lane.finish(observation)
        del observation  # or it would be held for the whole episode
        return await (continue_inline(rest, self._driver.is_cancelled) if inline else rest)

    async def _finish_step_by_step(
        self, lane: Lane, attempt: Attempt, observation: Observation, *, alone: bool
    ) -> Step:
        """As `lane.finish`, while hooks want each step or the writer a trace of the actions."""
        hooks, writer, trace = self._hooks, self._writer, None
        if writer is not None and writer.wants_trace:
            trace = writer.trace(attempt, batched=lane.batches and not alone)
        while True:
            # Copied first: a policy may change its observation, and an env its action.
            seen = snapshot(observation) if hooks.read_observations else None
            action = await lane.predict(observation)
            if trace is not None:
                trace.add(action)
            sent = snapshot(action) if hooks.want_steps else None
            last = await lane.step(action)
            if hooks.want_steps:
                firing = hooks.fire("on_step", self._event(lane, attempt.index, seen, sent, last))
                await (lane.off_the_clock(firing) if hooks.films else firing)
            if lane.done:
                return last
            observation = last[0]

    def _event(
        self, lane: Lane, index: int, seen: Observation, sent: Action, last: Step
    ) -> StepEvent:
        bound, (_, reward, terminated, truncated, info) = self.bound, last
        assert bound is not None
        reads = self._hooks.read_observations
        return StepEvent(
            index,
            self.options.seed(index),
            lane.tally.steps - 1,
            bound.to_env_framework(seen),
            bound.to_env_framework(sent),
            reward,
            terminated,
            truncated,
            snapshot(info),
            *lane.tally.last_ms,
            functools.partial(bound.read, seen) if reads else _refuse_to_read,
            Render(lane.env) if reads and bound.contract.renders_rgb else None,
        )

    async def _recover(self, lane: Lane, attempt: Attempt, error: Exception) -> bool:
        """Queue a failed episode again, or record its error. Returns False if the run must end."""
        if isinstance(error, PlayAgain) and not self._is_fatal(error, retry=True):
            self.queue.put_back(attempt.index, attempt.number)
            return True
        retry = isinstance(error, RetryableError) and attempt.number <= self.options.retries
        await lane.env.explain(error)
        if self._is_fatal(error, retry=retry):
            return False
        self._tracebacks += not retry
        shown = None if retry or self._tracebacks > _MOST_TRACEBACKS else error
        fate = "is to be played again" if retry else "is recorded as an error"
        name, cause = self._episode_name(attempt), self.results.error_text(error)
        _log.warning("%s %s: %r", name, fate, cause, exc_info=shown)
        if retry:
            self.queue.put_back(attempt.index, attempt.number + 1)
        else:
            await self._record(self.results.failed(attempt, error))
        return True

    def _is_fatal(self, error: Exception, *, retry: bool) -> bool:
        stopped = self._driver.stopped or isinstance(error, Cancelled)
        survivable = retry or self.options.on_error == "record"
        return stopped or error is self._hooks.failure or not survivable

    def _episode_name(self, attempt: Attempt) -> str:
        return f"episode {attempt.index}" + ("" if self.name is None else f" of {self.name!r}")

    async def _record(self, result: EpisodeResult) -> None:
        self.results.add(result)
        if self._writer is not None:
            self._gather_advisories()
            await self._writer.add(result)
        await self._hooks.fire("on_episode_end", result)

    def _gather_advisories(self) -> None:
        for advisory in self.bound.resources.advisories if self.bound else ():
            self.results.advisories.add(advisory, severity=advisory.severity)

    async def _end_episode(self, lane: Lane) -> bool:
        """Returns False if the model's connection turns out to be lost."""
        try:
            await lane.end()
        except RetryableError:
            if not self.options.survives_errors:
                raise
            return False
        return True

    def name_task_in(self, error: Exception) -> None:
        if self.name is not None:
            add_note(error, f"in the task {self.name!r}")

    @functools.cached_property
    def result(self) -> RunResult:
        """What has been played. Ask only once no more will be."""
        bound = self.bound
        # A session's telemetry covers more than this run.
        rows = bound.resources.telemetry.rows() if bound and self._context is None else ()
        self._gather_advisories()
        return dataclasses.replace(
            self.results.result(rows),
            execution_horizon=bound.horizon if bound else None,
            shares=self.queue.shares,
            overruled=tuple(self._writer.overruled if self._writer else ()),
        )

    def closing_steps(self) -> Iterator[Cleanup]:
        """End open episodes, save the result and tell the hooks. Each step is given only once."""
        if self._closing is None:
            result, call = self.result, self._hooks.call
            self._closing = deque(lane.end for lane in (self.bound.lanes if self.bound else ()))
            self._closing += [self._writer.note_what_changes] if self._writer else []
            self._closing.append(self._close_folder)
            hooks = self._hooks.methods["on_run_end"]
            self._closing += [functools.partial(call, method, result) for method in hooks]
        while self._closing:
            yield self._closing.popleft()

    async def _close_folder(self) -> None:
        if self._writer is not None:
            await self._driver.to_thread(self._writer.close, self.result, self.results.stopped_at)

    async def finish(self) -> None:
        """Close this task while the run goes on. After a failure, the run's end does the rest."""
        self.results.conclude()
        for step in itertools.chain(self.closing_steps(), self.cleanup.pop_all()):
            await step()


def _refuse_to_read(item: object) -> None:
    raise ValueError(f"cannot read {item!r}, as the hooks have said that they read nothing")
