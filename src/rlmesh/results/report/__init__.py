"""One HTML file that says what happened in some runs. It needs nothing else to be read."""

from __future__ import annotations

import base64
import io
import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlmesh._rlmesh import needs_extra
from rlmesh.results import store
from rlmesh.results.comparison import Comparable, compare
from rlmesh.results.files import videos_of, write_atomically
from rlmesh.results.run import RunResult
from rlmesh.results.suite import SuiteResult, load
from rlmesh.results.text import VERDICTS, percent_range, printable

with needs_extra("report", "a report"):
    import jinja2
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

_MAX_VIDEO_BYTES = 100_000_000
_NamedRuns = Sequence[tuple[str, Mapping[str, RunResult]]]
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a task's name stays text
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#98a2b0",
}
_COLOURS = ("#2a6fdb", "#e07b1a", "#2e9e6b", "#a04fc4", "#c43c4e", "#6b7280")


@dataclass(frozen=True, slots=True)
class _ReportedRun:
    """A run or a suite as the page shows it. A single run is a suite of one task."""

    name: str
    whole: RunResult | SuiteResult
    tasks: dict[str, RunResult]
    folders: dict[str, Path]
    """Where each task is saved, and so where its videos are. It is empty for an unsaved result."""


def _load_run(source: Comparable, name: str) -> _ReportedRun:
    saved = not isinstance(source, RunResult | SuiteResult)
    whole = source if isinstance(source, RunResult | SuiteResult) else load(source)
    folder = Path(str(source))
    if isinstance(whole, SuiteResult):
        folders = (
            {task: path for task, (path, _) in store.task_folders(folder).items()} if saved else {}
        )
        return _ReportedRun(name, whole, dict(whole), folders)
    task = str(whole.identity.get("env", {}).get("id", "episodes"))
    return _ReportedRun(name, whole, {task: whole}, {task: folder} if saved else {})


def _names(sources: Sequence[Comparable]) -> list[str]:
    """A title for each source: its folder's name, with the parent's if names would repeat."""
    paths = [
        Path(one).absolute() if isinstance(one, str | os.PathLike) else None for one in sources
    ]
    names = [path.name if path else f"run {place}" for place, path in enumerate(paths, 1)]
    if len(set(names)) < len(names):
        names = [
            f"{path.parent.name}/{n}" if path else n for path, n in zip(paths, names, strict=True)
        ]
    return names


def _episode_table(runs: Sequence[_ReportedRun]) -> tuple[dict[str, Any], list[str], int]:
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
    videos, room = list[str](), _MAX_VIDEO_BYTES
    for row, path in sorted(found, key=lambda item: item[0][3] == "success"):  # failures first
        if not path.is_symlink() and (size := path.stat().st_size) <= room:
            row.append([path.stem, len(videos)])
            videos.append(base64.b64encode(path.read_bytes()).decode())
            room -= size
    return {"groups": groups, "rows": rows}, videos, len(found) - len(videos)


def _flatten(facts: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, str]]:
    """Nested facts as dotted names and their text, without the empty ones."""
    for key, value in facts.items():
        if isinstance(value, Mapping) and key not in ("packages", "parameters"):
            yield from _flatten(value, f"{path}{key}.")
        elif isinstance(value, Mapping):
            if value:
                yield path + key, ", ".join(f"{name} {item}" for name, item in value.items())
        elif value not in (None, "", []):
            yield path + key, value if isinstance(value, str) else json.dumps(value)


def _facts(run: _ReportedRun, of: str) -> list[tuple[str, str]]:
    """The rows that list a run's "identity" or "fingerprint".

    Each field comes once or, where tasks differ, once for each value with the tasks that have it.
    """
    tasks: dict[str, dict[str, list[str]]] = {}
    for task, result in run.tasks.items():
        for name, text in _flatten(getattr(result, of)):
            tasks.setdefault(name, {}).setdefault(text, []).append(task)
    return [
        (name if len(values) == 1 else f"{name} ({', '.join(names)})", text)
        for name, values in tasks.items()
        for text, names in values.items()
    ]


