"""Finds the episodes that are copies of earlier ones, and so are no further evidence."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from itertools import compress

from rlmesh.results.episode import EpisodeResult

_ending_of = operator.attrgetter(
    "steps", "terminated", "truncated", "success", "success_final", "first_success_step"
)
_ROUNDING = 1e-6  # a float32 policy's actions differ by about this much with the size of its batch


def ended_by_itself(episode: EpisodeResult) -> bool:
    """False if an error or the viewer ended it, so that nobody knows how it would have ended."""
    return episode.error is None and not episode.cut_short


def _ended_alike(one: EpisodeResult, other: EpisodeResult) -> bool:
    return _ending_of(one) == _ending_of(other) and (
        math.isclose(one.reward, other.reward, rel_tol=_ROUNDING)
        or (math.isnan(one.reward) and math.isnan(other.reward))
    )


class Repeats:
    """Is told one task's episodes in turn, and says which of them began as an earlier one did."""

    def __init__(self) -> None:
        self.shows_chance = False
        """Whether two that began alike have ended differently, in which case every one counts."""
        self._firsts: dict[Hashable, EpisodeResult] = {}

    def add(self, episode: EpisodeResult) -> bool:
        """Returns whether it is the first that began as it did."""
        if episode.start_digest is None:
            return True
        # An error or a key press is no chance in the steps, so such episodes are kept apart.
        start = episode.start_digest, episode.error is None, episode.cut_short
        if (first := self._firsts.get(start)) is None:
            self._firsts[start] = episode
            return True
        if not self.shows_chance and ended_by_itself(episode):
            self.shows_chance = not _ended_alike(first, episode)
        return False


def counted(episodes: Sequence[EpisodeResult]) -> list[bool]:
    """For each episode, whether it counts in intervals and tests."""
    repeats = Repeats()
    firsts = list(map(repeats.add, episodes))
    return [True] * len(firsts) if repeats.shows_chance else firsts


def distinct(episodes: Sequence[EpisodeResult]) -> list[EpisodeResult]:
    return list(compress(episodes, counted(episodes)))
