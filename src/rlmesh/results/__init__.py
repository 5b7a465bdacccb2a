"""What an evaluation returns."""

from rlmesh.results.comparison import Comparison, compare
from rlmesh.results.episode import EpisodeResult
from rlmesh.results.run import RunResult
from rlmesh.results.suite import SuiteResult
from rlmesh.results.telemetry import TelemetryRow

__all__ = ["Comparison", "EpisodeResult", "RunResult", "SuiteResult", "TelemetryRow", "compare"]
