"""Runs rlmesh's coroutines, by blocking or inside an asyncio task.

Invariants:
- A driver runs one coroutine at a time.
- An interruption (a token, a cancelled task, Ctrl-C) abandons the wait in progress and is raised
  inside the coroutine, which then cleans up through `tidy`.
- Cleanup is never abandoned. After an interruption it is in a hurry: it waits for a call in flight
  until that seems stuck, and then stays queued behind it while the caller gets control back.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from queue import Empty, SimpleQueue
from threading import get_ident
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from rlmesh._rlmesh import Cancelled
from rlmesh._run import caller, thread_modes
from rlmesh._run.caller import Caller
from rlmesh._run.cancel import CancelToken
from rlmesh._run.pending import InTask, Pending
from rlmesh._run.thread_modes import Wrapper
from rlmesh._run.worker import Call, Worker

if TYPE_CHECKING:
    from rlmesh._run.bell import Bell

T = TypeVar("T")
Cleanup = Callable[[], Awaitable[object]]

_HURRY_SECONDS = 0.25
_GLANCE_SECONDS = 0.02


class _LeftQueued(Exception):
    """Cleanup in a hurry has stopped waiting for a step, which will still happen."""


class Driver:
    def __init__(self, token: CancelToken | None = None) -> None:
        self.blocking = True
        """Whether the present caller is a sync one."""
        self.busy = False
        self.stopped = False
        """Checked before each piece of work; if set, call `raise_stop`."""
        self._stop_error: Callable[[], Exception] = lambda: Cancelled("the session was cancelled")
        self._waiting: Pending[Any] | None = None
        self._nudge: Callable[[], None] = lambda: None
        self._loop: Any = None
        self._async_bell: Bell | None = None
        self._modes: Wrapper | None = None
        self._workers: set[Worker] = set()
        self._tidying = 0
        self._hurry_until: float | None = None
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._idle: list[Pending[None]] = []
        self._thread = 0
        self._task: object = None
        if token is not None:
            token._subscribe(self.stop)

    def stop(self, error: Callable[[], Exception] | None = None) -> None:
        """Interrupt the present and all later work, cleanup aside. Any thread may call this."""
        self._stop_error = error or self._stop_error
        self.stopped = True
        if (pending := self._waiting) is not None and not self._tidying:
            pending.abandon()
            self._nudge()

    @property
    def caller(self) -> Caller:
        """Who is waiting for the present coroutine, on whichever thread that is running."""
        return Caller(self._thread, self._task)

    def is_cancelled(self) -> bool:
        """Whether the awaiting task has been cancelled, though its loop may not have got to it."""
        return self._async_bell is not None and self._async_bell.cancelled

    def raise_stop(self) -> NoReturn:
        self.hurry()
        raise self._stop_error() from None

    def hurry(self) -> None:
        self._hurry_until = self._hurry_until or time.monotonic() + _HURRY_SECONDS

    @property
    def hurried(self) -> bool:
        return self._hurry_until is not None

    def relax(self) -> None:
        """New work is starting, so an earlier interruption no longer hurries cleanup."""
        self._hurry_until = None

    def when_idle(self, *, blocking: bool) -> Pending[None]:
        """For another driver to wait on until the present coroutine has ended."""
        if Caller.now(blocking=blocking).would_block(self.caller):
            raise RuntimeError(
                "the session is in use further up this thread; to end its run from here, call "
                "cancel_handle().cancel()"
            )
        self._idle.append(idle := Pending[None]())
        if not self.busy:
            idle.finish()
        return idle

    async def call(
        self, worker: Worker, function: Callable[..., Any], *arguments: Any, essential: bool = False
    ) -> Any:
        """Call user code: on the spot for a sync caller, else on its owner's thread."""
        if self.blocking and (not (worker.pinned or worker.backlog) or worker.is_current):
            result = function(*arguments)
        else:
            call = self.submit(worker, function, *arguments)
            call.essential = essential
            result = await call
        return await self.launch(result) if type(result) is CoroutineType else result

    def _callers_modes(self) -> Wrapper | None:
        # An async caller's thread may not be this one, so its modes were taken when it came in.
        return thread_modes.capture() if self.blocking else self._modes

    def submit(self, worker: Worker, function: Callable[..., T], *arguments: Any) -> Call[T]:
        """Start a call of user code on its owner's thread, in the caller's torch and jax modes."""
        self._workers.add(worker)
        if (modes := self._callers_modes()) is None:
            return worker.submit(function, *arguments)
        return worker.submit(modes, function, *arguments)

    async def aside(self, function: Callable[..., T], *arguments: Any) -> T:
        """Make a blocking call that belongs to no env or model, leaving an event loop free."""
        worker = Worker("aside")
        try:
            result: T = await self.call(worker, function, *arguments, essential=True)
        finally:
            self._workers.discard(worker)
            worker.stop()
        return result

    def launch(self, coroutine: Coroutine[Any, Any, T]) -> Pending[T]:
        from rlmesh._run.tasks import Task

        if self.blocking and (modes := self._callers_modes()) is not None:
            coroutine = thread_modes.wrapped(modes, coroutine)
        return Task(coroutine, None if self.blocking else self._loop)

    async def tidy(
        self, steps: Iterable[Cleanup], error: BaseException | None = None
    ) -> BaseException | None:
        """Run every step. Returns the first error, counting `error`, but an interruption wins."""
        if error is not None and not isinstance(error, Exception):
            self.hurry()
        self._tidying += 1
        try:
            for step in itertools.chain(self._waits_for_calls_in_flight(), steps):
                try:
                    await step()
                except _LeftQueued:
                    pass
                except Exception as later:
                    error = error or later
                except GeneratorExit:
                    raise
                except BaseException as interruption:
                    error = interruption if isinstance(error, Exception | None) else error
        finally:
            self._tidying -= 1
        return error

    def _waits_for_calls_in_flight(self) -> list[Cleanup]:
        """After an interruption, the caller must not find its env or model in the middle of one."""
        busy = [one for one in self._workers.copy() if one.backlog and not one.is_current]
        return [partial(worker.submit, bool) for worker in busy if self.hurried]

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        self._enter(coroutine, blocking=True)
        caller.blocking.drivers += 1
        try:
            pending = coroutine.send(None)
            while True:
                try:
                    self._block(pending)
                except BaseException as error:
                    pending = coroutine.throw(self._interrupted(pending, error))
                else:
                    self._waiting = None
                    pending = coroutine.send(None)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        except RuntimeError as error:
            # Python turns a user's StopIteration into this on its way out of a coroutine.
            if isinstance(error.__cause__, StopIteration) and "StopIteration" in str(error):
                vars(error.__cause__).update(vars(error))
                raise error.__cause__ from None
            raise
        finally:
            caller.blocking.drivers -= 1
            self._leave()

    async def run_async(self, coroutine: Coroutine[Any, Any, T]) -> T:
        from rlmesh._run.bell import Bell  # asyncio is slow to import, and often not needed

        self._enter(coroutine, blocking=False)
        self._async_bell = bell = Bell()
        self._loop, self._modes = bell.loop, thread_modes.capture()
        try:
            pending = coroutine.send(None)
            while True:
                try:
                    await self._await(pending, bell)
                except GeneratorExit:
                    coroutine.close()
                    raise
                except BaseException as error:
                    pending = coroutine.throw(self._interrupted(pending, error))
                else:
                    self._waiting = None
                    pending = coroutine.send(None)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            self._leave()

    def _enter(self, coroutine: Coroutine[Any, Any, Any], *, blocking: bool) -> None:
        if self.busy:
            coroutine.close()
            raise RuntimeError(
                "another call is still in progress here; a session or a handle does one thing at "
                "a time, so give each task or thread its own"
            )
        self.busy, self.blocking, self._thread = True, blocking, get_ident()
        self._task = None if blocking else Caller.now(blocking=False).task

    def _leave(self) -> None:
        self.busy, self._waiting = False, None
        while self._idle:
            self._idle.pop().finish()

    def _interrupted(self, pending: Pending[Any], error: BaseException) -> BaseException:
        self._waiting = None
        if not isinstance(error, Exception):
            self.hurry()
        if not self._tidying:
            pending.abandon()
        return error

    def _patience(self, pending: Pending[Any], waited: bool) -> float | None:
        """How long to wait before looking again. Raises if the wait must end."""
        if not self._tidying:
            if self.stopped:
                self.raise_stop()
            return None
        if self._hurry_until is None:
            return None
        left = self._hurry_until - time.monotonic()
        if left <= 0 and waited and pending.stalled:
            raise _LeftQueued
        return max(left, _GLANCE_SECONDS)

    def _block(self, pending: Pending[Any]) -> None:
        self._waiting = pending
        if not (self.stopped or self._tidying) or self._patience(pending, False) is None:
            pending.pump()
        if not pending.done:
            bell, waited = self._bell, False
            pending.wake = self._nudge = lambda: bell.put(None)
            pending.start()
            while not pending.done:
                with contextlib.suppress(Empty):
                    bell.get(timeout=self._patience(pending, waited))
                waited = True
        if self.stopped and not self._tidying:
            self.raise_stop()

    async def _await(self, pending: Pending[Any], bell: Bell) -> None:
        if isinstance(pending, InTask):
            try:
                hurried = self._tidying and self._hurry_until is not None
                awaitable = pending.awaitable
                pending.finish(await (bell.shielded(awaitable) if hurried else awaitable))
            except Exception as error:
                pending.finish(error=error)
            return
        self._waiting, waited = pending, False
        pending.wake, self._nudge = bell.ring_now, bell.ring
        pending.start()
        while not pending.done:
            await bell.wait(self._patience(pending, waited))
            waited = True
        if self.stopped and not self._tidying:
            self.raise_stop()
