"""`rlmesh compare` and `rlmesh report`, which read saved runs."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import click

from rlmesh import results
from rlmesh._cli.arguments import RUN_FOLDER
from rlmesh.results.text import printable, strict_json

_LEVEL = click.FloatRange(0, 1, min_open=True, max_open=True)


@click.command()
@click.argument("a", type=RUN_FOLDER)
@click.argument("b", type=RUN_FOLDER)
@click.option("--level", default=0.95, type=_LEVEL, show_default=True, help="Of the intervals.")
@click.option(
    "--metric", type=click.Choice(["success", "reward"]), help="Success, if there is any."
)
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
def compare(
    a: Path, b: Path, level: float, metric: Literal["success", "reward"] | None, as_json: bool
) -> None:
    """Say whether the saved run or suite A did better than B.

    Episodes that were given the same seed and trial, and began alike, are compared in pairs. A
    verdict holds however any errored, cut-short or unplayed episodes would have ended.

    \b
      rlmesh compare runs/new runs/old
    """
    comparison = results.compare(a, b, level=level, metric=metric)
    click.echo(strict_json(comparison.to_dict()) if as_json else str(comparison))


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=RUN_FOLDER)
@click.option(
    "--out",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="By default report.html: in the run's folder or, for several, here.",
)
def report(runs: tuple[Path, ...], out: Path | None) -> None:
    """Write one HTML file about saved runs or suites, with their videos. Two are also compared.

    \b
      rlmesh report runs/new runs/old --out new-against-old.html
    """
    out = out or (runs[0] if len(runs) == 1 else Path()) / "report.html"
    out.parent.mkdir(parents=True, exist_ok=True)
    results.write_report(runs, out)
    click.echo(printable(f"Wrote {out}"))
