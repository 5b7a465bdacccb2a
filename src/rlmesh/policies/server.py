"""Loads the model of an rlmesh server, from its address."""

from __future__ import annotations

from collections.abc import Mapping

from rlmesh._api.model import RemoteModel
from rlmesh._targets.lookup import is_address, parse_address
from rlmesh.policies._loader import refuse_keywords


def accepts(word: str) -> bool:
    """A URL of an unknown scheme counts too, so that its error says how to write an address."""
    return is_address(word)


def load(word: str, keywords: Mapping[str, object]) -> RemoteModel:
    model = RemoteModel(parse_address(word))
    refuse_keywords(word, keywords)
    return model
