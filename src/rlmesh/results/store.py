"""The format of saved runs and suites, and the reading of its files. See docs/saving.md."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rlmesh._identity.tree import Content
from rlmesh.results.episode import EpisodeResult
from rlmesh.results.files import file_name, write_atomically
from rlmesh.results.telemetry import TelemetryRow

VERSION = 2
HEADER, JOURNAL, SUITE = "run.json", "episodes.jsonl", "suite.json"
D = TypeVar("D", bound="Document")
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(EpisodeResult, strict=False).decode  # which takes "nan" for a float


class Document(msgspec.Struct, kw_only=True):
    """A JSON file that says which format it has, and which version of that."""

    format: str
    version: int = VERSION

    def write(self, path: Path) -> None:
        write_atomically(path, msgspec.json.format(_encode(self)) + b"\n")


class FirstAction(msgspec.Struct, kw_only=True):
    """What the model did in one episode, which a resumed run plays again."""

    episode: int
    start_digest: str | None
    action: list[Any]
    batched: bool
    actions_digest: str | None = None
    seeded: bool = False
    """Whether the run had a seed for it, though the env may have taken none."""


class Header(Document, kw_only=True):
    """A run's `run.json`: what was evaluated and how, and all else that is not an episode."""

    format: str = "rlmesh.run"
    created: str
    identity: dict[str, Any]
    fingerprint: dict[str, Any]
    success_rule_declared: bool
    planned: int
    until_width: float | None = None
    stopped_at: int | None = None
    """The run was narrow enough after this many episodes, so later ones do not count."""
    first_action: FirstAction | None = None
    execution_horizon: int | None = None
    shares: int = 1
    """Episode i was played on lane i mod this."""
    overruled: list[str] = []
    advisories: list[tuple[str, str]] = []
    telemetry: list[TelemetryRow] = []
    content: dict[str, Content] = {}
    """The content of the model, the env and the success rule, which a resumed run checks."""


class SuiteTask(msgspec.Struct):
    """One task in a suite's list: the name of its folder, and how many episodes it is to have."""

    folder: str
    episodes: int


class SuiteHeader(Document, kw_only=True):
    """A suite's `suite.json`, which lists its tasks."""

    format: str = "rlmesh.suite"
    version: int = 1
    tasks: dict[str, SuiteTask]


def read_document(path: Path, kind: type[D]) -> D:
    """Read a header. Raises ValueError if it is damaged, or of a later version."""
    data = path.read_bytes()
    try:
        if (version := msgspec.json.decode(data, type=Document).version) > VERSION:
            raise ValueError(f"it has format version {version}, so upgrade rlmesh to read it")
        return msgspec.json.decode(data, type=kind)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as a saved run: {error}") from None


def line_of(episode: EpisodeResult) -> bytes:
    """An episode's line in the journal. A reward that JSON cannot hold is written as text."""
    if math.isfinite(episode.reward):
        return _encode(episode) + b"\n"
    return _encode(msgspec.to_builtins(episode) | {"reward": str(episode.reward)}) + b"\n"


def read_journal(path: Path) -> tuple[dict[int, EpisodeResult], int]:
    """The latest line for each episode, and how many bytes come before a torn last line."""
    episodes, size = {}, 0
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if not line.isspace():
                    episode = _decode(line)
                    episodes[episode.index] = episode
            except (msgspec.MsgspecError, ValueError, RecursionError) as error:
                if line.endswith(b"\n") and lines.read(1):
                    raise ValueError(
                        f"line {number} of {path} is damaged ({error}); delete that line, and a "
                        "resumed run plays its episode again"
                    ) from None
                break
            size += len(line)
    return episodes, size


def task_folders(out: str | os.PathLike[str]) -> dict[str, tuple[Path, int]]:
    """For each task of a saved suite, its folder and how many episodes it is to have."""
    if not (path := Path(out).expanduser() / SUITE).is_file():
        raise FileNotFoundError(f"{out} is not a saved suite: it has no {SUITE}")
    tasks = read_document(path, SuiteHeader).tasks.items()
    return {name: (path.parent / file_name(task.folder), task.episodes) for name, task in tasks}
