"""Requests and their replies over one stream, for sync and async callers alike.

Invariants:
- A reply goes only to the request whose id it repeats.
- Any failure, timeout or cancellation ends the whole stream, and fails every request in
  flight. So a late reply can never answer a later request.
- A sync caller reads the stream itself, and an event loop or a poller watches a same-host link.
  The first caller that can do neither starts a reader thread, which from then on reads for all.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from google.protobuf.message import DecodeError

from rlmesh._core.wire import Writer
from rlmesh._remote.options import SLOW_SECONDS
from rlmesh._remote.transport.streams import ClientEnd, Pollable
from rlmesh._remote.wire.messages import Data
from rlmesh._rlmesh import LostConnectionError, ProtocolException, RequestTimeoutError
from rlmesh._runtime.caller import awaiting_loop
from rlmesh._runtime.future import Future
from rlmesh._runtime.poller import EventLoop
from rlmesh._runtime.timers import DeadlineTimer

T = TypeVar("T")
_log = logging.getLogger("rlmesh")


class Reply(Future[T]):
    """The response to one request. `sent` and `size` are the bytes of the two messages."""

    __slots__ = ("_multiplexer", "began", "check_at", "seconds", "sent", "size")

    def __init__(self, multiplexer: RequestMultiplexer[T], seconds: float | None) -> None:
        self.done, self._value, self._error, self.wake = False, None, None, None
        self._multiplexer, self.seconds, self.sent, self.size = multiplexer, seconds, 0, 0
        self.began = now = time.monotonic()
        # It is checked on twice: first to log that it is slow, and then to give up.
        self.check_at = now + (SLOW_SECONDS if seconds is None or seconds > 60 else seconds / 2)

    def fetch(self) -> None:
        multiplexer = self._multiplexer
        if multiplexer.loop is not None:
            multiplexer.detach_from_loop()
        while not (self.done or multiplexer.has_reader):
            multiplexer.deliver(multiplexer.stream.receive())

    def start(self) -> None:
        if not self.done:
            self._multiplexer.watch()

    @property
    def needs_start(self) -> bool:
        return not self._multiplexer.has_reader and self._multiplexer.loop is None

    def spin(self) -> None:
        multiplexer, link = self._multiplexer, self._multiplexer.link
        if link is not None and not (multiplexer.has_reader or link.waiter.rests()):
            if multiplexer.loop is not None:
                multiplexer.detach_from_loop()
            if link.waiter.spin(link.socket.fileno()):
                multiplexer.read_if_ready(link)

    def abandon(self) -> None:
        if not self.done:
            self._multiplexer.fail(InterruptedError("the call was cancelled"))


class RequestMultiplexer(Generic[T]):
    """Matches one stream's responses to the requests that wait for them, and times those out."""

    def __init__(self, stream: ClientEnd, parse: Callable[[Data], T], peer: object) -> None:
        self.stream, self.link = stream, stream.pollable
        self.failure: Exception | None = None
        """Why the stream has ended, if it has."""
        self.has_reader = False
        """Whether a reader thread has been started."""
        self.loop: EventLoop | None = None
        """The event loop that is watching the stream, if one is."""
        self._parse, self._peer = parse, peer
        self._waiting: dict[str, Reply[T]] = {}
        self._timer = DeadlineTimer(self._check_deadlines)
        self._lock = threading.RLock()

    def expect(self, request_id: str = "", seconds: float | None = None) -> Reply[T]:
        """Register for the response to a request. That of a unary call has no id."""
        self._waiting[request_id] = reply = Reply(self, seconds)
        if self.failure is not None:  # checked after, as `fail` sets it before it looks for us
            self._fail_waiting()
        elif reply.check_at < self._timer.deadline and request_id:
            self._timer.set(reply.check_at)
        return reply

    def send(self, data: Writer, request_id: str, seconds: float | None) -> Reply[T]:
        """Send an encoded request, which times out after `seconds`."""
        if self.has_reader or self.loop is not None:
            reply = self.expect(request_id, seconds)
            self.stream.send(data)
            return reply
        try:  # nobody else could read the reply, so the peer may as well begin at once
            self.stream.send(data)
            return self.expect(request_id, seconds)
        except BaseException:
            self.fail(InterruptedError("the call was cancelled"))
            raise

    def _check_deadlines(self) -> None:
        """On the timer's thread, log a request that is slow, and fail all if one is overdue."""
        if self.loop is not None:  # it may be busy with a slow model, while the replies lie there
            self._read_ready(self._watched)
        waiting, now, slow = self._waiting.copy(), time.monotonic(), None
        for request_id, reply in waiting.items():
            op, deadline = request_id.split(":")[1], reply.began + (reply.seconds or math.inf)
            if deadline <= now:
                late = f"{self._peer} did not answer {op} within {reply.seconds:g} s"
                self.fail(
                    RequestTimeoutError(f"{late}; to wait longer, raise request_timeout_seconds")
                )
            elif reply.check_at <= now:
                reply.check_at, slow = deadline, (op, self._peer, now - reply.began)
        if slow and self.failure is None:
            _log.warning("still waiting for %s from %s after %.2g s", *slow)
        soonest = min((reply.check_at for reply in waiting.values()), default=math.inf)
        if soonest < self._timer.deadline:
            self._timer.set(soonest)

    def deliver(self, data: Data | None) -> None:
        """Give a message to the reply that waits for it. None means that the stream has ended."""
        if data is None:
            self.fail(self.failure or self.stream.failure())
            return
        try:
            message = self._parse(data)
        except (DecodeError, ValueError) as error:
            self.fail(ProtocolException(f"{self._peer} sent a malformed reply: {error}"))
            return
        request_id = getattr(message, "request_id", "")
        if (reply := self._waiting.pop(request_id, None)) is None:
            self.fail(ProtocolException(f"{self._peer} answered unknown request {request_id!r}"))
        else:
            reply.size = len(data)
            reply.finish(message)

    def watch(self) -> None:
        """Make sure that replies are read although the caller does not read them."""
        with self._lock:
            if not self.has_reader and self.failure is None:
                self._watch()

    def _watch(self) -> None:
        if (link := self.link) is None or (loop := awaiting_loop()) is None:
            self.detach_from_loop()
            self.has_reader = True
            threading.Thread(
                target=self._read_until_failure, name="rlmesh-reader", daemon=True
            ).start()
        elif loop is not self.loop:
            self.detach_from_loop()
            self.loop, self._watched = loop, link.duplicate()
            loop.add_reader(self._watched, partial(self._read_ready, self._watched))

    def _read_until_failure(self) -> None:
        while self.failure is None:
            self.deliver(self.stream.receive())
        self.stream.drain()

    def _read_ready(self, watched: object) -> None:
        """Deliver the messages that have come, unless the loop no longer watches that socket."""
        with self._lock:
            if self.loop is not None and watched is self._watched and self.link is not None:
                for _ in range(len(self._waiting) or 1):
                    if not self.read_if_ready(self.link):
                        break

    def read_if_ready(self, link: Pollable) -> bool:
        """Deliver a message if one has come, without blocking. Returns whether one had."""
        if (data := link.receive(False)) is not False:
            self.deliver(data)
        return bool(data)

    def detach_from_loop(self) -> None:
        """Stop a loop from watching. It has a duplicate of the socket, which only it may close."""
        with self._lock:
            loop, self.loop = self.loop, None
            if loop is None:
                return
            watched = self._watched

        def forget() -> None:
            loop.remove_reader(watched)
            watched.close()

        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(forget)
            return
        watched.close()  # the loop has closed

    def fail(self, error: Exception) -> None:
        """End the stream, and fail every request. Any thread may call this; it does not block."""
        if self.failure is None:
            self.failure = error
            self._timer.close()
            self.stream.cancel()
            self.detach_from_loop()
        self._fail_waiting()

    def _fail_waiting(self) -> None:
        assert self.failure is not None
        with contextlib.suppress(KeyError):
            while True:
                # Each caller gets its own copy, as each adds its own traceback and notes.
                self._waiting.popitem()[1].finish(error=type(self.failure)(*self.failure.args))

    def close(self) -> None:
        self.fail(LostConnectionError(f"the connection to {self._peer} is closed"))
        if not self.has_reader:
            self.stream.drain()
