"""The outcome of one episode."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class EpisodeResult:
    """One finished episode. Its success fields are None if the env gave no success flag."""

    index: int
    seed: int | None
    steps: int
    reward: float
    """The sum over the episode."""
    terminated: bool
    truncated: bool
    success: bool | None = None
    """The verdict under the run's success rule."""
    duration_s: float = 0.0
    """From the end of the reset."""
    predict_ms: float | None = None
    """The mean for one step."""
    step_ms: float | None = None
    trial: int | None = None
    success_final: bool | None = None
    """The last flag seen."""
    success_any: bool | None = None
    first_success_step: int | None = None
    """Counted from 0, like `StepEvent.step`."""
    start_digest: str | None = None
    """Of the first observation, so that two episodes can be seen to have begun alike."""
    attempts: int = 1
    """More than one if `retries` has had it played again."""
    error: str | None = None
    """What ended it, under `on_error="record"`. It then has no verdict, and is not scored."""
    extras: dict[str, Any] | None = field(default=None, hash=False)
    """A benchmark protocol's own columns."""
    cut_short: bool = False
    """Somebody ended it from the viewer."""
