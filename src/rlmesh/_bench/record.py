"""A run's rows and its record: making them, saving them, and checking one against the other."""

from __future__ import annotations

import csv
import hashlib
import io
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlmesh._bench.config import as_data, violations
from rlmesh._bench.protocol import COLUMNS, Protocol
from rlmesh._bench.registry import get_protocol, protocol_names
from rlmesh._secrets import redact
from rlmesh.results import EpisodeResult, intervals
from rlmesh.results.files import write_atomically
from rlmesh.results.text import csv_text, strict_json

Row = dict[str, Any]
Summary = dict[str, Any]
_MAX_BYTES = 256 << 20
# The fields that a record repeats from the summary around it.
_SHARED = (
    *("protocol", "convention", "task", "method", "substrate"),
    *("episodes", "success_rate", "success_interval"),
)


def row_of(episode: EpisodeResult, columns: Sequence[str], stops_on_success: bool) -> Row:
    """Make an episode's row, with the columns of every protocol and then its own `columns`."""
    extras = episode.extras or {}
    ending = "terminated" if episode.terminated else "truncated"
    if episode.truncated and stops_on_success and episode.success:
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
    return dict(zip(COLUMNS, shared, strict=True)) | {name: extras.get(name) for name in columns}


def _digest(rows: Sequence[Row]) -> str:
    canonical = json.dumps(json.loads(strict_json(rows)), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def _all_rows(summary: Mapping[str, Any]) -> list[Row]:
    """The rows of a task's summary or, each with its task in front, those of a suite's."""
    if "tasks" not in summary:
        return list(summary["episode_records"])
    tasks = summary["tasks"].values()
    return [{"task": one["task"]} | row for one in tasks for row in one["episode_records"]]


def statistics_of(rows: Sequence[Row], distinct: Sequence[int] | None = None) -> dict[str, Any]:
    """Compute the fields of a record that follow from its rows.

    Where episodes are copies of others, `distinct` counts the successes and episodes without them.
    """
    successes = sum(row["success"] is True for row in rows)
    counts = [(successes, len(rows)), *([(distinct[0], distinct[1])] if distinct else [])]
    return {
        "episodes": len(rows),
        "success_rate": successes / len(rows),
        "success_interval": list(intervals.hull(intervals.wilson(*one) for one in counts)),
        "episodes_sha256": _digest(rows),
    } | ({"distinct": list(distinct)} if distinct else {})


def statistics_over_tasks(tasks: Mapping[str, Summary]) -> dict[str, Any]:
    """Compute the fields of a suite's record that follow from its tasks' records and rows."""
    records, rows = [one["record"] for one in tasks.values()], _all_rows({"tasks": tasks})
    every = [(round(one["success_rate"] * one["episodes"]), one["episodes"]) for one in records]
    counted = [one.get("distinct", own) for one, own in zip(records, every, strict=True)]
    interval = intervals.hull(
        intervals.mean_interval(
            [+Counter({1.0: won, 0.0: played - won}) for won, played in counts], 0.95, rates=True
        )
        for counts in (every, counted)
    )
    return {
        "tasks": {one["task"]: one["success_rate"] for one in records},
        "episodes": len(rows),
        "success_rate": math.fsum(one["success_rate"] for one in records) / len(records),
        "success_interval": list(interval),
        "episodes_sha256": _digest(rows),
    }


def _csv_of(summary: Mapping[str, Any]) -> str:
    rows, names = _all_rows(summary), [*["task"] * ("tasks" in summary), *COLUMNS]
    names += [name for name in (rows[0] if rows else ()) if name not in names]
    cells = ([row[name] for name in names] for row in json.loads(strict_json(rows)))
    return csv_text([names, *([int(x) if type(x) is bool else x for x in row] for row in cells)])


def csv_beside(path: str | os.PathLike[str]) -> Path:
    return Path(f"{os.fspath(path)}.episodes.csv")


def save(summary: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write what `evaluate` returned as JSON, and its rows beside it as `PATH.episodes.csv`."""
    table, document = _csv_of(summary), strict_json(summary, indent=2) + "\n"
    write_atomically(csv_beside(path), table)
    write_atomically(path, document)


def _faults(summary: Mapping[str, Any], table: str | None) -> Iterator[str]:
    """Yield each way in which a record disagrees with its rows, its CSV or its protocol."""
    yield from _suite_faults(summary) if "tasks" in summary else _task_faults(summary)
    if table is not None and _cells(table) != _cells(_csv_of(summary)):
        yield "the CSV beside it has other rows"


def _disagreements(summary: Mapping[str, Any], statistics: Mapping[str, Any]) -> Iterator[str]:
    """Yield each field of a record that differs from its `statistics`, or from its summary."""
    record = summary["record"]
    for name, wanted in statistics.items():
        if not _agree(name, record[name], wanted):
            yield f"its {name} is {record[name]!r}, but the rows give {wanted!r}"
    for name in _SHARED:
        if not _agree(name, summary.get(name), record.get(name)):
            yield f"its {name} is not that of the summary around it"


def _agree(name: str, one: Any, other: Any) -> bool:
    if name == "success_interval":  # its last bits depend on the libraries
        return len(one) == len(other) and all(map(math.isclose, one, other))
    return bool(one == other)


def _suite_faults(summary: Mapping[str, Any]) -> Iterator[str]:
    record, tasks = summary["record"], summary["tasks"]
    yield from _disagreements(summary, statistics_over_tasks(tasks))
    for name, task in tasks.items():
        yield from (f"in {name}, {fault}" for fault in _task_faults(task))
        for label in ("protocol", "convention", "eval_protocol_version", "method", "checkpoint"):
            if task["record"][label] != record[label]:
                yield f"in {name}, the {label} is not that of the suite"
    protocol = _installed(record)
    if protocol and sorted(one["task"] for one in tasks.values()) != sorted(protocol.tasks):
        yield f"its tasks are not those of {protocol.name}"


def _task_faults(summary: Mapping[str, Any]) -> Iterator[str]:
    record, rows = summary["record"], summary["episode_records"]
    yield from _disagreements(summary, statistics_of(rows, record.get("distinct")))
    block = [(i, record["seed_base"] + i) for i in range(len(rows))]
    if [(row["episode"], row["seed"]) for row in rows] != block:
        yield "the rows are not one block of seeds from its seed_base"
    if summary["protocol_violations"] or any(type(row["success"]) is not bool for row in rows):
        yield "the run has a violation, or an episode with no verdict"
    if summary["episode_rewards"] != [row["reward"] for row in rows]:
        yield "episode_rewards are not the rows' rewards"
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
    official &= record.get("convention") == protocol.convention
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
    beside = csv_beside(path)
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
        AttributeError,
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
