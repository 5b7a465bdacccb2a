"""The flags of the commands that play episodes, which are named after the keywords of `run`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from rlmesh._cli.seeds import parse_seeds
from rlmesh._cli.targets import json_object
from rlmesh._options import RunOptions, overridden_keywords
from rlmesh.launchers._ray import Ray

F = TypeVar("F", bound=Callable[..., Any])


def _parsed_by(parse: Callable[[str], Any]) -> Callable[..., Any]:
    def callback(context: click.Context, option: click.Parameter, text: str | None) -> Any:
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def _workers(text: str) -> int | str:
    if text != "auto" and not text.strip().isdecimal():
        raise ValueError(f"{text!r} is neither a number nor auto")
    return text if text == "auto" else int(text)


def _flag(*names: str, text: str, **settings: Any) -> Callable[[Any], Any]:
    """Its default is None, which leaves the choice to a suite's file or to `run`."""
    return click.option(*names, default=None, help=text, **settings)


def _all_of(*flags: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


_OBJECT: dict[str, Any] = {"metavar": "JSON", "callback": json_object}

episode_flags = _all_of(
    _flag("--episodes", type=int, text="How many to play: 1, or one for each seed."),
    _flag(
        "--seeds",
        callback=_parsed_by(parse_seeds),
        metavar="LIST",
        text="7, or 1,2,3, or 0..99 (both ends).",
    ),
    _flag("--base-seed", type=int, text="Derive each episode's seed from this one."),
    _flag("--until-width", type=float, text="Stop once the success interval is this narrow."),
    _flag("--max-episode-steps", type=int, text="Truncate an episode after this many steps."),
    _flag("--max-episode-seconds", type=float, text="Or after this long."),
    _flag("--success", type=click.Choice(["final", "any"]), text="Which success flag counts."),
    _flag("--stop-on-success", is_flag=True, text="End an episode at its first success."),
    _flag("--trial-index-base", type=int, text="The trial number of the first episode."),
    _flag("--instruction", text="Text for the model's Text inputs."),
    _flag(
        "--out",
        type=click.Path(path_type=Path),
        text="The folder to save in, or to resume. By default, a fresh one under runs/.",
    ),
    _flag("--checkpoint", text="A label for the model's weights, which a resumed run must share."),
)
playing_flags = _all_of(
    _flag("--force-resume", is_flag=True, text="Resume although the model or env has changed."),
    _flag(
        "--autoreset",
        type=click.Choice(["next_step", "same_step", "disabled"]),
        text="How a vector env restarts its lanes, if it does not say.",
    ),
    _flag("--model-kwargs", **_OBJECT, text="Keywords for load()."),
    _flag("--execution-horizon", type=int, text="How many actions of each chunk to play."),
    _flag("--prefetch-lead", type=int, text="Ask for the next chunk this many steps early."),
    _flag("--workers", callback=_parsed_by(_workers), metavar="N|auto", text="Env processes."),
    _flag("--view", metavar="WHERE", text="Watch live: terminal, http, http:PORT or both."),
    _flag("--video", type=click.Choice(["failures", "all"]), text="Keep videos of these episodes."),
    _flag("--replicas", type=int, text="Instances of the model, for the envs to share."),
    _flag("--retries", type=int, text="Times to replay an episode whose worker or server is lost."),
    _flag("--on-error", type=click.Choice(["raise", "record"]), text="Stop, or note it and go on."),
    _flag(
        "--request-timeout",
        "request_timeout_seconds",
        type=float,
        metavar="SECONDS",
        text="For each call to a server or worker: 300.",
    ),
    _flag("--launcher", type=click.Choice(["local", "ray"]), text="Where workers are started."),
    _flag("--env-resources", **_OBJECT, text="Ray's options for each env's actor."),
    _flag("--model-resources", **_OBJECT, text="Likewise, to place the model's replicas too."),
)


def run_keywords(flags: dict[str, Any], defaults: dict[str, Any] | None = None) -> dict[str, Any]:
    """The flags that were given, over `defaults`, having checked them."""
    resources = {name: flags.pop(name) or None for name in ("env_resources", "model_resources")}
    given = {name: value for name, value in flags.items() if value is not None}
    if given.get("launcher") == "ray":
        given["launcher"] = Ray(**resources)
    elif any(resources.values()):
        raise click.UsageError("--env-resources and --model-resources need --launcher ray")
    try:
        RunOptions(**(keywords := overridden_keywords(defaults or {}, given)))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    return keywords
