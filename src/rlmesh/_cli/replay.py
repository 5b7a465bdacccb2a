"""`rlmesh replay`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import click

from rlmesh._api.run import run as evaluate
from rlmesh._cli.compare import SAVED
from rlmesh._cli.playing import prepare_to_play
from rlmesh._cli.recall import recall, with_secrets
from rlmesh._cli.targets import json_object, load_env, load_model
from rlmesh._identity.provenance import brief, differences
from rlmesh._options import seed_in_identity
from rlmesh._rlmesh import unknown_name
from rlmesh._secrets import redact, remember
from rlmesh._watch.hooks import RunHooks, StepEvent
from rlmesh._watch.view import as_view
from rlmesh.results import EpisodeResult, RunResult, SuiteResult
from rlmesh.results.text import printable

_SETTINGS = (
    "max_episode_steps",
    "stop_on_success",
    "prefetch_lead",
    "execution_horizon",
    "instruction",
)

_ROUNDING = 1e-4  # a network rounds differently in a batch of another size


class _Pace(RunHooks):
    def __init__(self, per_second: float) -> None:
        self._pause, self._due = 1 / per_second, 0.0

    def on_step(self, event: StepEvent) -> None:
        time.sleep(max(self._due - time.monotonic(), 0))
        self._due = time.monotonic() + self._pause


def _saved(folder: Path, task: str | None, index: int) -> tuple[RunResult, EpisodeResult]:
    from rlmesh.results.suite import load

    if isinstance(run := load(folder), SuiteResult):
        if task not in run:
            raise click.UsageError(unknown_name("--task of this suite", task or "", run))
        run = run[task or ""]
    if (episode := next((one for one in run.episodes if one.index == index), None)) is None:
        raise click.UsageError(f"{folder} has no episode {index} among its {run.num_episodes}")
    return run, episode


def _env_of_task(word: str, task: str, keywords: dict[str, Any]) -> Any:
    from rlmesh._api.suite import tasks_of
    from rlmesh._cli.suite import load_tasks
    from rlmesh._targets.lookup import named_env

    if task not in (tasks := tasks_of(load_tasks(word)[0])):
        raise click.UsageError(f"{word} no longer has the task {task!r}")
    return named_env(tasks[task].env, tasks[task].params | keywords)


def _departures(was: EpisodeResult, now: EpisodeResult, *, judged: bool) -> list[str]:
    names = "start_digest", "steps", "reward", "success" if judged else "success_any", "error"
    changed = []
    for name, (old, new) in ((name, (getattr(was, name), getattr(now, name))) for name in names):
        close = name == "reward" and (
            math.isclose(old, new, rel_tol=_ROUNDING) or repr(old) == repr(new)
        )
        same_kind = name == "error" and str(old).split(":")[0] == str(new).split(":")[0]
        if not (old == new or close or same_kind):
            changed.append(f"{name} was {brief(old)} and is now {brief(new)}")
    return changed


@click.command()
@click.argument("folder", metavar="RUN", type=SAVED)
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
def replay(
    folder: Path, episode: int, task: str | None, view: str | None, speed: float, **given: Any
) -> None:
    """Play one episode of a saved run again, and say whether it came out the same.

    The status is 1 if it did not. A run that was saved from Python, or copied from elsewhere, needs
    --model and --env.

    \b
      rlmesh replay runs/first --episode 17 --view http
    """
    run, was = _saved(folder, task, episode)
    words = recall(folder)
    if not words and (words := recall(folder.absolute().parent)):  # one task's folder of a suite
        from rlmesh.results.store import task_folders

        places = task_folders(folder.absolute().parent).items() if "suite" in words else ()
        task = next((name for name, (path, _) in places if path.samefile(folder)), None)
        words = words if task else {}
    if not (words or (given["model"] and given["env"])):
        raise click.UsageError(
            f"{folder} was not saved here by `rlmesh run` or `rlmesh suite`, so say what to play "
            "with --model and --env"
        )
    shown = as_view(None if view == "off" else view or sys.stderr.isatty())
    prepare_to_play()
    loaded = {}
    for side, load in (("env", load_env), ("model", load_model)):
        with contextlib.ExitStack() as stack:
            keywords = given[f"{side}_kwargs"]
            if not given[side]:
                stack.callback(os.chdir, os.getcwd())
                os.chdir(words["cwd"])
                saved, flag = words.get(f"{side}_kwargs", {}), f"--{side}-kwargs"
                remember(keywords := saved | with_secrets(saved, keywords, flag))
            if side == "env" and not given[side] and "suite" in words:
                loaded[side] = _env_of_task(words["suite"], task or "", keywords)
            else:
                word = with_secrets(words.get(side), given[side], f"--{side}")
                loaded[side] = load(word, keywords)
    if not (given["model"] and given["env"]):
        os.chdir(words["cwd"])
    settings = {name: run.identity[name] for name in _SETTINGS}
    if was.cut_short or (run.identity["max_episode_seconds"] and was.truncated):
        settings["max_episode_steps"] = was.steps
    if run.success_rule in ("final", "any"):
        settings["success"] = run.success_rule
    # An env that takes no seed may still draw from the global generators, which follow the run's.
    seed = seed_in_identity(run.identity["seeds"], was.index) if was.seed is None else was.seed
    lane = was.index % run.shares  # to reach its lane, an episode is played on each before it
    again = evaluate(
        loaded["model"],
        loaded["env"],
        seeds=[seed] * (lane + 1),
        trial_index_base=(was.trial or lane) - lane,
        view=shown and dataclasses.replace(shown, wait=shown.backend == "http"),
        hooks=_Pace(speed) if shown else None,
        on_error="record" if was.error else "raise",
        progress=False,
        fingerprint=True,
        **settings,
    )
    _conclude(run, was, again)


def _conclude(run: RunResult, was: EpisodeResult, again: RunResult) -> None:
    now = again.episodes[-1]
    if now.cut_short:
        raise click.ClickException("the episode was cut short, so there is no telling")
    judged = run.success_rule in ("final", "any") or all(
        run.identity.get(name) == again.identity[name]
        for name in ("success_rule", "success_rule_digest")
    )
    if changed := _departures(was, now, judged=judged):
        click.echo(
            printable(f"Episode {was.index} did not reproduce: {redact('; '.join(changed))}")
        )
    else:
        verdict = (
            f"success {was.success}" if judged else "success not checked, as its rule is a function"
        )
        outcome = now.error or f"{now.steps} steps, reward {now.reward:.6g}, {verdict}"
        click.echo(printable(f"Episode {was.index} reproduced: {outcome}"))
    sides = ("model", "env", "adapter")
    before, after = (
        redact({side: one.identity.get(side) for side in sides} | {"fingerprint": one.fingerprint})
        for one in (run, again)
    )
    causes = [
        f"{name} was {brief(a)} and is now {brief(b)}"
        for name, a, b in differences(before, after, shared_only=True)
    ]
    for cause in ["the run had no seeds"] * bool(
        changed and run.identity["seeds"] is None
    ) + causes:
        click.echo(printable(f"  {cause}"))
    raise click.exceptions.Exit(int(bool(changed)))
