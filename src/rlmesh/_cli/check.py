"""`rlmesh check`."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

import click

from rlmesh._check.findings import Report, Verdict
from rlmesh._cli.stdout import stdout_aside
from rlmesh._cli.targets import json_object, load_env, parse_address
from rlmesh._envs.autoreset import KEYWORDS
from rlmesh._targets.lookup import is_address
from rlmesh.results.text import printable

_COLOURS: dict[Verdict, str | None] = {
    "pass": "green",
    "warn": "yellow",
    "fail": "red",
    "skip": None,
}
_LONGEST = 600  # a peer chooses the length of its messages


def _seconds(context: click.Context, option: click.Parameter, seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise click.BadParameter("it must be positive and finite")
    return seconds


def _shown(text: str) -> str:
    return printable(text if len(text) <= _LONGEST else f"{text[:_LONGEST]}...")


def _show(report: Report) -> None:
    width = min(max(map(len, report.findings), default=0), 24)
    for name, finding in report.findings.items():
        verdict = click.style(finding.verdict.upper(), fg=_COLOURS[finding.verdict])
        advice = f" -> {finding.advice}" if finding.advice else ""
        click.echo(f"{verdict}  {_shown(name):{width}}  {_shown(finding.detail)}{advice}")
        for note in finding.notes:
            click.echo(f"{'':{width + 10}}{_shown(note)}")
    counts = (report.count(verdict) for verdict in _COLOURS)
    click.echo("{} passed, {} warned, {} failed, {} skipped".format(*counts))


@click.command()
@click.argument("target")
@click.option("--model", metavar="TARGET", help="Also show the adapter that this model would get.")
@click.option("--env-kwargs", metavar="JSON", callback=json_object, help="Keywords for make().")
@click.option("--model-kwargs", metavar="JSON", callback=json_object, help="Keywords for load().")
@click.option(
    "--max-episode-steps",
    "steps",
    default=500,
    type=click.IntRange(1),
    show_default=True,
    help="Leave an episode after this many steps.",
)
@click.option(
    "--max-episode-seconds",
    "seconds",
    default=1.0,
    callback=_seconds,
    show_default=True,
    help="Or after this long.",
)
@click.option(
    "--timeout",
    default=60.0,
    callback=_seconds,
    show_default=True,
    metavar="SECONDS",
    help="For each call to a server.",
)
@click.option(
    "--autoreset",
    type=click.Choice(list(KEYWORDS.values())),
    help="The mode to check a vector env against, if it declares none.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the findings alone, as JSON.")
def check(
    target: str,
    model: str | None,
    env_kwargs: dict[str, Any],
    model_kwargs: dict[str, Any],
    steps: int,
    seconds: float,
    timeout: float,
    autoreset: str | None,
    as_json: bool,
) -> None:
    """Check an env or a server for faults that would spoil an evaluation.

    TARGET is an env that `rlmesh serve` takes, or the address of an env or model server. An env is
    stepped with random actions. The exit status is 1 if any check fails.

    \b
      rlmesh check env.py --model policy.py
      rlmesh check 127.0.0.1:5555 --json
    """
    from rlmesh._check.checker import Checker
    from rlmesh._check.episodes import Caps  # a local run never imports grpc
    from rlmesh._cli import one_line  # which imports this module

    if model_kwargs and (model is None or is_address(model)):
        raise click.UsageError("--model-kwargs needs a local --model")
    if model is not None and is_address(model):
        model = parse_address(model)
    report = Report(one_line)
    with stdout_aside():
        checker = Checker(report, Caps(steps, seconds), timeout, model, model_kwargs, autoreset)
        checker.check(load_env(target, env_kwargs))
    failed = report.count("fail") > 0
    if as_json:
        checks = [{"name": name} | dataclasses.asdict(f) for name, f in report.findings.items()]
        click.echo(json.dumps({"target": target, "ok": not failed, "checks": checks}))
    else:
        _show(report)
    raise click.exceptions.Exit(int(failed))
