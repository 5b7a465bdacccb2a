"""`rlmesh replay`, which plays one saved episode again and compares the two."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from rlmesh._api.run import run as evaluate
from rlmesh._cli.arguments import RUN_FOLDER, json_object, load_env, python_option
from rlmesh._cli.playing import install_handlers
from rlmesh._cli.run import load_tasks
from rlmesh._cli.saved_command import read_command, with_secrets
from rlmesh._identity.provenance import brief, differences
from rlmesh._options import seed_in_identity
from rlmesh._rlmesh import unknown_name
from rlmesh._secrets import redact, remember
from rlmesh._targets.envs import EnvLike
from rlmesh._targets.isolated import Python
from rlmesh._targets.lookup import named_env
from rlmesh._watch.hooks import RunHooks, StepEvent
from rlmesh._watch.view import as_view
from rlmesh.policies._registry import load_model
from rlmesh.results import EpisodeResult, RunResult, SuiteResult
from rlmesh.results.text import printable

# The keywords of `run` that are taken from the saved run's identity.
_SETTINGS = (
    "max_episode_steps",
    "stop_on_success",
    "prefetch_lead",
    "execution_horizon",
    "instruction",
)

_REWARD_TOLERANCE = 1e-4  # a network rounds differently in a batch of another size


class _Throttle(RunHooks):
    """Hooks that slow a run to so many steps a second, so that it can be watched."""

    needed_roles = ()

    def __init__(self, per_second: float) -> None:
        self._pause, self._due = 1 / per_second, 0.0

    def on_step(self, event: StepEvent) -> None:
        time.sleep(max(self._due - time.monotonic(), 0))
        self._due = time.monotonic() + self._pause


def _load_episode(folder: Path, task: str | None, index: int) -> tuple[RunResult, EpisodeResult]:
    from rlmesh.results.suite import load

    if isinstance(run := load(folder), SuiteResult):
        if task not in run:
            raise click.UsageError(unknown_name("--task of this suite", task or "", run))
        run = run[task or ""]
    if (episode := next((one for one in run.episodes if one.index == index), None)) is None:
        raise click.UsageError(f"{folder} has no episode {index} among its {run.num_episodes}")
    return run, episode


def _find_command(folder: Path, task: str | None) -> tuple[dict[str, Any], str | None]:
    """Return the saved command and the task. One task's folder has those of the suite above it."""
    from rlmesh.results.store import task_folders

    parent = folder.absolute().parent
    if (command := read_command(folder)) or not (command := read_command(parent)):
        return command, task
    folders = task_folders(parent).items() if "suite" in command else ()
    task = next((name for name, (path, _) in folders if path.samefile(folder)), None)
    return command if task else {}, task


