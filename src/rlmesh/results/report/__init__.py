"""One HTML file that says what happened in some runs. It needs nothing else to be read."""

from __future__ import annotations

import base64
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlmesh._rlmesh import needs_extra
from rlmesh.results import store
from rlmesh.results.comparison import Comparable, compare
from rlmesh.results.files import videos_of, write_whole
from rlmesh.results.run import RunResult
from rlmesh.results.suite import SuiteResult
from rlmesh.results.text import VERDICTS, percent_range

with needs_extra("report", "a report"):
    import jinja2

    from rlmesh.results.report import plots

_MOST_VIDEO_BYTES = 100_000_000


@dataclass(frozen=True, slots=True)
class _Run:
    name: str
    whole: RunResult | SuiteResult
    tasks: dict[str, RunResult]
    folders: dict[str, Path]


def _opened(source: Comparable, name: str) -> _Run:
    saved = not isinstance(source, RunResult | SuiteResult)
    whole = source if isinstance(source, RunResult | SuiteResult) else store.load(source)
    folder = Path(str(source))
    if isinstance(whole, SuiteResult):
        folders = (
            {task: path for task, (path, _) in store.task_folders(folder).items()} if saved else {}
        )
        return _Run(name, whole, dict(whole), folders)
    task = str(whole.identity.get("env", {}).get("id", "episodes"))
    return _Run(name, whole, {task: whole}, {task: folder} if saved else {})


def _names(sources: Sequence[Comparable]) -> list[str]:
    paths = [
        Path(one).absolute() if isinstance(one, str | os.PathLike) else None for one in sources
    ]
    names = [path.name if path else f"run {place}" for place, path in enumerate(paths, 1)]
    if len(set(names)) < len(names):
        names = [
            f"{path.parent.name}/{n}" if path else n for path, n in zip(paths, names, strict=True)
        ]
    return names


def _episode_table(runs: Sequence[_Run]) -> tuple[dict[str, Any], list[str], int]:
    """The page's data, the videos that it has room for, and how many it has not."""
    groups, rows, found = [], list[list[Any]](), []
    for run in runs:
        for task, result in run.tasks.items():
            groups.append([run.name, task])
            folder = run.folders.get(task)
            filmed = set(videos_of(folder, 0).parent.glob("*")) if folder else set()
            for e in result.episodes:
                outcome = "error" if e.error else VERDICTS[e.success]
                reward = float(f"{e.reward:.6g}") if math.isfinite(e.reward) else str(e.reward)
                seed = str(e.seed) if abs(e.seed or 0) > 2**53 else e.seed  # beyond JavaScript's
                seconds = float(f"{e.duration_s:.3g}")
                rows.append(
                    [len(groups) - 1, e.index, seed, outcome, reward, e.steps, seconds, e.error]
                )
                if folder and filmed and (place := videos_of(folder, e.index)) in filmed:
                    found += [(rows[-1], path) for path in sorted(place.glob("*.mp4"))]
    videos, room = list[str](), _MOST_VIDEO_BYTES
    for row, path in sorted(found, key=lambda item: item[0][3] == "success"):  # failures first
        if not path.is_symlink() and (size := path.stat().st_size) <= room:
            row.append([path.stem, len(videos)])
            videos.append(base64.b64encode(path.read_bytes()).decode())
            room -= size
    return {"groups": groups, "rows": rows}, videos, len(found) - len(videos)


def _flat(facts: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, str]]:
    for key, value in facts.items():
        if isinstance(value, Mapping) and key not in ("packages", "parameters"):
            yield from _flat(value, f"{path}{key}.")
        elif isinstance(value, Mapping):
            if value:
                yield path + key, ", ".join(f"{name} {item}" for name, item in value.items())
        elif value not in (None, "", []):
            yield path + key, value if isinstance(value, str) else json.dumps(value)


def _facts(run: _Run, of: str) -> list[tuple[str, str]]:
    """Each field once, or where tasks differ, once for each value with the tasks that have it."""
    tasks: dict[str, dict[str, list[str]]] = {}
    for task, result in run.tasks.items():
        for name, text in _flat(getattr(result, of)):
            tasks.setdefault(name, {}).setdefault(text, []).append(task)
    return [
        (name if len(values) == 1 else f"{name} ({', '.join(names)})", text)
        for name, values in tasks.items()
        for text, names in values.items()
    ]


def _time(run: _Run) -> dict[str, tuple[int, float, float]]:
    """For each kind of call: how many, their seconds in all, and the servers' share of those."""
    spent: dict[str, tuple[int, float, float]] = {}
    for row in (row for result in run.tasks.values() for row in result.telemetry):
        if row.component != "runner" and row.metric in ("rpc.total", "endpoint.user"):
            count, total, served = spent.get(row.op, (0, 0.0, 0.0))
            seconds, whole = row.count * row.avg / 1e3, row.metric == "rpc.total"
            spent[row.op] = (
                count + row.count * whole,
                total + seconds * whole,
                served + seconds * (not whole),
            )
    return spent


def write_report(runs: Comparable | Sequence[Comparable], path: str | os.PathLike[str]) -> None:
    sources = [runs] if isinstance(runs, str) or not isinstance(runs, Sequence) else runs
    if not sources:
        raise ValueError("a report needs at least one run")
    opened = list(map(_opened, sources, _names(sources)))
    comparison, incomparable = None, None
    if len(opened) == 2:
        try:
            comparison = compare(opened[0].whole, opened[1].whole)
        except ValueError as error:
            incomparable = str(error)
    data, videos, left_out = _episode_table(opened)
    tasks = [(run.name, run.tasks) for run in opened]
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = pages.get_template("report.html").render(
        runs=opened,
        tables=[SuiteResult(run.tasks) for run in opened],
        comparison=comparison,
        incomparable=incomparable,
        rates=plots.rates(tasks),
        spreads=plots.spreads(tasks),
        data=data,
        videos=videos,
        videos_left_out=left_out,
        facts=_facts,
        time=_time,
        percent_range=percent_range,
    )
    write_whole(path, page.encode(errors="backslashreplace"))
