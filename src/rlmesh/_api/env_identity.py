"""What an env is, for a saved run to know it again."""

from __future__ import annotations

from typing import Any

import gymnasium

from rlmesh._api.recipe import Recipe
from rlmesh._env import Env, core_of
from rlmesh._provenance import (
    Facts,
    Reporter,
    arguments_of,
    defaults_of,
    definition_of,
    is_installed,
    plain,
    qualified_name,
    reporter,
    source_file,
)
from rlmesh._run.attached import Attached

_prepared = Attached(lambda name: list[bool]())


_UNSEEN_WRAPPERS = (gymnasium.wrappers.PassiveEnvChecker, gymnasium.wrappers.OrderEnforcing)
_NOT_PARAMETERS = ("env", "seed", "num_envs", "vectorization_mode")


def _arguments(layer: Any) -> Facts:
    """Of a wrapper or an env. A simulator's own attributes may name a device or a scratch file."""
    file = source_file(layer)
    given = {} if file and is_installed(file) else arguments_of(layer)
    for recorded in ("_saved_kwargs", "_ezpickle_kwargs"):  # as Gymnasium's classes keep them
        given |= getattr(layer, "__dict__", {}).get(recorded) or {}
    return given


def _plain(parameters: Facts) -> Any:
    return plain({name: x for name, x in parameters.items() if name not in _NOT_PARAMETERS})


def env_reporter(env: Env, recipe: Recipe | None) -> Reporter:
    source, wrappers = env.source, dict[str, Any]()
    while isinstance(source, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        if not isinstance(source, _UNSEEN_WRAPPERS):
            wrappers[f"{len(wrappers) + 1} {type(source).__name__}"] = _plain(_arguments(source))
        source = source.env
    if isinstance(source, gymnasium.vector.SyncVectorEnv):
        source = source.envs[0]
    spec = getattr(env.source, "spec", None) or getattr(source, "spec", None)
    core = core_of(source)
    parameters = _arguments(core) | dict(getattr(spec, "kwargs", None) or {})
    if limit := getattr(spec, "max_episode_steps", None):
        parameters["max_episode_steps"] = limit
    identity = {"id": env.contract.id, "name": qualified_name(core), "wrappers": wrappers}
    if recipe is not None and definition_of(recipe.maker) is not gymnasium.make:
        identity["factory"] = qualified_name(recipe.maker)
        parameters = defaults_of(recipe.factory.make) | parameters | arguments_of(recipe.maker)
        parameters |= recipe.keywords
    identity["parameters"] = _plain(parameters)
    home = recipe.home if recipe else source_file(core)
    return reporter(identity, home, pin_git=not (recipe and recipe.is_placed))
