"""Combines what a shipped benchmark's `make_env` is given into the config of its env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rlmesh._bench.config import refuse_unknown_fields


def chosen_config(
    official: Mapping[str, Any], config: Mapping[str, Any] | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The official config with the given fields replaced. Raises for a field that it lacks."""
    given = {**(config or {}), **overrides}
    refuse_unknown_fields(given, official)
    return {**official, **given}
