"""An env's identity and content, by which a saved run knows it again. See `rlmesh._identity`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium

from rlmesh._envs.builder import EnvBuilder
from rlmesh._envs.env import Env
from rlmesh._envs.foreign import unwrap_env
from rlmesh._envs.rendering import renderer_facts
from rlmesh._identity.provenance import (
    ContentReader,
    Facts,
    Provenance,
    Reporter,
    arguments_of,
    defaults_of,
    plain,
    reporter,
)
from rlmesh._identity.tree import Parameters
from rlmesh._origin import definition_of, is_installed, own_classes, qualified_name, source_file

_IGNORED_WRAPPERS = (gymnasium.wrappers.PassiveEnvChecker, gymnasium.wrappers.OrderEnforcing)
# Gymnasium's and EnvPool's settings for how envs are run, which leave each episode as it is.
_HOW_IT_RUNS = (
    *("num_envs", "vectorization_mode", "batch_size", "num_threads", "thread_affinity_offset"),
    "base_path",
)


def _without(facts: Mapping[str, Any], names: Sequence[str]) -> Facts:
    return {name: value for name, value in facts.items() if name not in names}


def _arguments(layer: object) -> Facts:
    """What a wrapper or an env was built with.

    An installed simulator's own attributes may name a device or a scratch file, so only the
    arguments that Gymnasium has recorded count for it.
    """
    file = source_file(layer)
    # These two attributes hold the env inside, and often the latest episode's seed.
    given = {} if file and is_installed(file) else _without(arguments_of(layer), ("env", "seed"))
    for recorded in ("_saved_kwargs", "_ezpickle_kwargs"):  # as Gymnasium's classes keep them
        given |= getattr(layer, "__dict__", {}).get(recorded) or {}
    return given


def _config(core: object) -> object:
    """What a native simulator shows of its settings. The user's own class is read as content."""
    for name in () if own_classes(type(core)) else ("config", "cfg"):
        config = getattr(core, name, None)
        config = config._asdict() if hasattr(config, "_asdict") else config  # type: ignore[union-attr]
        if isinstance(config, Mapping):
            return plain(_without(config, _HOW_IT_RUNS))
        if dataclasses.is_dataclass(config):
            return plain(config)
    return None


def _with_renderer(found: Provenance) -> Provenance:
    if (renderer := renderer_facts()) is None:
        return found
    return Provenance(found.identity, found.fingerprint | {"renderer": renderer})


def env_reporter(env: Env, builder: EnvBuilder | None) -> Reporter:
    """A function that gives the env's provenance: its names, wrappers, parameters and software."""
    source, wrappers = env.source, dict[str, Any]()
    while isinstance(source, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        if not isinstance(source, _IGNORED_WRAPPERS):
            wrappers[f"{len(wrappers) + 1} {type(source).__name__}"] = plain(_arguments(source))
        source = source.env
    if isinstance(source, gymnasium.vector.SyncVectorEnv):
        source = source.envs[0]
    spec = getattr(env.source, "spec", None) or getattr(source, "spec", None)
    core = unwrap_env(source)
    parameters = _arguments(core) | _without(getattr(spec, "kwargs", None) or {}, _HOW_IT_RUNS[:2])
    if limit := getattr(spec, "max_episode_steps", None):
        parameters["max_episode_steps"] = limit
    identity: Facts = {"id": env.contract.id, "name": qualified_name(core), "wrappers": wrappers}
    if builder is not None and definition_of(builder.maker) is not gymnasium.make:
        identity["factory"] = qualified_name(builder.maker)
        parameters = defaults_of(builder.factory.make) | parameters | arguments_of(builder.maker)
        parameters |= builder.keywords
    identity["parameters"] = plain(parameters)
    if config := _config(core):
        identity["config"] = config
    home = builder.home if builder else source_file(core)
    report = reporter(identity, home, pin_git=not (builder and builder.is_on_worker))
    return (lambda: _with_renderer(report())) if env.renders else report


def builder_reader(builder: EnvBuilder) -> ContentReader:
    """A reader of the content of envs that are built from a factory.

    What builds an env is the same wherever it is built, so that is its content.
    """
    given = Parameters(defaults_of(builder.factory.make) | dict(builder.keywords))
    return ContentReader(lambda: {"factory": builder.maker, "parameters": given})


def objects_reader(envs: Sequence[object]) -> ContentReader:
    """A reader of the content of envs that the user has built."""
    return ContentReader(lambda: {"object": envs[0]} if len(envs) == 1 else {"envs": envs})