def _time_spent(run: _ReportedRun) -> dict[str, tuple[int, float, float]]:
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


def _colour(place: int) -> str:
    return _COLOURS[place % len(_COLOURS)]


def _to_data_url(figure: Figure, runs: _NamedRuns) -> str:
    """Finish a figure with a legend if there are several runs, and give it as an SVG data URL."""
    if len(runs) > 1:
        marks = [figure.axes[0].plot([], [], "s", color=_colour(i))[0] for i in range(len(runs))]
        names = [" " + printable(name)[:60] for name, _ in runs]  # a leading _ would hide one
        figure.legend(marks, names, loc="outside upper center", ncols=3, frameon=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's own fonts draw the text
        figure.savefig(data := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(data.getvalue()).decode()


def _plot_rates(runs: _NamedRuns) -> str | None:
    """A figure of each task's success rate and its interval, or None if no task has a rate."""
    rated = (task for _, tasks in runs for task, r in tasks.items() if r.success_rate is not None)
    if not (rows := {task: row for row, task in enumerate(dict.fromkeys(rated))}):
        return None
    with rc_context(_STYLE):
        height = 0.9 + len(rows) * (0.14 + 0.1 * len(runs)) + 0.25 * (len(runs) > 1)
        axes = (figure := Figure((10, height), layout="constrained")).subplots()
        for place, (_, tasks) in enumerate(runs):
            for task, result in tasks.items():
                if interval := result.success_interval():
                    row = rows[task] + (place - (len(runs) - 1) / 2) * 0.6 / len(runs)
                    axes.plot(interval, [row, row], color=_colour(place), alpha=0.55, linewidth=2.5)
                    axes.plot(
                        [result.success_rate or 0], [row], "o", color=_colour(place), markersize=5
                    )
        axes.set_yticks(range(len(rows)), [printable(task)[:40] for task in rows])
        axes.set(
            xlim=(-0.01, 1.01),
            ylim=(len(rows) - 0.5, -0.5),
            xlabel="success, with its 95% interval",
        )
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="x", color="#e5e8ec")
        return _to_data_url(figure, runs)


def _plot_histograms(runs: _NamedRuns) -> str:
    """A figure of the spread of the episodes' rewards and lengths."""
    with rc_context(_STYLE):
        figure = Figure((10, 2.9), layout="constrained")
        for axes, column in zip(figure.subplots(1, 2), ("reward", "steps"), strict=True):
            scored = ([e for run in tasks.values() for e in run.scored] for _, tasks in runs)
            samples = [np.array([getattr(e, column) for e in each], float) for each in scored]
            samples = [sample[np.abs(sample) < 1e300] for sample in samples]
            pooled = np.concatenate(samples)
            low, high = (pooled.min(), pooled.max()) if pooled.size else (0, 1)
            margin = 0.5 + 10 * (low == high) if column == "steps" or low == high else 0
            bins = int(min(high - low + 2 * margin, 40)) if column == "steps" else 40
            margin = max(margin, 1e-9 * max(abs(low), abs(high)))
            edges = np.linspace(low - margin, high + margin, bins + 1)
            for place, sample in enumerate(samples):
                counts = np.histogram(sample, edges)[0]
                axes.stairs(counts, edges, fill=True, color=_colour(place), alpha=0.6)
            axes.set(xlabel=f"{column} in an episode", ylabel="episodes")
            axes.yaxis.get_major_locator().set_params(integer=True)
        return _to_data_url(figure, runs)


def write_report(runs: Comparable | Sequence[Comparable], path: str | os.PathLike[str]) -> None:
    sources = [runs] if isinstance(runs, str) or not isinstance(runs, Sequence) else runs
    if not sources:
        raise ValueError("a report needs at least one run")
    opened = list(map(_load_run, sources, _names(sources)))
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
        rates=_plot_rates(tasks),
        spreads=_plot_histograms(tasks),
        data=data,
        videos=videos,
        videos_left_out=left_out,
        facts=_facts,
        time=_time_spent,
        percent_range=percent_range,
    )
    write_atomically(path, page.encode(errors="backslashreplace"))
