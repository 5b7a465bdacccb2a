"""What the commands that play episodes share: their folder, their output, and how they end."""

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
from typing import Any

import click

from rlmesh._cli.recall import Reminder
from rlmesh._cli.stdout import stdout_aside
from rlmesh._cli.targets import load_model
from rlmesh._runtime.forks import restorers
from rlmesh._secrets import redact
from rlmesh.launchers import Launcher
from rlmesh.results import RunResult, SuiteResult
from rlmesh.results.files import file_name
from rlmesh.results.text import printable, strict_json


def _interrupt(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


def prepare_to_play() -> None:
    previous = signal.signal(signal.SIGTERM, _interrupt)
    restorers.append(lambda: signal.signal(signal.SIGTERM, previous))
    (handler := logging.StreamHandler()).setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("rlmesh").addHandler(handler)
    logging.getLogger("rlmesh").propagate = False


def _fresh_folder(words: tuple[str, str]) -> Path:
    names = (
        file_name(Path(redact(word)).name.replace(".py", "").replace(".toml", ""))[:30]
        for word in words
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
def saving(words: tuple[str, str], chosen: Path | None, *, flag: str = "--out") -> Iterator[Path]:
    """Gives the run's folder, and says where that is at the end."""
    folder = _fresh_folder(words) if chosen is None else chosen.expanduser()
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
    """A run that was ended from the viewer returns what it has, but its command has failed."""
    runs = result.values() if isinstance(result, SuiteResult) else [result]
    if left := sum(run.num_missing + sum(one.cut_short for one in run.episodes) for run in runs):
        error = click.ClickException(f"the run is unfinished: {left} episodes were not played out")
        vars(error)["partial_result"] = result
        raise error


def play_and_show(
    play: Callable[..., Any],
    words: dict[str, Any],
    load_target: Callable[[], tuple[Any, dict[str, Any]]],
    *,
    as_json: bool,
) -> None:
    """`words` name the model and the target, which is loaded along with the keywords for `play`."""

    def show(result: Any) -> None:
        click.echo(strict_json(result.to_dict()) if as_json else str(result))

    prepare_to_play()
    quiet = stdout_aside if as_json else contextlib.nullcontext
    with quiet():
        target, keywords = load_target()
        placed = (
            isinstance(launcher := keywords.get("launcher"), Launcher) and launcher.places_models
        )
        model = load_model(
            words["model"], words["model_kwargs"], lazily=placed or keywords.get("replicas", 1) > 1
        )
    try:
        names = words["model"], words.get("env") or words["suite"]
        with saving(names, keywords.get("out")) as folder:
            keywords |= {"out": folder, "hooks": (reminder := Reminder(folder, words))}
            try:
                with quiet():
                    result = play(model, target, **keywords)
            except BaseException as error:
                if (partial := getattr(error, "partial_result", None)) and partial.num_episodes:
                    count = partial.num_episodes
                    click.echo(f"The run stopped early, after {count} episodes.", err=True)
                    show(partial)
                raise
            show(result)
            if reminder.kept:
                unfilmed = ", nor filmed" * ("video" in keywords)
                click.echo(
                    f"{reminder.kept} episodes were saved before, so not played again{unfilmed}.",
                    err=True,
                )
            require_finished(result)
    finally:
        with quiet():
            getattr(model, "close", bool)()
