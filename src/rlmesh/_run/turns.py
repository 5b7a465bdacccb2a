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

_ADVICE = (
    "has an episode-end hook but its predict takes no `context`, so it holds one episode's state "
    'at a time. Keep that state in context["state"], or give each session an instance of its own'
)


@dataclass(frozen=True, slots=True)
class _Claim:
    episode: Episode
    caller: Caller
    granted: Pending[None]


class Turns:
    def __init__(self, name: str) -> None:
        self._name = name
        self._claims: deque[_Claim] = deque()  # the first holds the turn
        self._lock = threading.RLock()
        self._warned = False

    async def take(self, episode: Episode, *, blocking: bool) -> Episode | None:
        """Wait for the turn. Returns a finished episode that the caller must now end, if any."""
        claim = _Claim(episode, Caller.now(blocking=blocking), Pending())
        with self._lock:
            holder = self._claims[0] if self._claims else None
            if holder and claim.caller.would_block(holder.caller):
                if not holder.episode.done:
                    raise RuntimeError(
                        f"another session of this caller is mid-episode on {self._name}, which "
                        + _ADVICE
                    )
                self._claims[0] = claim
                return holder.episode
            self._claims.append(claim)
        try:
            if holder:
                if not self._warned:
                    self._warned = True
                    warnings.warn(f"episodes take turns: {self._name} {_ADVICE}", stacklevel=2)
                await claim.granted
        except BaseException:
            self.give_up(episode)
            raise
        return None

    def holds(self, episode: Episode) -> bool:
        with self._lock:
            return bool(self._claims) and self._claims[0].episode is episode

    def give_up(self, episode: Episode) -> None:
        with self._lock:
            held = self.holds(episode)
            self._claims = deque(claim for claim in self._claims if claim.episode is not episode)
            if held and self._claims:
                self._claims[0].granted.finish()


turns_of = Attached(Turns)
