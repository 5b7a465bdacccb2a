"""`rlmesh run`."""

from __future__ import annotations

from typing import Any

import click

from rlmesh._api.run import run as evaluate
from rlmesh._cli.flags import episode_flags, playing_flags, run_keywords
from rlmesh._cli.playing import play_and_show
from rlmesh._cli.targets import json_object, load_env
from rlmesh._envs.env import is_env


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
    env_kwargs: dict[str, Any],
    model_kwargs: dict[str, Any],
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
      rlmesh run policy.py 127.0.0.1:5555 --seeds 0..99 --json
      rlmesh run policy.py env.py --seeds 0..499 --workers 8 --retries 2 --out runs/first
    """
    keywords = run_keywords(flags)

    def load() -> tuple[Any, dict[str, Any]]:
        target = load_env(env, env_kwargs)
        return target, keywords | {"close_env": is_env(target)}

    words = {"model": model, "model_kwargs": model_kwargs, "env": env, "env_kwargs": env_kwargs}
    play_and_show(evaluate, words, load, as_json=as_json)
