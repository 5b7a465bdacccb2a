"""`rlmesh suite`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from rlmesh._api.suite import run_suite
from rlmesh._cli.flags import episode_flags, playing_flags, run_keywords
from rlmesh._cli.playing import play_and_show
from rlmesh._targets.lookup import find


def load_tasks(word: str) -> tuple[Any, dict[str, Any]]:
    """The tasks, and the keywords for them all."""
    from rlmesh._cli.suite_file import read_suite

    if word.lower().endswith(".toml") or (Path(word).is_file() and not word.endswith(".py")):
        return read_suite(Path(word).expanduser())
    return find(word, "env")[0], {}


@click.command()
@click.argument("model")
@click.argument("tasks", metavar="SUITE")
@episode_flags
@playing_flags
@click.option("--json", "as_json", is_flag=True, help="Print the result alone, as JSON.")
def suite(
    model: str, tasks: str, model_kwargs: dict[str, Any], as_json: bool, **flags: Any
) -> None:
    """Evaluate MODEL on each task of SUITE, save the runs, and print a table.

    MODEL is as for `rlmesh run`. SUITE is a TOML file, or an EnvFactory that has variants. Counts
    are for each task. A flag overrides the top of the file, and a task's own setting overrides
    both. The table is also saved as table.md and table.tex.

    \b
      rlmesh suite policy.py suite.toml --workers 8 --out runs/first
      rlmesh suite policy.py env.py --seeds 0..49
    """

    def load() -> tuple[Any, dict[str, Any]]:
        found, defaults = load_tasks(tasks)
        return found, run_keywords(flags, defaults)

    words = {"model": model, "model_kwargs": model_kwargs, "suite": tasks}
    play_and_show(run_suite, words, load, as_json=as_json)
