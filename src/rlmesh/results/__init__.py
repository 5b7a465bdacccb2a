"""What an evaluation returns."""

import os
from collections.abc import Sequence

from rlmesh.results.comparison import Comparable, Comparison, compare
from rlmesh.results.episode import EpisodeResult
from rlmesh.results.run import RunResult
from rlmesh.results.suite import SuiteResult
from rlmesh.results.telemetry import TelemetryRow


def partial_result(error: BaseException) -> RunResult | SuiteResult | None:
    """`error.partial_result` if it has ended a run, in a form that type checkers accept."""
    return getattr(error, "partial_result", None)


def write_report(runs: Comparable | Sequence[Comparable], path: str | os.PathLike[str]) -> None:
    """Write one self-contained HTML file about results or saved runs. Two are also compared."""
    from rlmesh.results import report

    report.write_report(runs, path)


__all__ = [
    "Comparison",
    "EpisodeResult",
    "RunResult",
    "SuiteResult",
    "TelemetryRow",
    "compare",
    "partial_result",
    "write_report",
]
