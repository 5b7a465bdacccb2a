"""Ends a run once its success rate is known well enough."""

from __future__ import annotations

from rlmesh.results import EpisodeResult, intervals


class EarlyStop:
    """Takes episodes in order of index, whatever order they end in: short ones end first."""

    def __init__(self, width: float) -> None:
        self.stopped_at: int | None = None
        """How many episodes it took."""
        self._width, self._ahead = width, dict[int, EpisodeResult]()
        self._taken = self._scored = self._successes = 0

    def feed(self, episode: EpisodeResult) -> None:
        if episode.error is None and episode.success is None:
            raise ValueError(
                f"until_width is about the success rate, but episode {episode.index} has no "
                "success flag"
            )
        self._ahead[episode.index] = episode
        while self.stopped_at is None and self._taken in self._ahead:
            episode, self._taken = self._ahead.pop(self._taken), self._taken + 1
            if episode.error is None:
                self._scored += 1
                self._successes += bool(episode.success)
                low, high = intervals.sequence(self._successes, self._scored)
                self.stopped_at = self._taken if high - low <= self._width else None
