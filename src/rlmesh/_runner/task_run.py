"""One task's part of a run: which episodes are left, how one is played, and what becomes of it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import os
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rlmesh._data.contract import BENCHMARK_KEY
from rlmesh._data.values import Action, snapshot
from rlmesh._episode.lane import Lane, Step
from rlmesh._identity.provenance import Provenance
from rlmesh._identity.tree import ContentTracker
from rlmesh._options import PlayOptions
from rlmesh._rlmesh import Cancelled, PlayAgain, RetryableError, add_note
from rlmesh._runner.bound_task import BoundTask
from rlmesh._runner.filming import FailureFilmer, can_film_afterwards
from rlmesh._runner.hooked_steps import HookedSteps
from rlmesh._runner.resources import RunResources
from rlmesh._runner.result_builder import Attempt, ResultBuilder
from rlmesh._runtime.cleanup import Cleanup, CleanupStack
from rlmesh._runtime.future import SingleFlight
from rlmesh._runtime.inline import continue_inline
from rlmesh._watch.hooks import HookCaller, RunContext, RunHooks
from rlmesh.results import EpisodeResult, RunResult

if TYPE_CHECKING:
    from rlmesh._runner.run_writer import RunWriter

Waiter = Callable[[], Awaitable[None]]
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
        self._videos = _videos_of(options)
        hooks = self._all_hooks = [*filter(None, [self._videos]), *hooks]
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
        self._filmer: FailureFilmer | None = None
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
        options, results, writer = self.options, self.results, self._writer
        self.use_official_settings(benchmark := bound.contract.metadata.get(BENCHMARK_KEY))
        if not bound.contract.resets_lanes:
            options.refuse_if_resets_are_needed()
            options.use_default_seeds(False)
        if self._videos is not None and can_film_afterwards(bound.contract, options):
            self._filmer = FailureFilmer(self._videos, bound, options, self._driver)
            self._hooks = HookCaller(self._all_hooks, self._driver, no_steps_for=self._videos)
        self._steps = HookedSteps(hooks := self._hooks, bound)
        rules = self._steps.rules(options.rules(chunked=bound.model.chunked))
        self._rules = {True: rules, False: dataclasses.replace(rules, among_others=True)}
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

    async def play(
        self, lane: Lane, share: int, *, alone: bool, wait_for_model: Waiter | None = None
    ) -> bool:
        """Play the next episode of that share. Returns False if the lane must reconnect.

        `alone` says that the run has no other lane. `wait_for_model` is awaited once the env has
        been reset, if the lane has no place on the model yet.
        """
        attempt = self.queue.take(share)
        self.playing += 1
        try:
            try:
                last = await self._play_to_end(lane, attempt, wait_for_model, alone=alone)
            except Exception as error:
                if not await self._recover(lane, attempt, error):
                    raise
                is_sound = not (isinstance(error, RetryableError) or self._filmer)
                return await self._end_episode(lane) and is_sound
            result = self.results.finished(attempt, last, cut_short=lane.cut_short)
            is_sound = await self._record(result, lane, attempt)
            return await self._end_episode(lane) and is_sound
        except BaseException as error:
            moment = "at its reset" if attempt.tally is None else f"at step {attempt.tally.steps}"
            seed = self.options.seed(attempt.index)
            add_note(error, f"in {self._episode_name(attempt)} (seed {seed}), {moment}")
            raise
        finally:
            self.playing -= 1

    async def _play_to_end(
        self, lane: Lane, attempt: Attempt, wait_for_model: Waiter | None, *, alone: bool
    ) -> Step:
        index, seed = attempt.index, self.options.seed(attempt.index)
        trial = self.options.trial_index_base + index
        observation, _ = await lane.reset(seed, trial, self._rules[alone], wait_for_model)
        attempt.start_digest = lane.start_digest(observation)
        attempt.tally = lane.tally
        self.results.note_start(seed, attempt.start_digest)
        await self._hooks.fire("on_episode_start", episode=index, seed=seed)
        takers = self._action_takers(attempt, batched=lane.batches and not alone)
        if takers or self._hooks.want_steps:
            rest, inline = self._steps.finish(lane, observation, index, takers), False
        else:
            # Lanes share a batcher and the like, which count on being used from one thread.
            inline = alone and lane.may_continue_inline and not self._driver.blocking
            rest = lane.finish(observation)
        del observation  # or it would be held for the whole episode
        return await (continue_inline(rest, self._driver.is_cancelled) if inline else rest)

    def _action_takers(self, attempt: Attempt, *, batched: bool) -> list[Callable[[Action], None]]:
        """Those who keep an episode's actions: to check a resume by, or to film it afterwards."""
        takers: list[Callable[[Action], None]] = []
        if self._writer is not None and self._writer.wants_trace:
            takers.append(self._writer.trace(attempt, batched=batched).add)
        if self._filmer is not None:
            takers.append(lambda action: attempt.actions.append(snapshot(action)))
        return takers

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
            await self._record(self.results.failed(attempt, error), lane, attempt)
        return True

    def _is_fatal(self, error: Exception, *, retry: bool) -> bool:
        stopped = self._driver.stopped or isinstance(error, Cancelled)
        survivable = retry or self.options.on_error == "record"
        return stopped or error is self._hooks.failure or not survivable

    def _episode_name(self, attempt: Attempt) -> str:
        return f"episode {attempt.index}" + ("" if self.name is None else f" of {self.name!r}")

    async def _record(self, result: EpisodeResult, lane: Lane, attempt: Attempt) -> bool:
        """Count and save an episode. Returns False if filming it may have cost the lane its env."""
        # Filmed before it is saved, so that a run which is killed meanwhile films it on resuming.
        is_sound = not self._filmer or result.success or await self._filmer.film(lane, attempt)
        self.results.add(result)
        if self._writer is not None:
            self._gather_advisories()
            await self._writer.add(result)
        await self._hooks.fire("on_episode_end", result)
        return is_sound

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


def _videos_of(options: PlayOptions) -> RunHooks | None:
    """The hooks that film, if `video=` asks for that."""
    if options.video is None:
        return None
    if options.out is None:
        raise ValueError("video= keeps videos in the run's folder, so pass out=, or use a Recorder")
    from rlmesh._watch.video_hooks import RunVideos

    return RunVideos(lambda: options.out, options.video)
