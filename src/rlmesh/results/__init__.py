"""What an evaluation returns, and how results are saved, compared and shown.

`episode`, `run` and `suite` hold the results, and `intervals` their statistics. `comparison` lines
two of them up with `matching`, and tests them with `verdicts`. `store` is the saved format, which
`journal` writes. `text` and `report` show results to people.

A saved run may hold the module and name of a public class or function that a user's code refers to,
so moving one to another module here can stop such a run from resuming.
"""

import os
from collections.abc import Sequence

from rlmesh.results.comparison import Comparable, Comparison, compare
from rlmesh.results.episode import EpisodeResult
from rlmesh.results.run import RunResult
from rlmesh.results.suite import SuiteResult
from rlmesh.results.telemetry import TelemetryRow


def partial_result(error: BaseException) -> RunResult | SuiteResult | None:
    """The finished episodes of the run that `error` ended, or None.

    asyncio turns a cancelled run's error into a TimeoutError, or into another CancelledError, so
    this looks behind `error` too: at its causes and a group's members, the nearest first.
    """
    errors, seen = [error], {id(error)}
    for one in errors:
        if isinstance(found := getattr(one, "partial_result", None), RunResult | SuiteResult):
            return found
        members = getattr(one, "exceptions", None)
        grouped = members if isinstance(members, tuple) else ()
        for behind in (*grouped, one.__cause__, one.__context__):
            if isinstance(behind, BaseException) and id(behind) not in seen:
                seen.add(id(behind))
                errors.append(behind)
    return None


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
