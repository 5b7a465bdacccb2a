"""Checks of the arguments that several parts of rlmesh take, such as seeds and timeouts."""

from __future__ import annotations

import operator
from typing import Any

DEFAULT_REQUEST_TIMEOUT = 300.0
MAX_HORIZON = 1024


def whole_number(name: str, value: Any, least: int) -> int:
    """The argument as an int. Raises ValueError unless it is an integer of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be >= {least}, got {value}")
    return operator.index(value)


def check_horizon(horizon: object) -> int:
    if (steps := whole_number("execution_horizon", horizon, 1)) > MAX_HORIZON:
        raise ValueError(f"execution_horizon must be at most {MAX_HORIZON}, got {steps}")
    return steps


def check_seconds(name: str, seconds: float | None) -> None:
    if seconds is not None and not seconds > 0:  # `not >` also rejects NaN
        raise ValueError(f"{name} must be positive or None, got {seconds!r}")


def as_seed(seed: object) -> int | None:
    """The seed as an int, or None. Raises ValueError unless it fits in 64 bits."""
    if seed is None:
        return None
    if (number := whole_number("a seed", seed, -(2**63))) >= 2**64:
        raise ValueError(f"a seed must be below 2**64, got {number}")
    return number
