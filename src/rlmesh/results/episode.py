"""The outcome of one episode, and which episodes only repeat earlier ones.

A repeat began and ended as an earlier episode did, and so is no further evidence.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

_ending_of = operator.attrgetter(
    "steps", "terminated", "truncated", "success", "success_final", "first_success_step"
)
_REWARD_TOLERANCE = (
    1e-6  # a float32 policy's actions differ by about this much with the size of its batch
)


@dataclass(frozen=True, slots=True)
class EpisodeResult:
    """One finished episode. Its success fields are None if the env gave no success flag."""

    index: int
    seed: int | None
    steps: int
    reward: float
    """The sum of the rewards over the episode."""
    terminated: bool
    truncated: bool
    success: bool | None = None
    """The verdict under the run's success rule."""
    duration_s: float = 0.0
    """The seconds from the end of the reset to the end of the last step."""
    predict_ms: float | None = None
    """The mean time for one step."""
    step_ms: float | None = None
    trial: int | None = None
    success_final: bool | None = None
    """The last success flag that the env gave."""
    success_any: bool | None = None
    first_success_step: int | None = None
    """Counted from 0, like `StepEvent.step`."""
    start_digest: str | None = None
    """A digest of the first observation, which shows whether two episodes began alike."""
    attempts: int = 1
    """More than one if `retries` has had it played again."""
    error: str | None = None
    """What ended it, under `on_error="record"`. It then has no verdict, and is not scored."""
    extras: dict[str, Any] | None = field(default=None, hash=False)
    """A benchmark protocol's own columns."""
    cut_short: bool = False
    """Somebody ended it from the viewer."""


def ended_by_itself(episode: EpisodeResult) -> bool:
    """False if an error or the viewer ended it, so that nobody knows how it would have ended."""
    return episode.error is None and not episode.cut_short


def _ended_alike(one: EpisodeResult, other: EpisodeResult) -> bool:
    return _ending_of(one) == _ending_of(other) and (
        math.isclose(one.reward, other.reward, rel_tol=_REWARD_TOLERANCE)
        or (math.isnan(one.reward) and math.isnan(other.reward))
    )


class Repeats:
    """Takes one task's episodes in turn, and says which of them began as an earlier one did."""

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


def counted_mask(episodes: Sequence[EpisodeResult]) -> list[bool]:
    """For each episode, whether it counts in intervals and tests."""
    repeats = Repeats()
    firsts = list(map(repeats.add, episodes))
    return [True] * len(firsts) if repeats.shows_chance else firsts


def distinct(episodes: Sequence[EpisodeResult]) -> list[EpisodeResult]:
    """The episodes that count in intervals and tests: all but the repeats."""
    return list(compress(episodes, counted_mask(episodes)))
