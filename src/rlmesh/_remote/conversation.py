"""Requests and their replies over one stream, for sync and async callers alike.

Invariants:
- A reply goes only to the request whose id it repeats.
- Any failure, timeout or cancellation ends the whole conversation, and fails every request in
  flight. So a late reply can never answer a later request.
- A sync caller reads the stream itself. The first caller that cannot starts a reader thread,
  which from then on reads for everybody.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import Any, SupportsBytes

from google.protobuf.message import DecodeError

from rlmesh._remote.grpc_channel import ClientStream
from rlmesh._rlmesh import ProtocolException
from rlmesh._run.alarm import Alarm
from rlmesh._run.pending import Pending


class Reply(Pending[Any]):
    __slots__ = ("_conversation", "deadline", "seconds", "size")

    def __init__(self, conversation: Conversation, seconds: float | None) -> None:
        super().__init__()
        self._conversation, self.seconds = conversation, seconds
        self.deadline = math.inf if seconds is None else time.monotonic() + seconds
        self.size = 0

    def pump(self) -> None:
        while not self.done and not self._conversation.has_reader:
            self._conversation.read()

    def start(self) -> None:
        self._conversation.start_reader()

    def abandon(self) -> None:
        if not self.done:
            self._conversation.fail(InterruptedError("the call was cancelled"))


class Conversation:
    def __init__(self, stream: ClientStream, parse: Callable[[bytes], Any], peer: object) -> None:
        self.failure: Exception | None = None
        self.has_reader = False
        self._stream, self._parse, self._peer = stream, parse, peer
        self._waiting: dict[str, Reply] = {}
        self._alarm = Alarm(self._expire)
        self._lock = threading.RLock()

    def ask(
        self,
        data: SupportsBytes,
        request_id: str = "",
        seconds: float | None = None,
    ) -> Reply:
        reply = Reply(self, seconds)
        with self._lock:
            if self.failure is not None:
                reply.finish(error=_copy(self.failure))
                return reply
            self._waiting[request_id] = reply
            self._set_alarm()
        self._stream.send(data)
        return reply

    def _set_alarm(self) -> None:
        self._alarm.set(min([reply.deadline for reply in self._waiting.values()], default=math.inf))

    def _expire(self) -> None:
        with self._lock:
            for request_id, reply in self._waiting.copy().items():
                if reply.deadline <= time.monotonic():
                    self.fail(
                        TimeoutError(
                            f"{self._peer} did not answer {request_id.split(':')[1]} within "
                            f"{reply.seconds:g} s; to wait longer, raise request_timeout_seconds"
                        )
                    )
            self._set_alarm()

    def read(self) -> None:
        """Block for one message, and deliver it."""
        if (data := self._stream.receive()) is None:
            self.fail(self._stream.failure())
            return
        try:
            message = self._parse(data)
        except (DecodeError, ValueError) as error:
            self.fail(ProtocolException(f"{self._peer} sent a malformed reply: {error}"))
            return
        request_id = getattr(message, "request_id", "")
        with self._lock:
            reply = self._waiting.pop(request_id, None)
        if reply is None:
            self.fail(ProtocolException(f"{self._peer} answered unknown request {request_id!r}"))
        else:
            reply.size = len(data)
            reply.finish(message)

    def start_reader(self) -> None:
        if not self.has_reader and self.failure is None:
            self.has_reader = True
            threading.Thread(target=self._read_on, name="rlmesh-reader", daemon=True).start()

    def _read_on(self) -> None:
        while self.failure is None:
            self.read()
        self._stream.drain()

    def fail(self, error: Exception) -> None:
        """End the conversation. Any thread may call this, and it does not block."""
        with self._lock:
            if self.failure is not None:
                return
            self.failure, waiting, self._waiting = error, self._waiting, {}
        self._alarm.close()
        self._stream.cancel()
        for reply in waiting.values():
            reply.finish(error=_copy(error))

    def close(self) -> None:
        self.fail(ConnectionError(f"the connection to {self._peer} is closed"))
        if not self.has_reader:
            self._stream.drain()


def _copy(error: Exception) -> Exception:
    """Each caller gets its own, as each adds its own traceback and notes."""
    return type(error)(*error.args)
