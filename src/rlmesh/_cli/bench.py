"""`rlmesh bench`, which lists the benchmarks, plays one, and checks its record."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from rlmesh._bench.protocol import Protocol
from rlmesh._bench.record import save, verify
from rlmesh._bench.registry import get_protocol, protocol_names
from rlmesh._cli.arguments import json_object
from rlmesh._cli.playing import (
    install_handlers,
    playing_flags,
    require_finished,
    run_folder,
    run_keywords,
)
from rlmesh._discovery import member
from rlmesh.results.suite import load
from rlmesh.results.text import aligned, percent_range, printable

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


def _import_callable(flag: str, kind: str, word: str) -> Callable[..., Any]:
    """Import the function or class that a flag names as `module:name`."""
    place, _, name = word.rpartition(":")
    if not (place and name):
        raise click.UsageError(f"{flag} is module:{kind}, such as my_policy:make, not {word!r}")
    found: object = member(word)
    if not callable(found):
        raise click.UsageError(f"{flag} needs a function or a class, but {word} is neither")
    return found


@click.group(invoke_without_command=True, subcommand_metavar="| list | verify FILE")
@click.option("--protocol", help="A protocol's name, such as metaworld-mt10, or module:name.")
@click.option("--task", help="One of its tasks, by name or index. By default, all of them.")
@click.option("--method", help="The policy's name on the leaderboard.")
@click.option("--policy", metavar="MODULE:FACTORY", help="factory() returns the policy.")
@click.option(
    "--overrides", metavar="JSON", callback=json_object, help="Fields of the env's config."
)
@click.option(
    "--prepare-env", metavar="MODULE:FUNCTION", help="function(env) is called on each env built."
)
@click.option("--checkpoint", default="n/a", help="A label for the policy's weights.")
@click.option(
    "--episodes", type=click.IntRange(1), help="Any but the official number is a smoke run."
)
@click.option("--out", type=_FILE, help="Write the summary here as JSON, and its rows beside it.")
@click.option("--run-dir", type=click.Path(path_type=Path), help="Where to save or resume the run.")
@playing_flags
@click.pass_context
def bench(
    context: click.Context,
    /,
    policy: str,
    prepare_env: str | None,
    out: Path | None,
    run_dir: Path | None,
    model_kwargs: dict[str, object],
    **flags: Any,
) -> None:
    """Play a benchmark, or one of its tasks. Only a full, clean, official run gets a record.

    \b
      rlmesh bench list
      rlmesh bench --protocol libero-goal@openpi --method mine --policy my_policy:make --workers 8
      rlmesh bench --protocol metaworld-mt10 --task reach-v3 --method mine \\
          --policy my_policy:make --out record.json
      rlmesh bench verify record.json
    """
    if context.invoked_subcommand:
        return
    from rlmesh.bench import evaluate  # which imports every benchmark

    for name in ("protocol", "method", "policy"):
        if not context.params[name]:
            raise click.UsageError(f"--{name} is needed; see rlmesh bench --help")
    if out is not None and not os.access((out := out.absolute()).parent, os.W_OK):
        raise click.UsageError(f"--out cannot be written: {out.parent} is missing or read-only")
    own = {name: flags.pop(name) for name in ("method", "overrides", "checkpoint", "episodes")}
    protocol, task = get_protocol(flags.pop("protocol")), flags.pop("task")
    task = None if task is None else protocol.find_task(task)
    keywords = own | run_keywords(flags)
    install_handlers()
    if prepare_env is not None:
        keywords["prepare_env"] = _import_callable("--prepare-env", "function", prepare_env)
    factory = _import_callable("--policy", "factory", policy)
    made = getattr(factory, "from_config", factory)(**model_kwargs)
    with run_folder((own["method"], task or protocol.name), run_dir, flag="--run-dir") as folder:
        summary = evaluate(made, protocol=protocol, task_name=task, out=folder, **keywords)
        if out is not None:
            save(summary, out)
        require_finished(load(folder))


@bench.command("list")
@click.argument("name", required=False)
def list_benchmarks(name: str | None) -> None:
    """List the benchmarks, or the tasks and requirements of the one with that NAME."""
    if name is None:
        families: dict[str, list[Protocol]] = {}
        for one in map(get_protocol, protocol_names()):
            families.setdefault(one.name.partition("@")[0], []).append(one)
        rows = [
            [
                family,
                first.description,
                " ".join(f"@{one.convention}" for one in (first, *others) if one.convention),
                str(len(first.tasks) or "any"),
                str(first.episodes),
            ]
            for family, (first, *others) in families.items()
        ]
        click.echo(aligned([["name", "", "conventions", "tasks", "episodes"], *rows], names=3))
        return
    protocol = get_protocol(name)
    rows = [
        [str(index), task, str(protocol.official_settings(task)["max_episode_steps"] or "its own")]
        for index, task in enumerate(protocol.tasks)
    ]
    click.echo(aligned([["index", "task", "step cap"], *rows], names=2))
    if protocol.requirements is not None:
        click.echo(printable(f"It needs {', '.join(protocol.requirements.packages)}."))


@bench.command("verify")
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
def verify_record(file: str) -> None:
    """Recompute the record in FILE from its rows, and from the CSV if that is beside it."""
    record = verify(file)
    tasks = record.get("task") or f"(the mean over {len(record['tasks'])} tasks)"
    click.echo(
        printable(
            f"Accepted: {record.get('method')} on {record['protocol']} {tasks}, "
            f"version {record.get('eval_protocol_version')}, "
            f"{record['success_rate']:.1%} of {record['episodes']} episodes, 95% interval "
            f"{percent_range(record['success_interval'])}"
        )
    )
    if "superseded" in record:
        click.echo(printable(f"That version is superseded: {record['superseded']}."))
