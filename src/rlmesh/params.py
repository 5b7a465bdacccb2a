"""Declared parameters of an env factory's `make` or a model's `load`, and their validation."""

from __future__ import annotations

import inspect
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rlmesh._secrets import redact, remember

__all__ = [
    "MissingParamError",
    "Param",
    "ParamError",
    "ParamSpec",
    "UnknownParamError",
    "Variant",
    "Vector",
]

_SCALARS = {kind.__name__: kind for kind in (int, float, str, bool)}
_UNIT_TOLERANCE = 1e-2  # people type 0.707


class ParamError(ValueError):
    """A parameter has a value that its declaration does not allow."""


class UnknownParamError(ParamError):
    """A parameter was given that is neither declared nor in the signature."""


class MissingParamError(ParamError):
    """A parameter with no default was not given."""


@dataclass(frozen=True, slots=True)
class Vector:
    """The type of a parameter that is `dim` floats; with `unit`, of length 1."""

    dim: int
    unit: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.dim, bool) or not isinstance(self.dim, int) or self.dim < 1:
            raise ValueError(f"a Vector's dim must be a positive integer, got {self.dim!r}")


@dataclass(frozen=True, slots=True)
class Param:
    """One keyword. Its default is the one in the signature; with none there, it is required."""

    name: str
    type: type | str | Vector = "str"
    choices: Sequence[Any] | None = None
    description: str = ""
    group: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.type, Vector) or self.type_name in (*_SCALARS, "enum")):
            raise ValueError(
                f'Param {self.name!r}: type must be int, float, str, bool, "enum" or a Vector, '
                f"got {self.type!r}"
            )
        if self.choices is not None:
            object.__setattr__(self, "choices", tuple(self.choices))
        if self.type == "enum" and not self.choices:
            raise ValueError(f'Param {self.name!r}: type "enum" needs choices')

    @property
    def type_name(self) -> str:
        """The name of its type, such as "float" or "vec3"."""
        if isinstance(self.type, Vector):
            return f"vec{self.type.dim}"
        return str(getattr(self.type, "__name__", self.type))

    def check(self, value: object) -> Any:
        """The value in its declared type. Raises ParamError if it is not allowed."""
        if isinstance(self.type, Vector):
            value = _vector(self.name, self.type, value)
        elif self.type != "enum":
            value = _scalar(self.name, self.type_name, value)
        if self.choices is None:
            return value
        for choice in self.choices:
            listed = tuple(choice) if isinstance(self.type, Vector) else choice
            if listed == value and isinstance(choice, bool) == isinstance(value, bool):
                return listed if self.type == "enum" else value
        raise ParamError(
            f"{self.name} must be one of the choices {self.choices}, got {_shown(self.name, value)}"
        )


@dataclass(frozen=True, slots=True, init=False)
class ParamSpec:
    """The declared parameters of a `make` or a `load`.

    With `extra="passthrough"`, other keys go to the function's `**kwargs` unchecked.
    """

    params: tuple[Param, ...]
    extra: Literal["forbid", "passthrough"]

    def __init__(self, *params: Param, extra: Literal["forbid", "passthrough"] = "forbid") -> None:
        names = [param.name for param in params]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"duplicate parameter names: {repeated}")
        if extra not in ("forbid", "passthrough"):
            raise ValueError(f'extra must be "forbid" or "passthrough", got {extra!r}')
        object.__setattr__(self, "params", params)
        object.__setattr__(self, "extra", extra)


@dataclass(frozen=True, slots=True, init=False)
class Variant:
    """One named setting of a factory's parameters, such as a task of a suite."""

    id: str
    params: dict[str, Any]
    metadata: dict[str, Any]

    def __init__(self, id: str, params: Mapping[str, Any], /, **metadata: Any) -> None:
        if not isinstance(id, str) or not id:
            raise ValueError(f"a Variant's id must be a non-empty string, got {id!r}")
        for name, value in (("id", id), ("params", dict(params)), ("metadata", metadata)):
            object.__setattr__(self, name, value)


