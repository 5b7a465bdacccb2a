"""Keeps two episodes from interleaving on a model that holds one episode's state itself."""

from __future__ import annotations

import threading
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from rlmesh._episode.ports import Episode
from rlmesh._models.changes import ChangeDetector
from rlmesh._runtime.caller import Caller
from rlmesh._runtime.future import Future
from rlmesh._runtime.owner_thread import PerObject


def turn_taking_advice(name: str) -> str:
    return (
        f"episodes take turns on {name}: it has a reset or an episode-end hook, or predicting "
        "changes it, so it holds one episode's state at a time. Keep that state in "
        'context["state"] and set stateless=True, or pass replicas=N to play on N copies'
    )


@dataclass(slots=True)
class _Claim:
    """One episode's place in the queue for the lock."""

    episode: Episode
    caller: Caller | None
    """None on a server, where each request waits by itself."""
    granted: Future[Episode | None]
    offered: bool = False


class EpisodeLock:
    """Lets one episode at a time use a policy, across all the runs and sessions that share it.

    It also tracks the episodes that overlap on a policy which has not yet been seen to keep state.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._claims: deque[_Claim] = deque()  # the first holds the lock
        self._mutex = threading.RLock()
        self._warned = False
        self.changes_itself = False
        """Whether a prediction has been seen to change the model."""
        self.overlapping: dict[Episode, Caller | None] = {}
        """The open episodes that need no lock, since no prediction has changed it so far."""
        self.unchecked: tuple[Episode, ChangeDetector] | None = None
        """An episode that may still be in a prediction which began before it was watched."""
        self._unwatched: tuple[Episode, Callable[[], bool]] | None = None

    def overlap(
        self,
        episode: Episode,
        changes: ChangeDetector,
        caller: Caller | None,
        start_watching: Callable[[], bool] | None,
    ) -> int | None:
        """Open an episode without the lock. Returns how many others are open, or None if it cannot.

        If it is the only one, its predictions may go unwatched. `start_watching` is then called
        when another opens, and says whether they have changed the model.
        """
        with self._mutex:
            if self._unwatched is not None:
                (lone, has_changed), self._unwatched = self._unwatched, None
                if has_changed():
                    self.changed_by(lone)
            self.check_unwatched_call(episode)  # before the refresh, which would hide its change
            if self.changes_itself:
                return None
            changes.refresh()
            if start_watching and not self.overlapping:
                self._unwatched = episode, start_watching
            self.overlapping[episode] = caller
            return len(self.overlapping) - 1

    def check_unwatched_call(self, caller: Episode) -> bool:
        """Put any change down to the `unchecked` episode. Returns False if there is none.

        Its unwatched prediction is known to be over once it is the `caller` itself.
        """
        with self._mutex:
            if self.unchecked is None:
                return False
            episode, changes = self.unchecked
            if episode is caller:
                self.unchecked = None
            if not self.changes_itself and changes.changed():
                self.changed_by(episode)
            return True

    def _stop_overlapping(self, episode: Episode) -> None:
        if self.unchecked is not None and self.unchecked[0] is episode:
            self.check_unwatched_call(episode)
        self.overlapping.pop(episode, None)
        if self._unwatched is not None and self._unwatched[0] is episode:
            self._unwatched = None

    def changed_by(self, episode: Episode) -> None:
        """That episode's state is now in the model. It gets the lock, and the others restart."""
        with self._mutex:
            self.changes_itself = True
            if episode in self.overlapping:
                self._claims.append(_Claim(episode, self.overlapping[episode], Future()))
            elif self._claims and not self.holds(episode):  # it ran at the same time as the holder
                self.release(self._claims[0].episode)
            self.overlapping.clear()

    async def acquire(self, episode: Episode, caller: Caller | None) -> Episode | None:
        """Wait for the lock. Returns any finished episode that the caller must now end."""
        claim = _Claim(episode, caller, Future())
        with self._mutex:
            holder = self._claims[0] if self._claims else None
            if holder and holder.offered:
                self._claims[0] = claim
                return holder.episode
            if holder and caller and holder.caller and caller.would_block(holder.caller):
                raise RuntimeError(
                    f"this caller has another episode open, and {turn_taking_advice(self.name)}"
                )
            self._claims.append(claim)
        if holder is None:
            return None
        try:
            if not self._warned:
                self._warned = True
                warnings.warn(turn_taking_advice(self.name), stacklevel=2)
            return await claim.granted
        except BaseException:
            self.release(episode)
            raise

    @property
    def locked(self) -> bool:
        return bool(self._claims)

    def holds(self, episode: Episode) -> bool:
        with self._mutex:
            return bool(self._claims) and self._claims[0].episode is episode

    def offer(self, episode: Episode) -> None:
        """The episode is done, but not ended. Whoever wants the lock may take it, and end it."""
        with self._mutex:
            self._stop_overlapping(episode)
            if self.holds(episode):
                self._claims[0].offered = True
                if len(self._claims) > 1:
                    self._claims.popleft()
                    self._claims[0].granted.finish(episode)

    def release(self, episode: Episode) -> None:
        with self._mutex:
            self._stop_overlapping(episode)
            held = self.holds(episode)
            self._claims = deque(claim for claim in self._claims if claim.episode is not episode)
            if held and self._claims:
                self._claims[0].granted.finish()


episode_lock_of = PerObject(EpisodeLock)
"""The lock that a policy object or a Model has for life."""
