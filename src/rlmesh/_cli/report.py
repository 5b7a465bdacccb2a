"""`rlmesh report`."""

from __future__ import annotations

from pathlib import Path

import click

from rlmesh import results
from rlmesh._cli.compare import SAVED
from rlmesh.results.text import printable


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=SAVED)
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
