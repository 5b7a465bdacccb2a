"""Ends a run once its success rate is known well enough."""

from __future__ import annotations

from collections import Counter

from rlmesh.results import EpisodeResult, intervals
from rlmesh.results.episode import Repeats


class EarlyStop:
    """Takes episodes in order of index, whatever order they end in: short ones end first.

    Copies of earlier episodes never narrow the interval. So it also gives up after as many of them
    in a row as the width could have needed in all, and the result says that it is still too wide.
    """

    def __init__(self, width: float) -> None:
        self.stopped_at: int | None = None
        """How many episodes it took."""
        self._width, self._ahead, self._repeats = width, dict[int, EpisodeResult](), Repeats()
        self._every, self._firsts = Counter[bool](), Counter[bool]()
        self._taken = self._copies_in_a_row = 0

    def feed(self, episode: EpisodeResult) -> None:
        if episode.error is None and episode.success is None:
            raise ValueError(
                f"until_width is about the success rate, but episode {episode.index} has no "
                "success flag"
            )
        self._ahead[episode.index] = episode
        while self.stopped_at is None and self._taken in self._ahead:
            episode, self._taken = self._ahead.pop(self._taken), self._taken + 1
            if episode.error is None and self._is_enough_with(episode):
                self.stopped_at = self._taken

    def _is_enough_with(self, episode: EpisodeResult) -> bool:
        first, chance = self._repeats.add(episode), self._repeats.shows_chance
        self._every[bool(episode.success)] += 1
        self._firsts[bool(episode.success)] += first
        self._copies_in_a_row = 0 if first or chance else self._copies_in_a_row + 1
        tallies = [self._every] if chance else [self._every, self._firsts]
        counts = {(tally[True], tally.total()) for tally in tallies}
        low, high = intervals.hull(intervals.sequence(*count) for count in counts)
        patience = intervals.episodes_for_width(self._width)
        return high - low <= self._width or self._copies_in_a_row >= patience
