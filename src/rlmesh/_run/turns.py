"""Keeps two episodes from interleaving on a model that holds one episode's state itself."""

from __future__ import annotations

import threading
import warnings
from collections import deque
from dataclasses import dataclass

from rlmesh._run.attached import Attached
from rlmesh._run.caller import Caller
from rlmesh._run.pending import Pending
from rlmesh._run.ports import Episode


def advice(name: str) -> str:
    return (
        f"episodes take turns on {name}: it has an episode-end hook but its predict takes no "
        "`context`, so it holds one episode's state at a time. Keep that state in "
        'context["state"], or pass replicas=N to build N instances'
    )


@dataclass(slots=True)
class _Claim:
    episode: Episode
    caller: Caller | None
    """None on a server, where each request waits by itself."""
    granted: Pending[Episode | None]
    offered: bool = False


class Turns:
    def __init__(self, name: str) -> None:
        self.name = name
        self._claims: deque[_Claim] = deque()  # the first holds the turn
        self._lock = threading.RLock()
        self._warned = False

    async def take(self, episode: Episode, caller: Caller | None) -> Episode | None:
        """Wait for the turn. Returns a finished episode that the caller must now end, if any."""
        claim = _Claim(episode, caller, Pending())
        with self._lock:
            holder = self._claims[0] if self._claims else None
            if holder and holder.offered:
                self._claims[0] = claim
                return holder.episode
            if holder and caller and holder.caller and caller.would_block(holder.caller):
                raise RuntimeError(f"this caller has another episode open, and {advice(self.name)}")
            self._claims.append(claim)
        if holder is None:
            return None
        try:
            if not self._warned:
                self._warned = True
                warnings.warn(advice(self.name), stacklevel=2)
            return await claim.granted
        except BaseException:
            self.give_up(episode)
            raise

    def holds(self, episode: Episode) -> bool:
        with self._lock:
            return bool(self._claims) and self._claims[0].episode is episode

    def offer(self, episode: Episode) -> None:
        """It is done, but not ended. Whoever wants the turn may end it."""
        with self._lock:
            if self.holds(episode):
                self._claims[0].offered = True
                if len(self._claims) > 1:
                    self._claims.popleft()
                    self._claims[0].granted.finish(episode)

    def give_up(self, episode: Episode) -> None:
        with self._lock:
            held = self.holds(episode)
            self._claims = deque(claim for claim in self._claims if claim.episode is not episode)
            if held and self._claims:
                self._claims[0].granted.finish()


turns_of = Attached(Turns)
