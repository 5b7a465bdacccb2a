"""What the commands that play episodes share: their flags, their folder, and how they end."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

from rlmesh._cli.arguments import json_object, parse_seeds, python_option
from rlmesh._options import RunOptions, overridden_keywords
from rlmesh._runtime.forks import restorers
from rlmesh._secrets import redact
from rlmesh.launchers._ray import Ray
from rlmesh.results import RunResult, SuiteResult
from rlmesh.results.files import file_name
from rlmesh.results.text import printable

F = TypeVar("F", bound=Callable[..., object])


def _parsed_by(parse: Callable[[str], object]) -> Callable[..., object]:
    """Make an option's callback from a parser that raises ValueError."""

    def callback(context: click.Context, option: click.Parameter, text: str | None) -> object:
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def _parse_workers(text: str) -> int | str:
    if text != "auto" and not text.strip().isdecimal():
        raise ValueError(f"{text!r} is neither a number nor auto")
    return text if text == "auto" else int(text)


def _flag(*names: str, text: str, **settings: Any) -> Callable[[F], F]:
    """Declare an option whose default is None, which leaves it to a suite's file or to `run`."""
    return click.option(*names, default=None, help=text, **settings)


def _combine(*flags: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


# These flags are named after the keywords of `run`. A protocol settles the first group for `bench`.
episode_flags = _combine(
    _flag(
        "--episodes", type=int, text="How many to play: one a seed, a benchmark's own number, or 1."
    ),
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


playing_flags = _combine(
    _flag("--force-resume", is_flag=True, text="Resume although the model or env has changed."),
    _flag(
        "--autoreset",
        type=click.Choice(["next_step", "same_step", "disabled"]),
        text="How a vector env restarts its lanes, if it does not say.",
    ),
    python_option,
    _flag("--model-kwargs", metavar="JSON", callback=json_object, text="Keywords for load()."),
    _flag("--execution-horizon", type=int, text="How many actions of each chunk to play."),
    _flag("--prefetch-lead", type=int, text="Ask for the next chunk this many steps early."),
    _flag(
        "--workers", callback=_parsed_by(_parse_workers), metavar="N|auto", text="Env processes."
    ),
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
    _flag(
        "--env-resources",
        metavar="JSON",
        callback=json_object,
        text="Ray's options for each env's actor.",
    ),
    _flag(
        "--model-resources",
        metavar="JSON",
        callback=json_object,
        text="Likewise, to place the model's replicas too.",
    ),
)


def run_keywords(flags: dict[str, Any], defaults: dict[str, Any] | None = None) -> dict[str, Any]:
    """Check the flags that were given, and return them as keywords of `run`, over `defaults`."""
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


def _exit_on_signal(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


def install_handlers() -> None:
    """Make SIGTERM unwind the run as an exception does, and print rlmesh's log as warnings."""
    previous = signal.signal(signal.SIGTERM, _exit_on_signal)
    restorers.append(lambda: signal.signal(signal.SIGTERM, previous))
    (handler := logging.StreamHandler()).setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("rlmesh").addHandler(handler)
    logging.getLogger("rlmesh").propagate = False


def _new_folder(targets: tuple[str, str]) -> Path:
    """Create a folder named after the time and the targets, under runs/ if that is possible."""
    names = (
        file_name(Path(redact(word)).name.replace(".py", "").replace(".toml", ""))[:30]
        for word in targets
    )
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{'-on-'.join(names)}"
    home = Path(
        "runs" if os.access(".", os.W_OK) or Path("runs").is_dir() else tempfile.gettempdir()
    )
    home.mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := home / (name + f"-{number}" * (number > 1))).mkdir()
            break
    return folder


@contextlib.contextmanager
def run_folder(
    targets: tuple[str, str], chosen: Path | None, *, flag: str = "--out"
) -> Iterator[Path]:
    """Yield the folder to save a run in, and say at the end where it is and how to resume.

    Unless the user has `chosen` one with `flag`, it is a new one, which is removed again if no
    episode was saved.
    """
    folder = _new_folder(targets) if chosen is None else chosen.expanduser()
    hint: str | None = ""
    try:
        yield folder
    except BaseException as error:
        played = getattr(getattr(error, "partial_result", None), "num_episodes", 0)
        hint = f"; to resume, run the same command with {flag} {folder}" if played else None
        if isinstance(error, click.exceptions.Exit):  # from the user's code, and it may mean 0
            raise SystemExit(error.exit_code) from error
        raise
    finally:
        if any(journal.stat().st_size for journal in folder.glob("**/episodes.jsonl")):
            if hint is not None:
                click.echo(printable(f"Saved in {folder}{hint}"), err=True)
        elif chosen is None:
            shutil.rmtree(folder)
            with contextlib.suppress(OSError):
                Path("runs").rmdir()


def require_finished(result: RunResult | SuiteResult) -> None:
    """Fail the command if episodes are left, as when the run was ended from the viewer."""
    runs = result.values() if isinstance(result, SuiteResult) else [result]
    if left := sum(run.num_missing + sum(one.cut_short for one in run.episodes) for run in runs):
        error = click.ClickException(f"the run is unfinished: {left} episodes were not played out")
        vars(error)["partial_result"] = result
        raise error
