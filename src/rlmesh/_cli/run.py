"""`rlmesh run`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import signal
from typing import Any

import click

from rlmesh._api import entry
from rlmesh._cli.stdout import stdout_aside
from rlmesh._cli.targets import json_object, load_env, load_model
from rlmesh._env import is_env
from rlmesh._run.options import DEFAULT_REQUEST_TIMEOUT, RunOptions
from rlmesh.results import RunResult

_SEEDS = re.compile(r"(-?[0-9]+)(?:\.\.(-?[0-9]+))?")
_MOST_SEEDS = 10_000_000


def _seeds(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    seeds: list[int] = []
    for part in re.split(r"[,\s]+", re.sub(r"\s*\.\.\s*", "..", text).strip("\ufeff[], \t\r\n")):
        found = _SEEDS.fullmatch(part)
        if not found or (last := int(found[2] or found[1])) < (first := int(found[1])):
            raise click.BadParameter(f"{part!r} is no seed or range; write 7, 1,2,3 or 0..99")
        if len(seeds) + last - first >= _MOST_SEEDS:
            raise click.BadParameter(f"there may be at most {_MOST_SEEDS:,} seeds")
        seeds += range(first, last + 1)
    return seeds


def _show(result: RunResult, as_json: bool) -> None:
    if not as_json:
        click.echo(result)
        return
    summary = {
        "episodes": [dataclasses.asdict(episode) for episode in result.episodes],
        "mean_reward": result.mean_reward,
        "success_rate": result.success_rate,
        "success_rule": result.success_rule,
        "advisories": result.advisories,
    }
    # JSON has no NaN or infinity, so they become null.
    click.echo(json.dumps(json.loads(json.dumps(summary), parse_constant=lambda name: None)))


def _interrupt(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


@click.command()
@click.argument("model")
@click.argument("env")
@click.option("--episodes", type=int, help="How many to play: 1, or one for each seed.")
@click.option("--seeds", callback=_seeds, metavar="LIST", help="7, or 1,2,3, or 0..99 (both ends).")
@click.option("--base-seed", type=int, help="Derive each episode's seed from this one.")
@click.option("--max-episode-steps", type=int, help="Truncate an episode after this many steps.")
@click.option("--max-episode-seconds", type=float, help="Or after this long.")
@click.option("--success", type=click.Choice(["final", "any"]), help="Which success flag counts.")
@click.option("--stop-on-success", is_flag=True, help="End an episode at its first success.")
@click.option("--trial-index-base", default=0, help="The trial number of the first episode.")
@click.option("--prefetch-lead", default=0, help="Ask for the next chunk this many steps early.")
@click.option("--replicas", default=1, help="Instances of the model, for a vector env's lanes.")
@click.option("--instruction", help="Text for the model's Text inputs.")
@click.option("--execution-horizon", default=1, help="How many actions of each chunk to play.")
@click.option(
    "--request-timeout",
    "request_timeout_seconds",
    default=DEFAULT_REQUEST_TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    help="For each call to a server.",
)
@click.option("--env-kwargs", metavar="JSON", callback=json_object, help="Keywords for make().")
@click.option("--model-kwargs", metavar="JSON", callback=json_object, help="Keywords for load().")
@click.option("--json", "as_json", is_flag=True, help="Print the result alone, as JSON.")
def run(
    model: str,
    env: str,
    env_kwargs: dict[str, Any],
    model_kwargs: dict[str, Any],
    as_json: bool,
    **options: Any,
) -> None:
    """Evaluate MODEL on ENV and print a summary.

    MODEL is `random`, an address, model.py, model.py:name or module:name. In a bare file it is the
    one Model subclass defined there, else `model`, else a `policy` function. ENV is an address, or
    an env that `rlmesh serve` takes. If the run fails, the finished episodes are still printed.

    \b
      rlmesh run random CartPole-v1 --episodes 10
      rlmesh run policy.py 127.0.0.1:5555 --seeds 0..99 --json
    """
    try:
        RunOptions(**options)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    signal.signal(signal.SIGTERM, _interrupt)
    quiet = stdout_aside if as_json else contextlib.nullcontext
    with quiet():
        target, loaded = load_env(env, env_kwargs), load_model(model, model_kwargs)
    try:
        with quiet():
            result = entry.run(loaded, target, close_env=is_env(target), **options)
        _show(result, as_json)
    except BaseException as error:
        partial = getattr(error, "partial_result", None)
        if partial is not None and partial.episodes:
            click.echo(f"The run stopped early, after {partial.num_episodes} episodes.", err=True)
            _show(partial, as_json)
        raise
    finally:
        with quiet():
            getattr(loaded, "close", bool)()
