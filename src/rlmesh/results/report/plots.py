"""The report's figures, each an SVG in a data URL."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from rlmesh.results.run import RunResult
from rlmesh.results.text import printable

Runs = Sequence[tuple[str, Mapping[str, RunResult]]]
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


def _colour(place: int) -> str:
    return _COLOURS[place % len(_COLOURS)]


def _finished(figure: Figure, runs: Runs) -> str:
    if len(runs) > 1:
        marks = [figure.axes[0].plot([], [], "s", color=_colour(i))[0] for i in range(len(runs))]
        names = [" " + printable(name)[:60] for name, _ in runs]  # a leading _ would hide one
        figure.legend(marks, names, loc="outside upper center", ncols=3, frameon=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's own fonts draw the text
        figure.savefig(data := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(data.getvalue()).decode()


def rates(runs: Runs) -> str | None:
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
        return _finished(figure, runs)


def spreads(runs: Runs) -> str:
    with rc_context(_STYLE):
        figure = Figure((10, 2.9), layout="constrained")
        for axes, column in zip(figure.subplots(1, 2), ("reward", "steps"), strict=True):
            samples = [
                np.array(
                    [getattr(e, column) for result in tasks.values() for e in result.scored], float
                )
                for _, tasks in runs
            ]
            samples = [sample[np.abs(sample) < 1e300] for sample in samples]
            low, high = (
                (np.concatenate(samples).min(), np.concatenate(samples).max())
                if any(map(len, samples))
                else (0, 1)
            )
            margin = 0.5 + 10 * (low == high) if column == "steps" or low == high else 0
            bins = int(min(high - low + 2 * margin, 40)) if column == "steps" else 40
            margin = max(margin, 1e-9 * max(abs(low), abs(high)))
            edges = np.linspace(low - margin, high + margin, bins + 1)
            for place, sample in enumerate(samples):
                axes.stairs(
                    np.histogram(sample, edges)[0],
                    edges,
                    fill=True,
                    color=_colour(place),
                    alpha=0.6,
                )
            axes.set(xlabel=f"{column} in an episode", ylabel="episodes")
            axes.yaxis.get_major_locator().set_params(integer=True)
        return _finished(figure, runs)
