"""Loads `random`, the policy that samples the env's action space."""

from __future__ import annotations

from collections.abc import Mapping

from rlmesh._models.core import RANDOM_SAMPLE, Marker
from rlmesh.policies._loader import refuse_keywords


def accepts(word: str) -> bool:
    return word == "random"


def load(word: str, keywords: Mapping[str, object]) -> Marker:
    refuse_keywords(word, keywords)
    return RANDOM_SAMPLE
