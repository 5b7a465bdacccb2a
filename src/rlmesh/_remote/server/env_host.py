"""Keeps track of which client has which envs, and of the thread on which each env lives."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rlmesh._envs.builder import EnvBuilder
from rlmesh._envs.env import Env
from rlmesh._remote.transport.streams import ServerEnd, StatusError
from rlmesh._runtime.owner_thread import OwnerThread

T = TypeVar("T")
_log = logging.getLogger("rlmesh")
# A client that disconnects and reconnects may overtake the news that it disconnected.
_HANDOVER_SECONDS = 0.3


@dataclass(slots=True, eq=False)
class EnvSlot:
    """A thread, and the env that is made, called and closed on it."""

    thread: OwnerThread
    env: Env | None = None
    builder: EnvBuilder | None = None
    """What makes its env, and so which variant that is. An env object has none."""

    def destroy(self) -> None:
        env, self.env = self.env, None
        if env is not None:
            env.destroy()


@dataclass(slots=True, eq=False)
class EnvLease:
    """The envs that one client has: a slot for each lane, or one for a whole vector env."""

    slots: Sequence[EnvSlot]
    holder: ServerEnd | None = None

    def has_built(self, builder: EnvBuilder | None) -> bool:
        """Whether it has that builder's envs ready."""
        return all(slot.builder is builder and slot.env is not None for slot in self.slots)


class EnvHost:
    """Leases a server's envs to its clients.

    They take turns on the env objects of the `first` lease or, with `make`, each get fresh envs.
    All variants share the leases, so a server holds no more envs for having many.
    """

    def __init__(
        self,
        first: EnvLease,
        make: Callable[[EnvBuilder], Env] | None,
        max_sessions: int,
        *,
        owns_envs: bool,
    ) -> None:
        self.first, self._make, self._owns_envs = first, make, owns_envs
        self._limit = 1 if make is None else max_sessions
        self._leases = [first]
        self._lock, self._making = threading.Lock(), threading.Lock()
        self._closed = False

    def acquire(self, stream: ServerEnd, builder: EnvBuilder | None) -> EnvLease:
        """Lease that builder's envs to a client, or end its call if none comes free in a moment."""
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while not (lease := self._try_acquire(stream, builder, queue=time.monotonic() > deadline)):
            if time.monotonic() > deadline + 0.02:
                busy = (
                    "the env has an active Join session from another client; close that one, or "
                    "serve a factory, which gives each client an env"
                    if self._make is None
                    else f"all {self._limit} envs have an active Join session; raise max_sessions"
                )
                raise StatusError("failed_precondition", busy)
            time.sleep(0.01)
        return lease

    def _try_acquire(
        self, stream: ServerEnd, builder: EnvBuilder | None, *, queue: bool
    ) -> EnvLease | None:
        """A free lease or a new one. With `queue`, also one whose client has left during a call."""
        with self._lock:
            if self._closed:
                raise StatusError("unavailable", "the server is stopping")
            free = [lease for lease in self._leases if lease.holder is None]
            lease = max(free, key=lambda lease: lease.has_built(builder), default=None)
            if lease is None and len(self._leases) < self._limit:
                lease = EnvLease([EnvSlot(OwnerThread("env")) for _ in self.first.slots])
                self._leases.append(lease)
            if lease is None and queue:  # behind a call whose client has left
                lease = next((x for x in self._leases if x.holder and x.holder.has_ended()), None)
            if lease is None:
                return None
            for slot in lease.slots:
                if lease.holder is not None or slot.builder is not builder:
                    slot.builder = builder
                    slot.thread.submit(self._clear, slot)
            lease.holder = stream
            return lease

    def env_in(self, slot: EnvSlot) -> Env:
        """The slot's env, which is made now if need be. Call this on the slot's thread."""
        if slot.env is None:
            assert self._make is not None
            assert slot.builder is not None
            with self._making:  # a simulator's set-up is seldom thread-safe
                slot.env = self._make(slot.builder)
        return slot.env

    def inspect(self, stream: ServerEnd, builder: EnvBuilder, read: Callable[[list[Env]], T]) -> T:
        """Build envs in a free lease and `read` them. They are left there for the next client."""
        lease = self.acquire(stream, builder)
        try:
            calls = [slot.thread.submit(self.env_in, slot) for slot in lease.slots]
            found = read([call.result() for call in [call for call in calls if call.join()]])
        except BaseException:
            self.release(lease, stream)
            raise
        with self._lock:
            if lease.holder is not stream:  # so what was read may be another client's variant
                raise StatusError("unavailable", "the client left while its env was being built")
            lease.holder = None
        return found

    def release(self, lease: EnvLease, stream: ServerEnd) -> None:
        """Take a lease back from a client.

        An env that was made for it is destroyed, so that no client's result depends on an earlier
        one's.
        """
        with self._lock:
            ours = lease.holder is stream and not self._closed  # else it has been cleared already
            calls = [slot.thread.submit(self._clear, slot) for slot in lease.slots if ours]
        for call in calls:
            call.join()
        with self._lock:
            if lease.holder is stream:
                lease.holder = None

    def _clear(self, slot: EnvSlot) -> None:
        """Destroy the slot's env, if it was made for another client or as another variant."""
        try:
            if self._make is not None:
                slot.destroy()
        except Exception:
            _log.exception("closing an env failed")

    def close(self, seconds: float) -> None:
        """Destroy the envs if they are the server's own, and stop their threads."""
        with self._lock:
            self._closed = True
        slots = [slot for lease in self._leases for slot in lease.slots]
        calls = [slot.thread.submit(slot.destroy) for slot in slots if self._owns_envs]
        for slot in slots:
            slot.thread.stop()
        deadline = time.monotonic() + seconds
        finished = [call for call in calls if call.join(deadline - time.monotonic())]
        if len(finished) < len(calls):
            _log.warning("an env did not close within %g s", seconds)
        for call in finished:
            call.result()
