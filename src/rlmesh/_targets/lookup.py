"""Finds the env or the model that a word names: a file, a module's member or a Gymnasium id."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import gymnasium

from rlmesh._discovery import import_module, member
from rlmesh._envs.builder import EnvBuilder, is_factory
from rlmesh._envs.env import is_env
from rlmesh._envs.factory import FactoryCore
from rlmesh._models.core import ModelCore, overridden
from rlmesh._models.methods import NAMES
from rlmesh._remote.address import Address
from rlmesh._rlmesh import TargetError
from rlmesh._secrets import redact, remember

_ADDRESS = re.compile(r"\s*(\w+://.*|unix:/.*|(.*:)?[0-9]+)\s*(?s:#.*)?")
_CONVENTIONAL = {"env": ("make_env", "env"), "model": ("model", "policy")}


def is_address(word: object) -> bool:
    return isinstance(word, str) and bool(_ADDRESS.fullmatch(word))


def kind_of(candidate: object) -> str | None:
    """Whether it is an "env" or a "model", or None if it does not look like either."""
    if is_env(candidate) or is_factory(candidate):
        return "env"
    return "model" if any(hasattr(candidate, name) for name in NAMES) else None


def _is_usable_class(value: object, module: ModuleType) -> bool:
    """Whether it is a factory or a model that this module defines, and that can be built."""
    if not isinstance(value, type) or value.__module__ != module.__name__:
        return False
    if issubclass(value, FactoryCore):
        return not inspect.isabstract(value)
    own_init = value.__init__ is not ModelCore.__init__
    return issubclass(value, ModelCore) and (own_init or any(overridden(value, n) for n in NAMES))


def _search(module: ModuleType, word: str, kinds: tuple[str, ...]) -> tuple[Any, str]:
    """The one thing that a bare file offers, and its kind."""
    members = vars(module)
    classes = {
        value.__name__: (value, kind)
        for value in members.values()
        if _is_usable_class(value, module) and (kind := kind_of(value) or "") in kinds
    }
    if len(classes) > 1:
        raise TargetError(f"{word} defines several: {', '.join(classes)}; pick one as {word}:NAME")
    if classes:
        return next(iter(classes.values()))
    names = [(name, kind) for kind in kinds for name in _CONVENTIONAL[kind]]
    for name, kind in names:
        if name in members and not isinstance(members[name], ModuleType):
            return members[name], kind
    own = [name for name, v in members.items() if getattr(v, "__module__", None) == module.__name__]
    bases = " or ".join({"env": "EnvFactory", "model": "Model"}[kind] for kind in kinds)
    raise TargetError(
        f"{word} has no {bases} subclass and none of {', '.join(name for name, _ in names)}; "
        f"it defines {', '.join(own) or 'nothing'}. Pick one as {word}:NAME"
    )


def find(word: str, *kinds: str) -> tuple[Any, str]:
    """What `word` names, and whether that is an "env" or a "model"."""
    place, _, name = word.rpartition(":") if not word.endswith(".py") else (word, "", "")
    if place.endswith(".py"):
        if not name:
            return _search(import_module(place), place, kinds)
    elif "env" in kinds and not (place and all(map(str.isidentifier, name.split(".")))):
        return _registered(word), "env"
    elif not place:
        raise TargetError(f"{word!r} is not a model: write file.py, file.py:name or module:name")
    found = member(word)
    kind = kind_of(found) or (
        "model" if name in ("model", "policy") and "model" in kinds else kinds[0]
    )
    if kind not in kinds:
        raise TargetError(f"{word} is of kind {kind!r}, where {kinds[0]!r} is wanted")
    return found, kind


def _registered(word: str) -> Callable[..., Any]:
    """A function that makes the env of a Gymnasium id, once the id is known to exist."""
    module, _, name = word.rpartition(":")
    if module:
        import_module(module)
    try:
        if not any(spec.name == name for spec in gymnasium.registry.values()):
            gymnasium.spec(name)
    except gymnasium.error.Error as error:
        raise TargetError(
            f"{word!r} is not an address, file.py, module:name or Gymnasium id: {error} "
            "(for an id that a package registers, write package:Id)"
        ) from None
    return partial(gymnasium.make, name)


def as_env(found: Any, word: str, keywords: Mapping[str, object]) -> Any:
    """An env object, or a factory that takes `keywords`."""
    if is_env(found):
        if keywords:
            raise TargetError(f"{word} is an env that is already built, so it takes no keywords")
        return found
    if not (is_factory(found) or callable(found)):
        raise TargetError(f"{word} is no env, EnvFactory or function, but {found!r}")
    factory = found if is_factory(found) else SimpleNamespace(make=found)
    if getattr(factory, "params", None) is None:
        signature = inspect.signature(factory.make)
        is_method = inspect.isfunction(inspect.getattr_static(factory, "make", None))
        unbound = [None] * (isinstance(factory, type) and is_method)
        try:
            signature.bind(*unbound, **keywords)
        except TypeError as error:
            shown = f"{word} cannot be built with {redact(keywords)}"
            raise TargetError(f"{shown}: {error}") from None
    return factory


def named_env(env: object, keywords: Mapping[str, object]) -> Any:
    """An EnvBuilder for a name, a function or a factory. Anything else is returned as it is."""
    remember(keywords)
    word = env if isinstance(env, str) else redact(repr(env))
    if is_address(env) or isinstance(env, list | tuple) or hasattr(env, "address"):
        if keywords:
            raise TargetError("keywords cannot reach a served env; give them to its server")
        return env
    if isinstance(env, EnvBuilder):
        return EnvBuilder(env.factory, {**env.keywords, **keywords}) if keywords else env
    env = as_env(find(env, "env")[0] if isinstance(env, str) else env, word, keywords)
    return env if is_env(env) else EnvBuilder(env, keywords)


def parse_address(word: str) -> str:
    """Return an address in its full form. A malformed one is a TargetError."""
    try:
        return str(Address.parse(word))
    except ValueError as error:
        raise TargetError(str(error)) from None
