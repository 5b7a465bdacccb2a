"""Finds the env or the model that a word names: a file, a member, a Gymnasium id or a benchmark."""

from __future__ import annotations

import difflib
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import gymnasium

from rlmesh._bench.protocol import Protocol
from rlmesh._bench.referee import Referee, RefereeFactory
from rlmesh._bench.registry import factory_for, named_benchmark, protocol_names
from rlmesh._data.contract import BENCHMARK_KEY
from rlmesh._discovery import import_module, member
from rlmesh._envs.builder import EnvBuilder, is_factory
from rlmesh._envs.env import is_env
from rlmesh._envs.factory import FactoryCore
from rlmesh._models.core import ModelCore, overridden
from rlmesh._models.methods import NAMES
from rlmesh._remote.address import Address
from rlmesh._rlmesh import TargetError
from rlmesh._secrets import redact, remember
from rlmesh._targets.isolated import IsolatedEnv, Python, environment_for
from rlmesh._venvs.requirements import inline_requirements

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


def find(word: str, *kinds: str, python: Python = None) -> tuple[Any, str]:
    """What `word` names, and whether that is an "env" or a "model".

    If it could be an env that needs another interpreter, it is not imported, and is an IsolatedEnv.
    """
    place, _, name = word.rpartition(":") if not word.endswith(".py") else (word, "", "")
    if "env" in kinds and (isolated := _isolated(word, place, python)):
        return isolated, "env"
    if place.endswith(".py"):
        if not name:
            return _search(import_module(place), place, kinds)
    elif "env" in kinds and not (place and all(map(str.isidentifier, name.split(".")))):
        return _registered(word), "env"
    elif not place:
        raise TargetError(f"{word!r} is not a model: write file.py, file.py:name or module:name")
    if isinstance(found := member(word), Protocol):
        found = factory_for(found)
    kind = kind_of(found) or (
        "model" if name in ("model", "policy") and "model" in kinds else kinds[0]
    )
    if kind not in kinds:
        raise TargetError(f"{word} is of kind {kind!r}, where {kinds[0]!r} is wanted")
    return found, kind


def _isolated(word: str, place: str, python: Python) -> IsolatedEnv | None:
    """`place` is the file or the module in `word`, if it has one."""
    file = Path(place).expanduser().resolve() if place.endswith(".py") else None
    if file is not None and not file.is_file():
        return None
    environment = environment_for(inline_requirements(file) if file else None, python)
    if environment is None or (not place and named_benchmark(word)):
        return None  # a benchmark's factory can be loaded here, and knows its requirements
    source = word if file is None else f"{file}{word.removeprefix(place)}"
    return IsolatedEnv(environment=environment, source=source, file=file)


def _registered(word: str) -> Callable[..., Any] | RefereeFactory:
    """A function that makes the env of a Gymnasium id, or else a benchmark's factory."""
    module, _, name = word.rpartition(":")
    if module:
        import_module(module)
    try:
        if not any(spec.name == name for spec in gymnasium.registry.values()):
            gymnasium.spec(name)
    except gymnasium.error.Error as error:
        if benchmark := named_benchmark(word):
            return benchmark
        close = difflib.get_close_matches(word.partition("/")[0], protocol_names(), 1, 0.75)
        raise TargetError(
            f"{word!r} is no benchmark; did you mean {close[0]!r}?"
            if close
            else f"{word!r} is not an address, file.py, module:name, benchmark or Gymnasium id: "
            f"{error} (for an id that a package registers, write package:Id)"
        ) from None
    return partial(gymnasium.make, name)


def as_env(
    found: Any, word: str, keywords: Mapping[str, object], *, any_variant: bool = False
) -> Any:
    """An env object, or a factory that takes `keywords`.

    With `any_variant`, a factory's variants may supply those that are missing.
    """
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
        partly = any_variant and hasattr(factory, "enumerate_variants")
        try:
            (signature.bind_partial if partly else signature.bind)(*unbound, **keywords)
        except TypeError as error:
            shown = f"{word} cannot be built with {redact(keywords)}"
            raise TargetError(f"{shown}: {error}") from None
    return factory


def named_env(env: object, keywords: Mapping[str, object], python: Python = None) -> Any:
    """An EnvBuilder or an IsolatedEnv for a name, a function or a factory.

    An env object or a server is returned as it is.
    """
    remember(keywords)
    word = env if isinstance(env, str) else redact(repr(env))
    is_served = is_address(env) or isinstance(env, list | tuple) or hasattr(env, "address")
    if is_served and keywords:
        raise TargetError("keywords cannot reach a served env; give them to its server")
    if isinstance(env, str) and not is_served:
        env = find(env, "env", python=python)[0]
    if isinstance(env, EnvBuilder) and isinstance(env.factory, RefereeFactory):
        keywords, env = {**env.keywords, **keywords}, env.factory
    if isinstance(env, RefereeFactory):
        keywords = env.checked_keywords(keywords)
    if isolated := isolation_of(env, python):
        return replace(isolated, keywords={**isolated.keywords, **keywords})
    if environment_for(None, python):
        raise TargetError(
            f"python= is for an env that the other interpreter finds by its name, such as a "
            f'benchmark or a file ("env.py"), which {word} is not'
        )
    if is_served:
        return env
    if isinstance(env, EnvBuilder):
        return EnvBuilder(env.factory, {**env.keywords, **keywords}) if keywords else env
    env = as_env(env, word, keywords)
    return env if is_env(env) else EnvBuilder(env, keywords)


def isolation_of(found: object, python: Python) -> IsolatedEnv | None:
    """What `find` has found as an IsolatedEnv, unless it can be built in this process."""
    if not isinstance(found, RefereeFactory):
        return found if isinstance(found, IsolatedEnv) else None
    environment = environment_for(found.protocol.requirements, python)
    return IsolatedEnv(environment=environment, source=found) if environment else None


def looked_up(env: object, python: Python) -> Any:
    """The `env` of a run or a session, once any name has been looked up."""
    return named_env(env, {}, python) if isinstance(env, str) or python is not None else env


def env_here(source: object, keywords: Mapping[str, object], autoreset: str | None = None) -> Any:
    """What an IsolatedEnv stands for. It is called in that env's own interpreter."""
    env = named_env(source, keywords, sys.executable)
    return env if is_env(env) else EnvBuilder.of(env, autoreset)


def benchmark_of(env: object) -> Mapping[str, Any] | None:
    """The official settings of an env that has been looked up, if it is a benchmark's task."""
    if not isinstance(env, EnvBuilder | IsolatedEnv):
        return env.metadata[BENCHMARK_KEY] if isinstance(env, Referee) else None
    factory = env.factory if isinstance(env, EnvBuilder) else env.source
    if not isinstance(factory, RefereeFactory):
        return None
    return factory.benchmark(str(env.keywords["task"]))


def parse_address(word: str) -> str:
    """Return an address in its full form. A malformed one is a TargetError."""
    try:
        return str(Address.parse(word))
    except ValueError as error:
        raise TargetError(str(error)) from None
