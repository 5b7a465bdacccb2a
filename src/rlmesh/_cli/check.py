"""`rlmesh check` and `rlmesh describe`, which inspect an env, a model or a server."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import sys

import click
import gymnasium

from rlmesh._api.describe import DESCRIBE_SCHEMA_VERSION
from rlmesh._api.describe import describe as describe_object
from rlmesh._bench.registry import named_benchmark
from rlmesh._check.findings import Report, Verdict
from rlmesh._cli.arguments import json_object, load_env, python_option
from rlmesh._cli.output import error_line, stdout_to_stderr
from rlmesh._data.json_data import as_json_data
from rlmesh._envs.autoreset import KEYWORDS
from rlmesh._envs.env import is_env
from rlmesh._envs.foreign import unwrap_env
from rlmesh._envs.rendering import choose_renderer_on_import
from rlmesh._remote.address import Address
from rlmesh._remote.options import ConnectOptions
from rlmesh._targets.isolated import Python
from rlmesh._targets.lookup import find, is_address, isolation_of, parse_address
from rlmesh.policies._registry import names_server
from rlmesh.results.text import printable

_COLOURS: dict[Verdict, str | None] = {
    "pass": "green",
    "warn": "yellow",
    "fail": "red",
    "skip": None,
}
_MAX_DETAIL = 600  # a server chooses the length of its messages


def _positive_seconds(context: click.Context, option: click.Parameter, seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise click.BadParameter("it must be positive and finite")
    return seconds


def _abridged(text: str) -> str:
    return printable(text if len(text) <= _MAX_DETAIL else f"{text[:_MAX_DETAIL]}...")


def _print_report(report: Report) -> None:
    width = min(max(map(len, report.findings), default=0), 24)
    for name, finding in report.findings.items():
        verdict = click.style(finding.verdict.upper(), fg=_COLOURS[finding.verdict])
        advice = f" -> {finding.advice}" if finding.advice else ""
        click.echo(f"{verdict}  {_abridged(name):{width}}  {_abridged(finding.detail)}{advice}")
        for note in finding.notes:
            click.echo(f"{'':{width + 10}}{_abridged(note)}")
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
    callback=_positive_seconds,
    show_default=True,
    help="Or after this long.",
)
@click.option(
    "--timeout",
    default=60.0,
    callback=_positive_seconds,
    show_default=True,
    metavar="SECONDS",
    help="For each call to a server.",
)
@click.option(
    "--autoreset",
    type=click.Choice(list(KEYWORDS.values())),
    help="The mode to check a vector env against, if it declares none.",
)
@python_option
@click.option("--json", "as_json", is_flag=True, help="Print the findings alone, as JSON.")
def check(
    target: str,
    model: str | None,
    env_kwargs: dict[str, object],
    model_kwargs: dict[str, object],
    steps: int,
    seconds: float,
    timeout: float,
    autoreset: str | None,
    python: str | None,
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
    from rlmesh._check.env_episodes import (
        EpisodeLimits,  # these import grpc, which a local run must not
    )

    report = Report(error_line)
    with stdout_to_stderr():
        if model_kwargs and (model is None or names_server(model)):
            raise click.UsageError("--model-kwargs needs a local --model")
        if model is not None and names_server(model):
            model = parse_address(model)
        checker = Checker(
            report, EpisodeLimits(steps, seconds), timeout, model, model_kwargs, autoreset
        )
        if (benchmark := named_benchmark(target)) is not None:  # of several tasks, the first
            env_kwargs = {**benchmark.enumerate_variants()[0].params, **env_kwargs}
        checker.check(load_env(target, env_kwargs, python))
    failed = report.count("fail") > 0
    if as_json:
        checks = [{"name": name} | dataclasses.asdict(f) for name, f in report.findings.items()]
        click.echo(json.dumps({"target": target, "ok": not failed, "checks": checks}))
    else:
        _print_report(report)
    raise click.exceptions.Exit(int(failed))


def _describe_server(address: str) -> dict[str, object]:
    """Describe a server from its handshake alone."""
    from rlmesh._check.probe_any_server import require_compatible, server_description
    from rlmesh._check.probe_client import (
        ProbeClient,
        contract_from_handshake,  # these import grpc
    )

    with contextlib.closing(ProbeClient(Address.parse(address), ConnectOptions())) as client:
        require_compatible(handshake := client.handshake())
    description = {"schema_version": DESCRIBE_SCHEMA_VERSION} | server_description(
        client, handshake
    )
    if client.kind == "env":
        contract = contract_from_handshake(handshake, client.options.max_message_bytes)
        description["contract"] = contract.to_dict() | {"autoreset_mode": contract.autoreset_mode}
    return dict(as_json_data(description))


def _describe_code(word: str, python: Python) -> dict[str, object]:
    """Describe the env or the model that a word names, in the interpreter that it needs."""
    found, kind = find(word, "env", "model", python=python)
    if isolated := isolation_of(found, python):
        return dict(isolated.call(_describe_here, word))
    # The keywords of gymnasium.make are not the env's own, so an id is described as an object.
    if getattr(found, "func", None) is gymnasium.make:
        found = found()
    if is_env(found):
        description, named = describe_object(lambda: found, kind=kind), type(unwrap_env(found))
        description["target"]["qualname"] = f"{named.__module__}:{named.__qualname__}"
    else:
        description = describe_object(found, kind=kind)
    description["target"]["entrypoint"] = word
    return description


def _describe_here(source: object, keywords: object, word: str) -> dict[str, object]:
    choose_renderer_on_import()
    return _describe_code(word, sys.executable)


@click.command()
@click.argument("target")
@python_option
def describe(target: str, python: str | None) -> None:
    """Print an env, a model or a server as JSON.

    TARGET is anything that `rlmesh serve` takes, or an address. One env is built and closed; a
    Model subclass is not loaded. All other output goes to stderr.

    \b
      rlmesh describe env.py
      rlmesh describe 127.0.0.1:5555
    """
    with stdout_to_stderr():
        if is_address(target):
            description = _describe_server(parse_address(target))
        else:
            description = _describe_code(target, python)
    click.echo(json.dumps(description, indent=2))
