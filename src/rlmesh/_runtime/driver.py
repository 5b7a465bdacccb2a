"""Runs rlmesh's coroutines, by blocking or inside an asyncio task.

Invariants:
- A driver runs one coroutine at a time.
- An interruption (a token, a cancelled task, Ctrl-C) abandons the wait in progress and is raised
  inside the coroutine, which then cleans up through `clean_up`.
- Cleanup is never abandoned. After an interruption it has a deadline. Past that, it waits for a
  call in flight only until that seems stuck, and then stays queued behind it while the caller gets
  control back.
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
from rlmesh._runtime import thread_modes
from rlmesh._runtime.caller import Caller, this_thread
from rlmesh._runtime.cleanup import Cleanup
from rlmesh._runtime.future import AwaitInTask, Future
from rlmesh._runtime.owner_thread import OwnerThread, ThreadCall
from rlmesh._runtime.thread_modes import CallWrapper

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from rlmesh._runtime.asyncio_bridge import LoopWaker

T = TypeVar("T")
_CLEANUP_SECONDS = 0.25
_RECHECK_SECONDS = 0.02


class CancelToken:
    """Once cancelled, the sessions that hold this token raise `Cancelled`. It cannot be undone."""

    def __init__(self) -> None:
        self._cancelled = False
        self._listeners: set[weakref.WeakMethod[Callable[[], None]]] = set()

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        """Stop the sessions and runs that hold it. Any thread or signal handler may call this."""
        # No lock, so that a signal handler may call this.
        self._cancelled = True
        for reference in self._listeners.copy():
            if listener := reference():
                listener()

    def _subscribe(self, method: Callable[[], None]) -> None:
        self._listeners.add(weakref.WeakMethod(method, self._listeners.discard))
        if self._cancelled:
            method()


class _CleanupTimeout(Exception):
    """Cleanup is past its deadline and has stopped waiting for a step, which will still happen."""


class Driver:
    """Runs the coroutines of one session, run or handle, for sync and async callers alike.

    `run` and `run_async` are the ways in. The coroutine calls the user's code through `call`,
    `submit`, `launch` or `to_thread`, which choose the thread.
    """

    def __init__(self, token: CancelToken | None = None) -> None:
        self.blocking = True
        """Whether the present caller is a sync one."""
        self.busy = False
        """Whether a coroutine is being run."""
        self.stopped = False
        """Whether `stop` has been called. Check it before each piece of work."""
        self._stop_error: Callable[[], Exception] = lambda: Cancelled("the session was cancelled")
        self._waiting: Future[Any] | None = None
        self._wake: Callable[[], None] = lambda: None
        self._loop: AbstractEventLoop | None = None
        self._loop_waker: LoopWaker | None = None
        self._caller_modes: CallWrapper | None = None
        self._owner_threads: set[OwnerThread] = set()
        self._cleaning_up = 0
        self._cleanup_deadline: float | None = None
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._idle_waiters: list[Future[None]] = []
        self._caller_thread = 0
        self._caller_task: object = None
        if token is not None:
            token._subscribe(self.stop)

    def stop(self, error: Callable[[], Exception] | None = None) -> None:
        """Interrupt the present and all later work, cleanup aside. Any thread may call this."""
        self._stop_error = error or self._stop_error
        self.stopped = True
        if (future := self._waiting) is not None and not self._cleaning_up:
            future.abandon()
            self._wake()

    @property
    def caller(self) -> Caller:
        """Who is waiting for the present coroutine, on whichever thread that is running."""
        return Caller(self._caller_thread, self._caller_task)

    def is_cancelled(self) -> bool:
        """Whether the awaiting task has been cancelled, though its loop may not have got to it."""
        return self._loop_waker is not None and self._loop_waker.cancelled

    def raise_if_stopped(self) -> None:
        if self.stopped:
            self.raise_stop()

    def raise_stop(self) -> NoReturn:
        """Raise the error of a driver that is stopped, and start the cleanup deadline."""
        self.start_cleanup_deadline()
        raise self._stop_error() from None

    def start_cleanup_deadline(self) -> None:
        """Limit how long cleanup waits from now on, unless it is limited already."""
        self._cleanup_deadline = self._cleanup_deadline or time.monotonic() + _CLEANUP_SECONDS

    @property
    def has_cleanup_deadline(self) -> bool:
        return self._cleanup_deadline is not None

    def clear_cleanup_deadline(self) -> None:
        """Call this as new work starts, so that an earlier interruption does not limit cleanup."""
        self._cleanup_deadline = None

    def when_idle(self, *, blocking: bool) -> Future[None]:
        """A future on which another driver can wait until the present coroutine has ended."""
        if Caller.now(blocking=blocking).would_block(self.caller):
            raise RuntimeError(
                "the session is in use further up this thread; to end its run from here, call "
                "cancel_handle().cancel()"
            )
        self._idle_waiters.append(idle := Future[None]())
        if not self.busy:
            idle.finish()
        return idle

    async def call(
        self,
        thread: OwnerThread,
        function: Callable[..., Any],
        *arguments: object,
        essential: bool = False,
    ) -> Any:
        """Call the user's code: on the spot for a sync caller, and otherwise on its owner thread.

        A sync caller also goes through a thread that is pinned, or has calls to finish. A coroutine
        that the function returns is awaited. An `essential` call is made even if its caller is
        cancelled while it is queued.
        """
        if self.blocking and (not (thread.pinned or thread.backlog) or thread.is_current):
            result = function(*arguments)
        else:
            call = self.submit(thread, function, *arguments)
            call.essential = essential
            result = await call
        return await self.launch(result) if type(result) is CoroutineType else result

    def _modes_of_caller(self) -> CallWrapper | None:
        # An async caller's thread may not be this one, so its modes were taken when it came in.
        return thread_modes.capture() if self.blocking else self._caller_modes

    def submit(
        self, thread: OwnerThread, function: Callable[..., T], *arguments: object
    ) -> ThreadCall[T]:
        """Start a call of the user's code on its thread, in the caller's torch and jax modes."""
        self._owner_threads.add(thread)
        if (modes := self._modes_of_caller()) is None:
            return thread.submit(function, *arguments)
        return thread.submit(modes, function, *arguments)

    async def to_thread(self, function: Callable[..., T], *arguments: object) -> T:
        """Make a blocking call that belongs to no env or model, leaving an event loop free."""
        thread = OwnerThread("blocking-call")
        try:
            result: T = await self.call(thread, function, *arguments, essential=True)
        finally:
            self._owner_threads.discard(thread)
            thread.stop()
        return result

    def launch(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start an asyncio coroutine: on an async caller's loop, or else on the background loop."""
        from rlmesh._runtime.asyncio_bridge import CoroutineFuture

        if self.blocking and (modes := self._modes_of_caller()) is not None:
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
                except _CleanupTimeout:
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
        """Steps that wait for each busy owner thread, if there has been an interruption.

        The caller must not get its env or model back in the middle of a call.
        """
        busy = [one for one in self._owner_threads.copy() if one.backlog and not one.is_current]
        return [partial(thread.submit, bool) for thread in busy if self.has_cleanup_deadline]

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine to its end, blocking this thread whenever it waits."""
        self._enter(coroutine, blocking=True)
        this_thread.sync_calls += 1
        try:
            future = coroutine.send(None)
            while True:
                try:
                    self._block(future)
                except BaseException as error:
                    future = coroutine.throw(self._interrupted(future, error))
                else:
                    self._waiting = None
                    future = coroutine.send(None)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        except RuntimeError as error:
            # Python turns a user's StopIteration into this on its way out of a coroutine.
            if isinstance(error.__cause__, StopIteration) and "StopIteration" in str(error):
                vars(error.__cause__).update(vars(error))
                raise error.__cause__ from None
            raise
        finally:
            this_thread.sync_calls -= 1
            self._leave()

    async def run_async(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine to its end in the present asyncio task, leaving the loop free."""
        # asyncio is slow to import, and often not needed.
        from rlmesh._runtime.asyncio_bridge import LoopWaker

        self._enter(coroutine, blocking=False)
        self._loop_waker = waker = LoopWaker()
        self._loop, self._caller_modes = waker.loop, thread_modes.capture()
        try:
            future = coroutine.send(None)
            while True:
                try:
                    await self._await(future, waker)
                except GeneratorExit:
                    coroutine.close()
                    raise
                except BaseException as error:
                    future = coroutine.throw(self._interrupted(future, error))
                else:
                    self._waiting = None
                    future = coroutine.send(None)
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
        self.busy, self.blocking, self._caller_thread = True, blocking, get_ident()
        self._caller_task = None if blocking else Caller.now(blocking=False).task

    def _leave(self) -> None:
        self.busy, self._waiting = False, None
        while self._idle_waiters:
            self._idle_waiters.pop().finish()

    def _interrupted(self, future: Future[Any], error: BaseException) -> BaseException:
        """Note that `error` has ended the wait for `future`. Returns it, to throw in."""
        self._waiting = None
        if not isinstance(error, Exception):
            self.start_cleanup_deadline()
        if not self._cleaning_up:
            future.abandon()
        return error

    def _next_timeout(self, future: Future[Any], waited: bool) -> float | None:
        """How long to wait before checking again, or None for ever. Raises if the wait must end."""
        if not self._cleaning_up:
            if self.stopped:
                self.raise_stop()
            return None
        if self._cleanup_deadline is None:
            return None
        left = self._cleanup_deadline - time.monotonic()
        if left <= 0 and waited and future.is_stuck:
            raise _CleanupTimeout
        return max(left, _RECHECK_SECONDS)

    def _block(self, future: Future[Any]) -> None:
        """Wait for a future in the sync mode."""
        self._waiting = future
        if not (self.stopped or self._cleaning_up) or self._next_timeout(future, False) is None:
            future.fetch()
        if not future.done:
            wakeups, waited = self._wakeups, False
            future.wake = self._wake = lambda: wakeups.put(None)
            future.start()
            while not future.done:
                with contextlib.suppress(Empty):
                    wakeups.get(timeout=self._next_timeout(future, waited))
                waited = True
        if self.stopped and not self._cleaning_up:
            self.raise_stop()

    async def _await(self, future: Future[Any], waker: LoopWaker) -> None:
        """Wait for a future in the async mode."""
        if isinstance(future, AwaitInTask):
            try:
                has_cleanup_deadline = self._cleaning_up and self._cleanup_deadline is not None
                awaitable = future.awaitable
                future.finish(
                    await (waker.shielded(awaitable) if has_cleanup_deadline else awaitable)
                )
            except Exception as error:
                future.finish(error=error)
            return
        self._waiting, waited = future, False
        future.wake, self._wake = waker.wake_now, waker.wake
        future.start()
        while not future.done:
            await waker.wait(self._next_timeout(future, waited))
            waited = True
        if self.stopped and not self._cleaning_up:
            self.raise_stop()
