"""Loads the model of an openpi server, from a `ws://` or `wss://` address."""

from __future__ import annotations

from collections.abc import Mapping

from rlmesh._api.model import RemoteModel
from rlmesh.policies._loader import refuse_keywords


def accepts(word: str) -> bool:
    return word.lstrip().startswith(("ws://", "wss://"))


def load(word: str, keywords: Mapping[str, object]) -> RemoteModel:
    model = RemoteModel(word)
    refuse_keywords(word, keywords)
    return model
