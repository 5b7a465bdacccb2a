"""A run's rows and its record: making them, saving them, and checking one against the other."""

from __future__ import annotations

import csv
import hashlib
import io
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlmesh._bench.config import as_data, violations
from rlmesh._bench.protocol import COLUMNS, Protocol, get_protocol, protocol_names
from rlmesh._secrets import redact
from rlmesh.results import EpisodeResult, intervals
from rlmesh.results.files import write_atomically
from rlmesh.results.text import csv_text, strict_json

Row = dict[str, Any]
_MAX_BYTES = 256 << 20


def row_of(episode: EpisodeResult, protocol: Protocol) -> Row:
    """Make an episode's row, with the columns of every protocol and then this one's own."""
    extras = episode.extras or {}
    ending = "terminated" if episode.terminated else "truncated"
    if episode.truncated and protocol.stop_on_success and episode.success:
        ending = "success"
    termination = "error" if episode.error is not None else extras.get("termination", ending)
    shared = (
        episode.index,
        episode.seed,
        episode.success,
        episode.steps,
        episode.reward,
        termination,
    )
    return dict(zip(COLUMNS, shared, strict=True)) | {
        name: extras.get(name) for name in protocol.columns
    }


def statistics_of(rows: Sequence[Row], distinct: Sequence[int] | None = None) -> dict[str, Any]:
    """Compute the fields of a record that follow from its rows.

    Where episodes are copies of others, `distinct` counts the successes and episodes without them.
    """
    successes = sum(row["success"] is True for row in rows)
    counts = [(successes, len(rows)), *([(distinct[0], distinct[1])] if distinct else [])]
    canonical = json.dumps(json.loads(strict_json(rows)), sort_keys=True, separators=(",", ":"))
    return {
        "episodes": len(rows),
        "success_rate": successes / len(rows),
        "success_interval": list(intervals.hull(intervals.wilson(*one) for one in counts)),
        "episodes_sha256": hashlib.sha256(canonical.encode()).hexdigest(),
    } | ({"distinct": list(distinct)} if distinct else {})


def _csv_of(rows: Sequence[Row]) -> str:
    names = [*COLUMNS, *(name for name in (rows[0] if rows else ()) if name not in COLUMNS)]
    cells = ([row[name] for name in names] for row in json.loads(strict_json(rows)))
    return csv_text([names, *([int(x) if type(x) is bool else x for x in row] for row in cells)])


def _csv_path(path: str | os.PathLike[str]) -> Path:
    return Path(f"{os.fspath(path)}.episodes.csv")


def save(summary: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write what `evaluate` returned as JSON, and its rows beside it as `PATH.episodes.csv`."""
    table, document = _csv_of(summary["episode_records"]), strict_json(summary, indent=2) + "\n"
    write_atomically(_csv_path(path), table)
    write_atomically(path, document)


def _faults(summary: Mapping[str, Any], table: str | None) -> Iterator[str]:
    """Yield each way in which a record disagrees with its rows, its CSV or its protocol."""
    record, rows = summary["record"], summary["episode_records"]
    for name, wanted in statistics_of(rows, record.get("distinct")).items():
        close = name == "success_interval" and all(map(math.isclose, record[name], wanted))
        if record[name] != wanted and not (close and len(record[name]) == 2):
            yield f"its {name} is {record[name]!r}, but the rows give {wanted!r}"
    for name in (
        "task",
        "method",
        "episodes",
        "success_rate",
        "success_interval",
        "substrate",
        "protocol",
    ):
        if summary[name] != record[name]:
            yield f"its {name} is not that of the summary around it"
    block = [(i, record["seed_base"] + i) for i in range(len(rows))]
    if [(row["episode"], row["seed"]) for row in rows] != block:
        yield "the rows are not one block of seeds from its seed_base"
    if summary["protocol_violations"] or any(type(row["success"]) is not bool for row in rows):
        yield "the run has a violation, or an episode with no verdict"
    if summary["episode_rewards"] != [row["reward"] for row in rows]:
        yield "episode_rewards are not the rows' rewards"
    if table is not None and _cells(table) != _cells(_csv_of(rows)):
        yield "the CSV beside it has other rows"
    if protocol := _installed(record):
        yield from _protocol_faults(protocol, summary)


def _installed(record: Mapping[str, Any]) -> Protocol | None:
    """Return the record's protocol, if one of that name is shipped or installed."""
    name = record["protocol"]  # one that merely looks like code is not loaded
    return get_protocol(name) if name in protocol_names() else None


def _protocol_faults(protocol: Protocol, summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield each way in which a record is not of the protocol's official block and config."""
    record = summary["record"]
    version = str(record["eval_protocol_version"])
    official = (protocol.episodes, protocol.seed_base) == (record["episodes"], record["seed_base"])
    official &= not protocol.tasks or record["task"] in protocol.tasks
    official &= version == str(protocol.version) or version in protocol.superseded
    official &= record["backend"] == (record["substrate"].get(protocol.backend_field) or "none")
    if not official:
        yield f"that is not an official block of {protocol.name}, version {protocol.version}"
    elif version == str(protocol.version) and record["task"] in protocol.official_config:
        config = redact(as_data(protocol.official_config[record["task"]]))
        for violation in violations(protocol, config, summary["env_config"]):
            yield f"its env is not that of version {version} ({violation})"


def _cells(table: str) -> list[list[str]]:
    return [row for row in csv.reader(io.StringIO(table, newline="")) if row]


def verify(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Recompute a saved record from its rows, and return it. A ValueError says what is wrong.

    One of an earlier version of its protocol gains `superseded`, which says how that differed.
    """
    beside = _csv_path(path)
    if any(one.exists() and one.stat().st_size > _MAX_BYTES for one in (Path(path), beside)):
        raise ValueError(f"{path} or its CSV is larger than {_MAX_BYTES >> 20} MiB")
    try:
        summary = json.loads(Path(path).read_text("utf-8-sig"))
        if "record" not in summary:
            faults = [f"it has no record: {summary['no_record_reason']}"]
        else:
            table = beside.read_text("utf-8-sig") if beside.exists() else None
            faults = list(_faults(summary, table))
    except (
        ValueError,
        LookupError,
        TypeError,
        ArithmeticError,
        RecursionError,
        csv.Error,
    ) as error:
        faults = [f"it is not what `rlmesh bench --out` writes ({type(error).__name__}: {error})"]
    if faults:
        raise ValueError(f"{path} is rejected: {'; '.join(faults)}")
    record = dict(summary["record"])
    protocol = _installed(record)
    how = protocol and protocol.superseded.get(str(record["eval_protocol_version"]))
    return record | ({"superseded": how} if how else {})
