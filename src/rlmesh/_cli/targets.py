"""Turns words on the command line into envs, models and keywords."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

import click

from rlmesh._api.model import Model, RemoteModel
from rlmesh._models.core import RANDOM_SAMPLE, ModelBuilder
from rlmesh._remote.address import Address, WebAddress
from rlmesh._secrets import remember
from rlmesh._targets.lookup import find, is_address, named_env


def json_object(
    context: click.Context, option: click.Parameter, text: str | None
) -> dict[str, Any]:
    """The callback of an option that holds keywords."""
    try:
        parsed = json.loads(text) if text and text.strip() else {}
    except ValueError as error:
        raise click.BadParameter(f"not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise click.BadParameter('it must be a JSON object, such as {"task": "reach"}')
    remember(parsed)
    return parsed


def as_model(found: Any, word: str, keywords: dict[str, Any], *, lazily: bool = False) -> Any:
    if lazily and isinstance(found, type):
        return ModelBuilder(found, partial(as_model, found, word, keywords))
    if isinstance(found, type) and issubclass(found, Model):
        return found.from_config(**keywords)
    if keywords:
        raise click.UsageError(f"only a Model subclass takes keywords, and {word} is not one")
    if found is RANDOM_SAMPLE or isinstance(found, Model | RemoteModel):
        return found
    return Model(found)


def parse_address(word: str) -> str:
    try:
        return str(Address.parse(word))
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def load_model(word: str, keywords: dict[str, Any], *, lazily: bool = False) -> Any:
    """Also for `random`, and for an address. `lazily`: it is built elsewhere, or more than once."""
    if is_address(word):
        return as_model(
            RemoteModel(word if WebAddress.parse(word) else parse_address(word)), word, keywords
        )
    found = RANDOM_SAMPLE if word == "random" else find(word, "model")[0]
    return as_model(found, word, keywords, lazily=lazily)


def load_env(word: str, keywords: dict[str, Any]) -> Any:
    """An address, a list of them, an env object, or a Recipe."""
    parts = word.split(",")
    if not all(map(is_address, parts)):
        return named_env(word, keywords)
    addresses = [parse_address(part) for part in parts]
    return named_env(addresses if len(parts) > 1 else addresses[0], keywords)
