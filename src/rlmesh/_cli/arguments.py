"""Turns words on the command line into keywords, seeds, envs and folders."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path

import click

from rlmesh._secrets import remember
from rlmesh._targets.envs import EnvLike
from rlmesh._targets.isolated import Python
from rlmesh._targets.lookup import is_address, named_env, parse_address

RUN_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_SEED_OR_RANGE = re.compile(r"(-?[0-9]+)(?:\.\.(-?[0-9]+))?")
_MAX_SEEDS = 10_000_000


def json_object(
    context: click.Context, option: click.Parameter, text: str | None
) -> dict[str, object]:
    """Parse an option's JSON keywords, and note any secrets among them for redaction."""
    try:
        parsed = json.loads(text) if text and text.strip() else {}
    except ValueError as error:
        raise click.BadParameter(f"not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise click.BadParameter('it must be a JSON object, such as {"task": "reach"}')
    remember(parsed)
    return parsed


python_option = click.option(
    "--python",
    metavar="PATH",
    help="An existing interpreter, or its environment's folder, in which to build the env.",
)


def servers_or_name(word: str) -> str | list[str]:
    """The address or the several addresses in `word`, in full. Any other word stays as it is."""
    if not all(map(is_address, parts := word.split(","))):
        return word
    addresses = [parse_address(part) for part in parts]
    return addresses if len(parts) > 1 else addresses[0]


def load_env(word: str, keywords: Mapping[str, object], python: Python = None) -> EnvLike:
    """Find the env that `word` names: an address, a list of them, an env, or what builds one."""
    env: EnvLike = named_env(servers_or_name(word), keywords, python)
    return env


def parse_seeds(text: str) -> list[int]:
    """Parse seeds as people type them: `7`, `1, 2, 3` or `0..99`, which includes both ends."""
    seeds: list[int] = []
    text = re.sub(r"\s*\.\.\s*", "..", text).strip("\ufeff[], \t\r\n\xa0")
    for part in re.split(r"[,\s]+", text):
        found = _SEED_OR_RANGE.fullmatch(part)
        if not found or (last := int(found[2] or found[1])) < (first := int(found[1])):
            raise ValueError(f"{part!r} is no seed or range; write 7, 1,2,3 or 0..99")
        if len(seeds) + last - first >= _MAX_SEEDS:
            raise ValueError(f"there may be at most {_MAX_SEEDS:,} seeds")
        seeds += range(first, last + 1)
    return seeds
