"""Which client has which envs, and on which thread each env lives."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlmesh._envs.env import Env
from rlmesh._remote.transport.grpc_listener import Refusal
from rlmesh._remote.transport.grpc_stream import Status
from rlmesh._remote.transport.streams import Incoming
from rlmesh._runtime.owner_thread import OwnerThread

_log = logging.getLogger("rlmesh")
# A client that hangs up and dials again may overtake the news that it hung up.
_HANDOVER_SECONDS = 0.3


@dataclass(slots=True, eq=False)
class EnvSlot:
    """A thread, and the env that is made, called and closed on it."""

    worker: OwnerThread
    env: Env | None = None

    def destroy(self) -> None:
        env, self.env = self.env, None
        if env is not None:
            env.destroy()


@dataclass(slots=True, eq=False)
class EnvLease:
    """What one client has: a berth for each lane, or one for a whole vector env."""

    slots: Sequence[EnvSlot]
    holder: Incoming | None = None


class EnvHost:
    """Env objects that clients take turns on or, with `make`, fresh envs for each client."""

    def __init__(
        self, first: EnvLease, make: Callable[[], Env] | None, max_sessions: int, *, owns_envs: bool
    ) -> None:
        self.slots_per_lease, self.makes_envs = len(first.slots), make is not None
        self._make, self._owns_envs = make, owns_envs
        self._limit = 1 if make is None else max_sessions
        self._seats = [first]
        self._lock, self._making = threading.Lock(), threading.Lock()
        self._closed = False

    def claim(self, stream: Incoming) -> EnvLease:
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while not (seat := self._take_seat(stream, queue=time.monotonic() > deadline)):
            if time.monotonic() > deadline + 0.02:
                busy = (
                    "the env has an active Join session from another client; close that one, or "
                    "serve a factory, which gives each client an env"
                    if self._make is None
                    else f"all {self._limit} envs have an active Join session; raise max_sessions"
                )
                raise Refusal(Status.failed_precondition, busy)
            time.sleep(0.01)
        return seat

    def _take_seat(self, stream: Incoming, *, queue: bool) -> EnvLease | None:
        with self._lock:
            if self._closed:
                raise Refusal(Status.unavailable, "the server is stopping")
            seat = next((seat for seat in self._seats if seat.holder is None), None)
            if seat is None and len(self._seats) < self._limit:
                seat = EnvLease([EnvSlot(OwnerThread("env")) for _ in range(self.slots_per_lease)])
                self._seats.append(seat)
            if seat is None and queue:  # behind a call whose client has left
                seat = next((s for s in self._seats if s.holder and s.holder.has_ended()), None)
                for slot in seat.slots if seat else ():
                    slot.worker.submit(self._clear, slot)
            if seat is not None:
                seat.holder = stream
            return seat

    def env_in(self, slot: EnvSlot) -> Env:
        """On the berth's thread."""
        if slot.env is None:
            assert self._make is not None
            with self._making:  # a simulator's set-up is seldom thread-safe
                slot.env = self._make()
        return slot.env

    def release(self, seat: EnvLease, stream: Incoming) -> None:
        """A made env is not passed on, so that no client's result depends on an earlier one's."""
        with self._lock:
            ours = seat.holder is stream and not self._closed  # else it has been cleared already
            calls = [slot.worker.submit(self._clear, slot) for slot in seat.slots if ours]
        for call in calls:
            call.join()
        with self._lock:
            if seat.holder is stream:
                seat.holder = None

    def _clear(self, slot: EnvSlot) -> None:
        try:
            if self._make is not None:
                slot.destroy()
        except Exception:
            _log.exception("closing an env failed")

    def close(self, seconds: float) -> None:
        with self._lock:
            self._closed = True
        slots = [slot for seat in self._seats for slot in seat.slots]
        calls = [slot.worker.submit(slot.destroy) for slot in slots if self._owns_envs]
        for slot in slots:
            slot.worker.stop()
        deadline = time.monotonic() + seconds
        finished = [call for call in calls if call.join(deadline - time.monotonic())]
        if len(finished) < len(calls):
            _log.warning("an env did not close within %g s", seconds)
        for call in finished:
            call.result()
