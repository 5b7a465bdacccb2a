"""Where a run's time and bytes went."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rlmesh._core.tally import Meter, Series
from rlmesh.results.text import aligned


@dataclass(frozen=True, slots=True)
class TelemetryRow:
    """One measured series over a whole run. The percentiles are within 2%."""

    op: str
    component: str
    metric: str
    unit: str
    count: int
    avg: float
    p50: float
    p95: float
    p99: float


class Telemetry:
    """Collects series of nanoseconds or, for metrics that end in `.bytes`, of bytes."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, str], Series] = {}

    def series(self, op: str, metric: str = "rpc.total") -> Series:
        """The series for this operation and metric, which is made when first asked for."""
        if (op, metric) not in self._series:
            self._series[op, metric] = Series()
        return self._series[op, metric]

    def meter(self, op: str) -> Meter:
        """A recorder of the sizes and the server's times of one kind of request."""
        return Meter(lambda metric: self.series(op, metric))

    def rows(self) -> tuple[TelemetryRow, ...]:
        rows = []
        for (op, metric), series in sorted(self._series.items()):
            if series.count:
                unit, per = ("bytes", 1) if metric.endswith(".bytes") else ("ms", 1e6)
                mean = series.total / series.count / per
                quantiles = (series.quantile(q) / per for q in (0.5, 0.95, 0.99))
                component = op.partition(".")[0]
                rows.append(
                    TelemetryRow(op, component, metric, unit, series.count, mean, *quantiles)
                )
        return tuple(rows)


def format_rows(rows: Sequence[TelemetryRow]) -> str:
    if not rows:
        return "(no telemetry: `run` collects it, `Session.run` does not)"
    table = [("op", "metric", "unit", "count", "avg", "p50", "p95", "p99")]
    for row in rows:
        digits = 3 if row.unit == "ms" else 0
        avg, p50, p95, p99 = (f"{x:.{digits}f}" for x in (row.avg, row.p50, row.p95, row.p99))
        table.append((row.op, row.metric, row.unit, str(row.count), avg, p50, p95, p99))
    return aligned(table, names=3)