@contextlib.contextmanager
def _as_saved(
    command: dict[str, Any], side: str, word: str | None, keywords: dict[str, object]
) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield the word and the keywords to load the "env" or the "model" with.

    Unless the user has given a `word`, they are the saved ones, with their secrets put back, and
    the working directory is meanwhile that of the saved command.
    """
    with contextlib.ExitStack() as stack:
        if not word:
            stack.callback(os.chdir, os.getcwd())
            os.chdir(command["cwd"])
            saved = command.get(f"{side}_kwargs", {})
            remember(keywords := saved | with_secrets(saved, keywords, f"--{side}-kwargs"))
        yield with_secrets(command.get(side), word, f"--{side}"), keywords


def _env_of_task(word: str, name: str, keywords: dict[str, object], python: Python) -> EnvLike:
    if (task := load_tasks(word, python)[0].get(name)) is None:
        raise click.UsageError(f"{word} no longer has the task {name!r}")
    env: EnvLike = named_env(task.env, task.params | keywords, task.options.get("python", python))
    return env


def _episode_changes(saved: EpisodeResult, replayed: EpisodeResult, *, judged: bool) -> list[str]:
    """Describe how a replayed episode differs. `judged` says that both had one success rule."""
    names = "start_digest", "steps", "reward", "success" if judged else "success_any", "error"
    changed = []
    for name, (old, new) in (
        (name, (getattr(saved, name), getattr(replayed, name))) for name in names
    ):
        close = name == "reward" and (
            math.isclose(old, new, rel_tol=_REWARD_TOLERANCE) or repr(old) == repr(new)
        )
        same_kind = name == "error" and str(old).split(":")[0] == str(new).split(":")[0]
        if not (old == new or close or same_kind):
            changed.append(f"{name} was {brief(old)} and is now {brief(new)}")
    return changed


@click.command()
@click.argument("folder", metavar="RUN", type=RUN_FOLDER)
@click.option("--episode", required=True, type=click.IntRange(0), help="Its index.")
@click.option("--task", help="Which task, if RUN is a suite.")
@click.option(
    "--view",
    help="terminal, http, http:PORT, both or off. By default, the terminal if there is one.",
)
@click.option(
    "--speed",
    default=30.0,
    type=click.FloatRange(0.01),
    help="Most steps a second while watching: 30.",
)
@click.option("--model", help="In place of the run's own.")
@click.option("--env", help="In place of the run's own.")
@click.option("--model-kwargs", metavar="JSON", callback=json_object, help="Over the run's own.")
@click.option(
    "--env-kwargs", metavar="JSON", callback=json_object, help="Likewise, as for a render_mode."
)
@python_option
def replay(
    folder: Path,
    episode: int,
    task: str | None,
    view: str | None,
    speed: float,
    model: str | None,
    env: str | None,
    model_kwargs: dict[str, object],
    env_kwargs: dict[str, object],
    python: str | None,
) -> None:
    """Play one episode of a saved run again, and say whether it came out the same.

    The status is 1 if it did not. A run that was saved from Python, or copied from elsewhere, needs
    --model and --env.

    \b
      rlmesh replay runs/first --episode 17 --view http
    """
    run, saved = _load_episode(folder, task, episode)
    command, task = _find_command(folder, task)
    if not (command or (model and env)):
        raise click.UsageError(
            f"{folder} was not saved here by `rlmesh run` or `rlmesh suite`, so say what to play "
            "with --model and --env"
        )
    shown = as_view(None if view == "off" else view or sys.stderr.isatty())
    install_handlers()
    if python is None and not env:
        python = command.get("python")
    elif python is not None and os.path.exists(python):  # the working directory is about to change
        python = os.path.abspath(python)
    with _as_saved(command, "env", env, env_kwargs) as (word, keywords):
        if not env and "suite" in command:
            target = _env_of_task(command["suite"], task or "", keywords, python)
        else:
            target = load_env(word, keywords, python)
    with _as_saved(command, "model", model, model_kwargs) as (word, keywords):
        policy = load_model(word, keywords)
    if not (model and env):
        os.chdir(command["cwd"])
    settings = {name: run.identity[name] for name in _SETTINGS}
    if saved.cut_short or (run.identity["max_episode_seconds"] and saved.truncated):
        settings["max_episode_steps"] = saved.steps
    if run.success_rule in ("final", "any"):
        settings["success"] = run.success_rule
    # An env that takes no seed may still draw from the global generators, which follow the run's.
    seed = (
        seed_in_identity(run.identity["seeds"], saved.index) if saved.seed is None else saved.seed
    )
    lane = saved.index % run.shares  # to reach its lane, an episode is played on each before it
    rerun = evaluate(
        policy,
        target,
        seeds=[seed] * (lane + 1),
        trial_index_base=(saved.trial or lane) - lane,
        view=shown and dataclasses.replace(shown, wait=shown.backend == "http"),
        hooks=_Throttle(speed) if shown else None,
        on_error="record" if saved.error else "raise",
        progress=False,
        fingerprint=True,
        **settings,
    )
    _report_outcome(run, saved, rerun)


def _report_outcome(run: RunResult, saved: EpisodeResult, rerun: RunResult) -> None:
    """Print whether the episode reproduced and what has changed since the run, and exit."""
    replayed = rerun.episodes[-1]
    if replayed.cut_short:
        raise click.ClickException("the episode was cut short, so there is no telling")
    judged = run.success_rule in ("final", "any") or all(
        run.identity.get(name) == rerun.identity[name]
        for name in ("success_rule", "success_rule_digest")
    )
    if changed := _episode_changes(saved, replayed, judged=judged):
        click.echo(
            printable(f"Episode {saved.index} did not reproduce: {redact('; '.join(changed))}")
        )
    else:
        verdict = (
            f"success {saved.success}"
            if judged
            else "success not checked, as its rule is a function"
        )
        outcome = (
            replayed.error or f"{replayed.steps} steps, reward {replayed.reward:.6g}, {verdict}"
        )
        click.echo(printable(f"Episode {saved.index} reproduced: {outcome}"))
    sides = ("model", "env", "adapter")
    before, after = (
        redact({side: one.identity.get(side) for side in sides} | {"fingerprint": one.fingerprint})
        for one in (run, rerun)
    )
    causes = [
        f"{name} was {brief(a)} and is now {brief(b)}"
        for name, a, b in differences(before, after, shared_only=True)
    ]
    if changed and run.identity["seeds"] is None:
        causes.insert(0, "the run had no seeds")
    for cause in causes:
        click.echo(printable(f"  {cause}"))
    raise click.exceptions.Exit(int(bool(changed)))
