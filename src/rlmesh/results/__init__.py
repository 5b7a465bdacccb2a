"""What an evaluation returns."""

from rlmesh.results.episode import EpisodeResult
from rlmesh.results.run import RunResult
from rlmesh.results.telemetry import TelemetryRow

__all__ = ["EpisodeResult", "RunResult", "TelemetryRow"]
