"""An env's wrappers, and which library each of them comes from."""

from __future__ import annotations

from typing import Any

import gymnasium


def core_of(env: Any) -> Any:
    """The env inside any wrappers."""
    return getattr(env, "unwrapped", env)


def layers_of(env: Any) -> list[Any]:
    """The env and what it wraps, outermost first. Other wrappers than Gymnasium's are skipped."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        layers.append(layers[-1].env)
    return layers if (core := core_of(layers[-1])) is layers[-1] else [*layers, core]


def comes_from(env: Any, module: str) -> bool:
    """Whether its class, or an ancestor of that, is defined in this module or package."""
    return any(f"{kind.__module__}.".startswith(f"{module}.") for kind in type(env).__mro__)
