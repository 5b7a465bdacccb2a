"""What a Recorder has gathered, and its form in result.json."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Any

from rlmesh.results import EpisodeResult


@dataclass(frozen=True, slots=True, kw_only=True)
class Media:
    camera: str
    kind: str = "video"
    path: str
    """Within the bundle."""
    format: str = "mp4"
    frame_count: int | None = None
    width: int | None = None
    height: int | None = None
    fps: int | None = None


@dataclass(frozen=True, slots=True)
class RecordedEpisode:
    index: int
    seed: int | None
    steps: int
    reward: float
    terminated: bool
    truncated: bool
    success: bool | None
    duration_s: float
    included_in_metrics: bool
    media: tuple[Media, ...] = ()

    @classmethod
    def of(
        cls, result: EpisodeResult, index: int, included: bool, media: tuple[Media, ...] = ()
    ) -> RecordedEpisode:
        """An episode that has an error is never in the metrics."""
        shared = (getattr(result, column.name) for column in dataclasses.fields(cls)[1:-2])
        return cls(
            index, *shared, included_in_metrics=included and result.error is None, media=media
        )  # type: ignore[misc]


@dataclass(slots=True, kw_only=True)
class Workload:
    """One model on one task."""

    model: str
    env: str
    task: str
    config: dict[str, Any]
    included_in_metrics: bool = True
    episodes: list[RecordedEpisode] = field(default_factory=list)

    @property
    def num_episodes(self) -> int:
        return len(self.episodes)

    @property
    def total_steps(self) -> int:
        return sum(episode.steps for episode in self.episodes)

    @property
    def mean_reward(self) -> float | None:
        rewards = [one.reward for one in self.episodes if one.included_in_metrics]
        if not rewards:  # the schema has 0 for a workload that was left out on purpose
            return None if self.included_in_metrics else 0.0
        return sum(rewards) / len(rewards)

    @property
    def success_rate(self) -> float | None:
        flags = [one.success for one in self.episodes if one.included_in_metrics]
        return None if not flags or None in flags else flags.count(True) / len(flags)

    def to_dict(self) -> dict[str, Any]:
        def named(*names: str) -> dict[str, Any]:
            return _camel([(name, getattr(self, name)) for name in names])

        return named("model", "env", "task", "config", "num_episodes") | {
            "metrics": named("mean_reward", "success_rate", "total_steps"),
            "episodes": [dataclasses.asdict(one, dict_factory=_camel) for one in self.episodes],
        }


def _camel(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {
        re.sub(r"_(.)", lambda found: found[1].upper(), name): list(value)
        if name == "media"
        else value
        for name, value in items
        if value != ()
    }
