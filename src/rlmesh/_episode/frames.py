"""Works out, before each step, which frames of its observation nobody will read.

An env that has `skip_rendering` need not draw those. A blank then takes each one's place, so that
checks, codecs and frame stacks go on as usual, and this schedule alone keeps it from being read.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from rlmesh._data.values import Path

Frames = frozenset[Path]
"""The paths of some image leaves in an observation."""
Reads = Mapping[Path, Collection[int] | None]
"""The parts of an observation that a model reads, each with its lags.

A lag is how many steps before a prediction the part was observed. None means that any may be read.
"""
NO_FRAMES: Frames = frozenset()


def _holds(part: Path, leaf: Path) -> bool:
    return leaf[: len(part)] == part


class FrameSchedule:
    """Says which frames of one env are unread, given when one model will next predict."""

    def __init__(self, frames: Frames, reads: Reads, watched: Frames, period: int | None) -> None:
        """Hooks read the `watched` frames of each step.

        `period` is the number of steps between predictions, if the model's chunks are all alike.
        """
        self._period, self._lags = period, dict[Path, set[int]]()
        for frame in frames - watched:
            readers = [lags for part, lags in reads.items() if _holds(part, frame)]
            if None not in readers:
                self._lags[frame] = {lag for lags in readers for lag in lags or ()}
        self._every = frames

    def unread(self, wait: int, left: int) -> Frames:
        """The unread frames of an observation that comes `wait` steps before the next prediction.

        `left` steps remain after it until the cap, where nobody reads the observation.
        """
        if left <= 0:
            return self._every
        return frozenset(
            frame
            for frame, lags in self._lags.items()
            if not any(lag < left and self._may_predict(lag - wait) for lag in lags)
        )

    def _may_predict(self, steps: int) -> bool:
        """Whether the model may predict so many steps after its next prediction."""
        return steps >= 0 and (self._period is None or steps % self._period == 0)
