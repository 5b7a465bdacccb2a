"""A Recorder's bundle: what result.json holds, and how it is written along with its media."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlmesh.results import EpisodeResult
from rlmesh.results.files import write_atomically

SCHEMA, _DOCUMENT = "rlmesh.result.v1", "result.json"


@dataclass(frozen=True, slots=True, kw_only=True)
class Media:
    """One video of an episode."""

    camera: str
    kind: str = "video"
    path: str
    """Relative to the root of the bundle."""
    format: str = "mp4"
    frame_count: int | None = None
    width: int | None = None
    height: int | None = None
    fps: int | None = None


@dataclass(frozen=True, slots=True)
class RecordedEpisode:
    """One episode as result.json has it. Its index counts on through a workload's runs."""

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
        """Make one from a result. An episode that has an error is never in the metrics."""
        return cls(
            index=index,
            seed=result.seed,
            steps=result.steps,
            reward=result.reward,
            terminated=result.terminated,
            truncated=result.truncated,
            success=result.success,
            duration_s=result.duration_s,
            included_in_metrics=included and result.error is None,
            media=media,
        )


@dataclass(slots=True, kw_only=True)
class Workload:
    """The recorded episodes of one model on one task."""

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
            return _camel_case([(name, getattr(self, name)) for name in names])

        return named("model", "env", "task", "config", "num_episodes") | {
            "metrics": named("mean_reward", "success_rate", "total_steps"),
            "episodes": [
                dataclasses.asdict(one, dict_factory=_camel_case) for one in self.episodes
            ],
        }


def _camel_case(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object with the schema's spelling of names, leaving out empty media."""
    return {
        re.sub(r"_(.)", lambda found: found[1].upper(), name): (
            list(value) if name == "media" else value
        )
        for name, value in items
        if value != ()
    }


def write_zip(path: Path, document: str, media: Mapping[str, Path]) -> None:
    """Write a bundle as a zip, which replaces any file at `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".rlmesh-") as staging:
        with zipfile.ZipFile(draft := Path(staging, "bundle"), "w") as archive:
            archive.writestr(_DOCUMENT, document, zipfile.ZIP_DEFLATED)
            for name, source in media.items():
                archive.write(source, name)
        draft.replace(path)


def _is_bundle(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return bool(json.loads((folder / _DOCUMENT).read_bytes())["schema"] == SCHEMA)
    return False


def write_folder(path: Path, document: str, media: Mapping[str, Path]) -> None:
    """Write a bundle as a folder. It may replace an earlier bundle, but nobody else's files."""
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is not a directory")
    for name in ("media", _DOCUMENT):
        if (path / name).exists() and not _is_bundle(path):
            raise FileExistsError(f"{path} is not an rlmesh bundle, but has its own {name}")
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path, prefix=".rlmesh-") as staging:
        for name, source in media.items():
            (copy := Path(staging, name)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
        write_atomically(path / _DOCUMENT, document)
        if (path / "media").exists():
            (path / "media").rename(Path(staging, "stale"))
        if media:
            Path(staging, "media").rename(path / "media")
