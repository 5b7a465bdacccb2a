"""Turns any value into data that a JSON parser in any language would read."""

from __future__ import annotations

import json
from typing import Any

from rlmesh._data.values import sanitize


def as_json_data(value: object) -> Any:
    """The value as plain data, with text for bytes, and None for NaN and the infinities."""
    text = json.dumps(sanitize(value, ()), default=repr)
    return json.loads(text, parse_constant=lambda name: None)