def variants_of(obj: Any) -> list[Variant]:
    """A factory's variants, having checked that each has an id of its own."""
    by_id: dict[str, Variant] = {}
    for variant in obj.enumerate_variants():
        if not isinstance(variant, Variant):
            raise TypeError(f"enumerate_variants() must give Variants, got {variant!r}")
        if variant.id in by_id:
            raise ValueError(f"enumerate_variants() gives the duplicate id {variant.id!r}")
        by_id[variant.id] = variant
    return list(by_id.values())


def _shown(name: str, value: object) -> str:
    """A parameter's value for a message, without any secret."""
    return redact(repr(redact({name: value})[name]))


def _scalar(name: str, kind: str, value: Any) -> Any:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    finite = is_number and (isinstance(value, numbers.Integral) or math.isfinite(value))
    if kind in ("str", "bool") and isinstance(value, _SCALARS[kind]):
        return value
    if finite and (kind == "float" or (kind == "int" and value == int(value))):
        return _SCALARS[kind](value)
    raise ParamError(
        f"{name} must be {'a finite float' if kind == 'float' else kind}, got {_shown(name, value)}"
    )


def _vector(name: str, vector: Vector, value: object) -> tuple[float, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple) or len(value) != vector.dim:
        raise ParamError(
            f"{name} must be a vector of {vector.dim} numbers, got {_shown(name, value)}"
        )
    items = tuple(_scalar(f"{name}[{i}]", "float", item) for i, item in enumerate(value))
    if vector.unit and abs(math.hypot(*items) - 1) > _UNIT_TOLERANCE:
        raise ParamError(f"{name} must be a unit vector, but its norm is {math.hypot(*items):g}")
    return items


def keywords_of(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """The parameters of a function that can be passed by name."""
    return {
        name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and name != "self"
    }


def annotated_type(parameter: inspect.Parameter) -> str | None:
    """The name of a parameter's annotation, if that is a scalar type, or one or None."""
    annotation = parameter.annotation
    name = annotation.__name__ if type(annotation) is type else str(annotation)
    name = re.sub(r"^(typing\.)?Optional\[(\w+)\]$", r"\2", name).removesuffix(" | None")
    return name if name in _SCALARS else None


def missing_keywords(
    spec: ParamSpec | None, function: Callable[..., object], given: Mapping[str, object]
) -> list[str]:
    """The parameters, declared or in the signature, that have no default and are not `given`."""
    keywords = keywords_of(function)
    optional = {name for name, p in keywords.items() if p.default is not p.empty}
    names = dict.fromkeys([*(param.name for param in (spec.params if spec else ())), *keywords])
    return [name for name in names if name not in given and name not in optional]


def validate(
    spec: ParamSpec | None, function: Callable[..., object], given: Mapping[str, object]
) -> dict[str, Any]:
    """Check the `given` keywords against the spec and the signature, and give them converted.

    With no spec they pass as they are. Either way, any secrets among them are remembered.
    """
    remember(given)
    if spec is None:
        return dict(given)
    keywords, declared = keywords_of(function), {param.name: param for param in spec.params}
    known = [*declared, *(name for name in keywords if name not in declared)]
    kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
    if inspect.Parameter.VAR_KEYWORD not in kinds and (stray := declared.keys() - keywords.keys()):
        raise ParamError(f"params declares {sorted(stray)}, which {function.__name__}() lacks")
    passes_on = spec.extra == "passthrough" and inspect.Parameter.VAR_KEYWORD in kinds
    if not passes_on and (unknown := [name for name in given if name not in known]):
        raise UnknownParamError(f"unknown parameters {unknown}; the known ones are {known}")
    defaults = {name: p.default for name, p in keywords.items() if p.default is not p.empty}
    if missing := missing_keywords(spec, function, given):
        raise MissingParamError(f"missing required parameters {missing}")
    checked = dict(given)
    for name, value in given.items():
        optional = name in keywords and re.search("None|Optional", str(keywords[name].annotation))
        if value is None and (optional or defaults.get(name, ...) is None):
            continue
        if name in declared:
            checked[name] = declared[name].check(value)
        elif name in keywords and (kind := annotated_type(keywords[name])):
            checked[name] = _scalar(name, kind, value)
    return checked
