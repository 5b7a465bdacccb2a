"""`rlmesh compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from rlmesh import results
from rlmesh.results.text import strict_json

SAVED = click.Path(exists=True, file_okay=False, path_type=Path)
_LEVEL = click.FloatRange(0, 1, min_open=True, max_open=True)


@click.command()
@click.argument("a", type=SAVED)
@click.argument("b", type=SAVED)
@click.option("--level", default=0.95, type=_LEVEL, show_default=True, help="Of the intervals.")
@click.option(
    "--metric", type=click.Choice(["success", "reward"]), help="Success, if there is any."
)
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
def compare(a: Path, b: Path, level: float, metric: Any, as_json: bool) -> None:
    """Say whether the saved run or suite A did better than B.

    Episodes that were given the same seed and trial, and began alike, are compared in pairs. A
    verdict holds however any errored, cut-short or unplayed episodes would have ended.

    \b
      rlmesh compare runs/new runs/old
    """
    comparison = results.compare(a, b, level=level, metric=metric)
    click.echo(strict_json(comparison.to_dict()) if as_json else str(comparison))
