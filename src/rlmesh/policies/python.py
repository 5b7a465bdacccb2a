"""Loads a policy from the user's Python code: `file.py`, `file.py:name` or `module:name`."""

from __future__ import annotations

from collections.abc import Mapping

from rlmesh._targets.lookup import find
from rlmesh._targets.models import ModelLike
from rlmesh.policies._loader import as_model


def accepts(word: str) -> bool:
    """Any word is accepted, as this loader is the last resort and its errors say what to write."""
    return True


def load(word: str, keywords: Mapping[str, object]) -> ModelLike:
    # A class is left unbuilt, since only the caller knows where and how often to build it.
    return as_model(find(word, "model")[0], word, keywords, lazily=True)
