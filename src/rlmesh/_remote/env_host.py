"""Which client has which env, and on which thread each env lives."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from rlmesh._env import Env
from rlmesh._remote.grpc_listener import Refusal, ServerStream
from rlmesh._remote.grpc_stream import Status
from rlmesh._run.worker import Worker

_log = logging.getLogger("rlmesh")
# A client that hangs up and dials again may overtake the news that it hung up.
_HANDOVER_SECONDS = 0.3


@dataclass(slots=True, eq=False)
class Seat:
    """A thread, and the env that is made, called and closed on it."""

    worker: Worker
    env: Env | None = None
    holder: ServerStream | None = None


class EnvHost:
    """One env object that clients take turns on or, with `make`, a fresh env for each client."""

    def __init__(
        self, first: Seat, make: Callable[[], Env] | None, max_sessions: int, *, owns_env: bool
    ) -> None:
        self.first = first
        self._make, self._owns_env = make, owns_env
        self._limit = 1 if make is None else max_sessions
        self._seats = [first]
        self._lock = threading.Lock()
        self._closed = False

    def claim(self, stream: ServerStream) -> Seat:
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while not (seat := self._take_seat(stream)):
            if time.monotonic() > deadline:
                busy = (
                    "the env has an active Join session from another client; close that one, or "
                    "serve a factory, which gives each client an env"
                    if self._make is None
                    else f"all {self._limit} envs have an active Join session; raise max_sessions"
                )
                raise Refusal(Status.failed_precondition, busy)
            time.sleep(0.01)
        return seat

    def _take_seat(self, stream: ServerStream) -> Seat | None:
        with self._lock:
            if self._closed:
                raise Refusal(Status.unavailable, "the server is stopping")
            seat = next((seat for seat in self._seats if seat.holder is None), None)
            if seat is None and len(self._seats) < self._limit:
                self._seats.append(seat := Seat(Worker("env")))
            if seat is None:  # queue behind a call whose client has left
                seat = next((s for s in self._seats if s.holder and s.holder.has_ended()), None)
            if seat is not None:
                seat.holder = stream
            return seat

    def env_of(self, seat: Seat) -> Env:
        """On the seat's thread."""
        if seat.env is None:
            assert self._make is not None
            seat.env = self._make()
        return seat.env

    def release(self, seat: Seat, stream: ServerStream) -> None:
        """On the seat's thread. A made env is not passed on, so no client's result has a past."""
        try:
            if self._make is not None:
                _close(seat)
        except Exception:
            _log.exception("closing an env failed")
        finally:
            with self._lock:
                if seat.holder is stream:
                    seat.holder = None

    def close(self, seconds: float) -> None:
        with self._lock:
            self._closed = True
        calls = [seat.worker.submit(_close, seat) for seat in self._seats if self._owns_env]
        for seat in self._seats:
            seat.worker.stop()
        deadline = time.monotonic() + seconds
        finished = [call for call in calls if call.join(deadline - time.monotonic())]
        if len(finished) < len(calls):
            _log.warning("an env did not close within %g s", seconds)
        for call in finished:
            call.result()


def _close(seat: Seat) -> None:
    env, seat.env = seat.env, None
    if env is not None:
        env.destroy()
