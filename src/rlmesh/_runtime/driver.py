"""Runs rlmesh's coroutines, by blocking or inside an asyncio task.

Invariants:
- A driver runs one coroutine at a time.
- An interruption (a token, a cancelled task, Ctrl-C) abandons the wait in progress and is raised
  inside the coroutine, which then cleans up through `clean_up`.
- Cleanup is never abandoned. After an interruption it is in a hurry: it waits for a call in flight
  until that seems stuck, and then stays queued behind it while the caller gets control back.
"""

from __future__ import annotations

import contextlib
import itertools
import time
import weakref
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from queue import Empty, SimpleQueue
from threading import get_ident
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from rlmesh._rlmesh import Cancelled
from rlmesh._runtime import caller, thread_modes
from rlmesh._runtime.caller import Caller
from rlmesh._runtime.cleanup import Cleanup
from rlmesh._runtime.future import AwaitInTask, Future
from rlmesh._runtime.owner_thread import OwnerThread, ThreadCall
from rlmesh._runtime.thread_modes import CallWrapper

if TYPE_CHECKING:
    from rlmesh._runtime.asyncio_bridge import LoopWaker

T = TypeVar("T")
_CLEANUP_SECONDS = 0.25
_GLANCE_SECONDS = 0.02


class CancelToken:
    """Once cancelled, the sessions that hold this token raise `Cancelled`. It cannot be undone."""

    def __init__(self) -> None:
        self._cancelled = False
        self._listeners: set[weakref.WeakMethod[Callable[[], None]]] = set()

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        # No lock, so that a signal handler may call this.
        self._cancelled = True
        for reference in self._listeners.copy():
            if listener := reference():
                listener()

    def _subscribe(self, method: Callable[[], None]) -> None:
        self._listeners.add(weakref.WeakMethod(method, self._listeners.discard))
        if self._cancelled:
            method()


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
        self._waiting: Future[Any] | None = None
        self._nudge: Callable[[], None] = lambda: None
        self._loop: Any = None
        self._async_bell: LoopWaker | None = None
        self._modes: CallWrapper | None = None
        self._workers: set[OwnerThread] = set()
        self._cleaning_up = 0
        self._cleanup_deadline: float | None = None
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._idle: list[Future[None]] = []
        self._thread = 0
        self._task: object = None
        if token is not None:
            token._subscribe(self.stop)

    def stop(self, error: Callable[[], Exception] | None = None) -> None:
        """Interrupt the present and all later work, cleanup aside. Any thread may call this."""
        self._stop_error = error or self._stop_error
        self.stopped = True
        if (pending := self._waiting) is not None and not self._cleaning_up:
            pending.abandon()
            self._nudge()

    @property
    def caller(self) -> Caller:
        """Who is waiting for the present coroutine, on whichever thread that is running."""
        return Caller(self._thread, self._task)

    def is_cancelled(self) -> bool:
        """Whether the awaiting task has been cancelled, though its loop may not have got to it."""
        return self._async_bell is not None and self._async_bell.cancelled

    def raise_if_stopped(self) -> None:
        if self.stopped:
            self.raise_stop()

    def raise_stop(self) -> NoReturn:
        self.start_cleanup_deadline()
        raise self._stop_error() from None

    def start_cleanup_deadline(self) -> None:
        self._cleanup_deadline = self._cleanup_deadline or time.monotonic() + _CLEANUP_SECONDS

    @property
    def has_cleanup_deadline(self) -> bool:
        return self._cleanup_deadline is not None

    def clear_cleanup_deadline(self) -> None:
        """New work is starting, so an earlier interruption no longer hurries cleanup."""
        self._cleanup_deadline = None

    def when_idle(self, *, blocking: bool) -> Future[None]:
        """For another driver to wait on until the present coroutine has ended."""
        if Caller.now(blocking=blocking).would_block(self.caller):
            raise RuntimeError(
                "the session is in use further up this thread; to end its run from here, call "
                "cancel_handle().cancel()"
            )
        self._idle.append(idle := Future[None]())
        if not self.busy:
            idle.finish()
        return idle

    async def call(
        self,
        worker: OwnerThread,
        function: Callable[..., Any],
        *arguments: Any,
        essential: bool = False,
    ) -> Any:
        """Call user code: on the spot for a sync caller, else on its owner's thread."""
        if self.blocking and (not (worker.pinned or worker.backlog) or worker.is_current):
            result = function(*arguments)
        else:
            call = self.submit(worker, function, *arguments)
            call.essential = essential
            result = await call
        return await self.launch(result) if type(result) is CoroutineType else result

    def _callers_modes(self) -> CallWrapper | None:
        # An async caller's thread may not be this one, so its modes were taken when it came in.
        return thread_modes.capture() if self.blocking else self._modes

    def submit(
        self, worker: OwnerThread, function: Callable[..., T], *arguments: Any
    ) -> ThreadCall[T]:
        """Start a call of user code on its owner's thread, in the caller's torch and jax modes."""
        self._workers.add(worker)
        if (modes := self._callers_modes()) is None:
            return worker.submit(function, *arguments)
        return worker.submit(modes, function, *arguments)

    async def to_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """Make a blocking call that belongs to no env or model, leaving an event loop free."""
        worker = OwnerThread("aside")
        try:
            result: T = await self.call(worker, function, *arguments, essential=True)
        finally:
            self._workers.discard(worker)
            worker.stop()
        return result

    def launch(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        from rlmesh._runtime.asyncio_bridge import CoroutineFuture

        if self.blocking and (modes := self._callers_modes()) is not None:
            coroutine = thread_modes.wrapped(modes, coroutine)
        return CoroutineFuture(coroutine, None if self.blocking else self._loop)

    async def clean_up(
        self, steps: Iterable[Cleanup], error: BaseException | None = None
    ) -> BaseException | None:
        """Run every step. Returns the first error, counting `error`, but an interruption wins."""
        if error is not None and not isinstance(error, Exception):
            self.start_cleanup_deadline()
        self._cleaning_up += 1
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
            self._cleaning_up -= 1
        return error

    def _waits_for_calls_in_flight(self) -> list[Cleanup]:
        """After an interruption, the caller must not find its env or model in the middle of one."""
        busy = [one for one in self._workers.copy() if one.backlog and not one.is_current]
        return [partial(worker.submit, bool) for worker in busy if self.has_cleanup_deadline]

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
        from rlmesh._runtime.asyncio_bridge import (
            LoopWaker,  # asyncio is slow to import, and often not needed
        )

        self._enter(coroutine, blocking=False)
        self._async_bell = bell = LoopWaker()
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

    def _interrupted(self, pending: Future[Any], error: BaseException) -> BaseException:
        self._waiting = None
        if not isinstance(error, Exception):
            self.start_cleanup_deadline()
        if not self._cleaning_up:
            pending.abandon()
        return error

    def _patience(self, pending: Future[Any], waited: bool) -> float | None:
        """How long to wait before looking again. Raises if the wait must end."""
        if not self._cleaning_up:
            if self.stopped:
                self.raise_stop()
            return None
        if self._cleanup_deadline is None:
            return None
        left = self._cleanup_deadline - time.monotonic()
        if left <= 0 and waited and pending.stalled:
            raise _LeftQueued
        return max(left, _GLANCE_SECONDS)

    def _block(self, pending: Future[Any]) -> None:
        self._waiting = pending
        if not (self.stopped or self._cleaning_up) or self._patience(pending, False) is None:
            pending.pump()
        if not pending.done:
            bell, waited = self._bell, False
            pending.wake = self._nudge = lambda: bell.put(None)
            pending.start()
            while not pending.done:
                with contextlib.suppress(Empty):
                    bell.get(timeout=self._patience(pending, waited))
                waited = True
        if self.stopped and not self._cleaning_up:
            self.raise_stop()

    async def _await(self, pending: Future[Any], bell: LoopWaker) -> None:
        if isinstance(pending, AwaitInTask):
            try:
                has_cleanup_deadline = self._cleaning_up and self._cleanup_deadline is not None
                awaitable = pending.awaitable
                pending.finish(
                    await (bell.shielded(awaitable) if has_cleanup_deadline else awaitable)
                )
            except Exception as error:
                pending.finish(error=error)
            return
        self._waiting, waited = pending, False
        pending.wake, self._nudge = bell.ring_now, bell.ring
        pending.start()
        while not pending.done:
            await bell.wait(self._patience(pending, waited))
            waited = True
        if self.stopped and not self._cleaning_up:
            self.raise_stop()
