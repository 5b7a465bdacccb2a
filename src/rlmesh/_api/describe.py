"""A factory or a model as JSON: its parameters, variants, spaces, tags or spec."""

from __future__ import annotations

import datetime
import json
import pkgutil
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from rlmesh._data.contract import EDITIONS, current_workflow_edition, space_to_dict
from rlmesh._data.json_data import as_json_data
from rlmesh._envs.builder import EnvBuilder, is_factory
from rlmesh._models.core import ModelCore, methods_of, overridden
from rlmesh._models.methods import NAMES
from rlmesh._secrets import redact
from rlmesh._version import runtime_versions
from rlmesh.adapters import ENV_METADATA_KEY, ModelSpec
from rlmesh.params import (
    Param,
    ParamSpec,
    Vector,
    annotated_type,
    keywords_of,
    validate,
    variants_of,
)

DESCRIBE_SCHEMA_VERSION = 1


def describe(
    obj: object, *, kind: str | None = None, generated_at: str | None = None
) -> dict[str, Any]:
    """Describe a class, an instance, "module:attr", or a callable (which needs `kind`).

    One env is built and closed, to learn its spaces. A model is not loaded.
    """
    entrypoint = obj if isinstance(obj, str) else None
    obj = pkgutil.resolve_name(entrypoint) if entrypoint else obj
    kind = _kind_of(obj, kind)
    function: Any = getattr(obj, "make" if kind == "env" else "load", obj)
    params = spec if isinstance(spec := getattr(obj, "params", None), ParamSpec) else None
    named: Any = obj if hasattr(obj, "__qualname__") else type(obj)
    description: dict[str, Any] = {"schema_version": DESCRIBE_SCHEMA_VERSION, "kind": kind}
    if generated_at is not None:
        datetime.datetime.fromisoformat(generated_at.replace("Z", "+00:00"))
        description["generated_at"] = generated_at
    qualname = f"{named.__module__}:{named.__qualname__}"
    description["target"] = {"entrypoint": entrypoint, "qualname": qualname}
    description["params"] = _params(params, function)
    if variants := _variants(obj, params, function):
        description["variants"] = variants
    description |= _env(obj, function, variants) if kind == "env" else _model(obj)
    description["runtime"] = runtime_versions() | {
        "preferred_workflow_edition": current_workflow_edition(),
        "supported_workflow_editions": list(EDITIONS),
    }
    return dict(as_json_data(description))  # so that it agrees with `describe_json`


def describe_json(obj: object, *, kind: str | None = None, generated_at: str | None = None) -> str:
    """`describe`, as JSON text."""
    return json.dumps(describe(obj, kind=kind, generated_at=generated_at))


def _kind_of(obj: object, declared: str | None) -> str:
    if declared not in (None, "env", "model"):
        raise ValueError(f'kind must be "env" or "model", got {declared!r}')
    is_model = any(callable(getattr(obj, name, None)) for name in NAMES)
    found = "env" if is_factory(obj) else "model" if is_model else None
    if found and declared and found != declared:
        raise ValueError(f"kind={declared!r} was given, but {obj!r} is of kind {found!r}")
    if not found and not (declared and callable(obj)):
        raise TypeError(
            f'{obj!r} is no EnvFactory or Model; a callable needs kind="env" or "model"'
        )
    return found or declared or ""


def _params(spec: ParamSpec | None, function: Callable[..., Any]) -> dict[str, Any]:
    keywords = keywords_of(function) if callable(function) else {}
    defaults = redact({name: p.default for name, p in keywords.items() if p.default is not p.empty})

    def entry(param: Param) -> dict[str, Any]:
        extras = {"choices": param.choices, "description": param.description, "group": param.group}
        described = {name: value for name, value in extras.items() if value}
        if isinstance(param.type, Vector):
            described |= {"dim": param.type.dim, "unit": param.type.unit}  # type: ignore[dict-item]
        return {
            "name": param.name,
            "type": param.type_name,
            "required": param.name not in defaults,
            "default": defaults.get(param.name),
            **described,
        }

    declared = {param.name for param in spec.params} if spec else set()
    return {
        "param_spec": spec and {"extra": spec.extra, "params": [entry(p) for p in spec.params]},
        "signature_tier": [
            entry(Param(name, annotated_type(parameter) or "str"))
            for name, parameter in keywords.items()
            if name not in declared
        ],
    }


def _variants(obj: Any, spec: ParamSpec | None, function: Callable[..., Any]) -> dict[str, Any]:
    variants: dict[str, Any] = {}
    if hasattr(obj, "enumerate_variants"):
        variants["catalog"] = [
            {
                "id": one.id,
                "params": redact(validate(spec, function, one.params)),
                "metadata": one.metadata,
            }
            for one in variants_of(EnvBuilder(obj).instance if is_factory(obj) else obj)
        ]
    if hasattr(obj, "enumerate_params"):
        variants["variations"] = {name: list(v) for name, v in obj.enumerate_params().items()}
    return variants


def _env(obj: Any, make: Callable[..., Any], variants: dict[str, Any]) -> dict[str, Any]:
    # A required parameter takes the first value on offer.
    declared = getattr(getattr(obj, "params", None), "params", ())
    offers = {param.name: param.choices[0] for param in declared if param.choices}
    offers |= {name: values[0] for name, values in variants.get("variations", {}).items() if values}
    if variants.get("catalog"):
        offers |= variants_of(EnvBuilder(obj).instance)[0].params  # with any secrets
    required = [name for name, p in keywords_of(make).items() if p.default is p.empty]
    factory = obj if is_factory(obj) else SimpleNamespace(make=obj)
    env = EnvBuilder(factory, {name: offers[name] for name in required if name in offers}).build()
    env.destroy()
    return {
        "env_tags": env.contract.metadata.get(ENV_METADATA_KEY),
        "env_spec": {
            "observation_space": space_to_dict(env.contract.observation_space),
            "action_space": space_to_dict(env.contract.action_space),
        },
    }


def _model(obj: object) -> dict[str, Any]:
    spec = getattr(obj, "spec", None)
    corners = [name for name in NAMES if overridden(obj, name)] or ["predict"]
    return {
        "model_spec": spec.to_dict() if isinstance(spec, ModelSpec) else None,
        "corners": sorted(methods_of(obj), key=NAMES.index)
        if isinstance(obj, ModelCore)
        else corners,
    }
