"""`rlmesh run` and `rlmesh suite`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from rlmesh._api.run import run as evaluate
from rlmesh._api.suite import Task, Tasks, list_tasks, run_suite
from rlmesh._bench.summary import RECORD_FILE, is_benchmark, summarize, verdict
from rlmesh._cli.arguments import json_object, load_env, servers_or_name
from rlmesh._cli.output import stdout_to_stderr
from rlmesh._cli.playing import (
    episode_flags,
    install_handlers,
    playing_flags,
    require_finished,
    run_folder,
    run_keywords,
)
from rlmesh._cli.saved_command import CommandSaver
from rlmesh._envs.env import is_env
from rlmesh._models.core import ModelCore
from rlmesh._targets.envs import EnvLike
from rlmesh._targets.isolated import Python
from rlmesh.launchers import Launcher
from rlmesh.policies._registry import load_model
from rlmesh.results import RunResult, SuiteResult
from rlmesh.results.text import printable, strict_json


@click.command()
@click.argument("model")
@click.argument("env")
@episode_flags
@click.option("--env-kwargs", metavar="JSON", callback=json_object, help="Keywords for make().")
@playing_flags
@click.option("--json", "as_json", is_flag=True, help="Print the result alone, as JSON.")
def run(
    model: str,
    env: str,
    env_kwargs: dict[str, object],
    model_kwargs: dict[str, object],
    as_json: bool,
    **flags: Any,
) -> None:
    """Evaluate MODEL on ENV, save the run, and print a summary.

    MODEL is `random`, an address, model.py, model.py:name or module:name. In a bare file it is the
    one Model subclass defined there, else `model`, else a `policy` function. ENV is an env that
    `rlmesh serve` takes, or an address, or several with commas between. If the run fails, the
    finished episodes are still printed.

    \b
      rlmesh run random CartPole-v1 --episodes 10
      rlmesh run policy.py libero-goal@openpi/3
      rlmesh run policy.py 127.0.0.1:5555 --seeds 0..99 --json
      rlmesh run policy.py env.py --seeds 0..499 --workers 8 --retries 2 --out runs/first
    """
    keywords = run_keywords(flags)

    def load() -> tuple[EnvLike, dict[str, Any]]:
        target = load_env(env, env_kwargs, keywords.get("python"))
        return target, keywords | {"close_env": is_env(target)}

    command = {"model": model, "model_kwargs": model_kwargs, "env": env, "env_kwargs": env_kwargs}
    _play_and_print(evaluate, command, load, as_json=as_json)


def load_tasks(word: str, python: Python) -> tuple[dict[str, Task], dict[str, Any]]:
    """Load the tasks of the suite that `word` names, and its keywords for them all."""
    from rlmesh._cli.suite_file import read_suite  # which imports msgspec

    if word.lower().endswith(".toml") or (Path(word).is_file() and not word.endswith(".py")):
        return read_suite(Path(word).expanduser(), python)
    return list_tasks(servers_or_name(word), python), {}


@click.command()
@click.argument("model")
@click.argument("tasks", metavar="SUITE")
@episode_flags
@playing_flags
@click.option("--json", "as_json", is_flag=True, help="Print the result alone, as JSON.")
def suite(
    model: str, tasks: str, model_kwargs: dict[str, object], as_json: bool, **flags: Any
) -> None:
    """Evaluate MODEL on each task of SUITE, save the runs, and print a table.

    MODEL is as for `rlmesh run`. SUITE is a benchmark (see `rlmesh bench list`), a TOML file, or an
    EnvFactory or a server that has variants. Counts are for each task. A flag overrides the top of
    the file, and a task's own setting overrides both. The table is also saved as table.md and
    table.tex, and the record of a full, official run of a benchmark as record.json.

    \b
      rlmesh suite policy.py libero-spatial --workers 8
      rlmesh suite policy.py suite.toml --workers 8 --out runs/first
      rlmesh suite policy.py env.py --seeds 0..49
    """

    def load() -> tuple[Tasks, dict[str, Any]]:
        found, defaults = load_tasks(tasks, flags["python"])
        return found, run_keywords(flags, defaults)

    command = {"model": model, "model_kwargs": model_kwargs, "suite": tasks}
    _play_and_print(run_suite, command, load, as_json=as_json)


def _play_and_print(
    play: Callable[..., RunResult | SuiteResult],
    command: dict[str, Any],
    load_target: Callable[[], tuple[object, dict[str, Any]]],
    *,
    as_json: bool,
) -> None:
    """Load the target and the model, call `play`, and print the result, even a partial one.

    `command` holds the words that name them, and is saved for `rlmesh replay`. `load_target`
    returns the env or the tasks, and the keywords for `play`.
    """

    def show(result: RunResult | SuiteResult) -> None:
        click.echo(strict_json(result.to_dict()) if as_json else str(result))

    install_handlers()
    quiet = stdout_to_stderr if as_json else contextlib.nullcontext
    with quiet():
        target, keywords = load_target()
        placed = (
            isinstance(launcher := keywords.get("launcher"), Launcher) and launcher.places_models
        )
        model = load_model(
            command["model"],
            command["model_kwargs"],
            lazily=placed or keywords.get("replicas", 1) > 1,
        )
    try:
        names = command["model"], command.get("env") or command["suite"]
        with run_folder(names, keywords.get("out")) as folder:
            python = {"python": os.fspath(keywords["python"])} if "python" in keywords else {}
            keywords |= {"out": folder, "hooks": (saver := CommandSaver(folder, command | python))}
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
            if is_benchmark(result):
                summary = summarize(result)
                where = f" It is in {folder / RECORD_FILE}." * ("record" in summary)
                click.echo(printable(verdict(summary) + where), err=True)
            if saver.resumed:
                unfilmed = ", nor filmed" * ("video" in keywords)
                click.echo(
                    f"{saver.resumed} episodes were saved before, so not played again{unfilmed}.",
                    err=True,
                )
            require_finished(result)
    finally:
        if isinstance(model, ModelCore):
            with quiet():
                model.close()
