"""Which objects are a model's or an env's content, and which parts of each are to be read."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import enum
import io
import os
import pkgutil
import random
import re
import tempfile
import time
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rlmesh._identity.code import users_file_of
from rlmesh._identity.tree import Parameters
from rlmesh._origin import own_classes, package_of, qualified_name

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_PROCESS_STATE_PACKAGES = {
    *("_abc", "_asyncio", "_contextvars", "_queue", "_thread", "asyncio", "concurrent", "logging"),
    *("multiprocessing", "queue", "tempfile", "threading", "tqdm", "typing", "uuid"),
}
_PROCESS_STATE_TYPES = (
    *(random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator),
    *(np.random.SeedSequence, io.IOBase, weakref.ref, types.GeneratorType, type(os.environ)),
)
_PROCESS_STATE_NAMES = {"torch:device", "torch._C:Generator", "jaxlib._jax:Device"}
_SIMULATOR_PACKAGES = {
    "OpenGL",
    "dm_control",
    "glfw",
    "mujoco",
    "pybullet",
    "pygame",
    "robosuite",
    "sapien",
}
_RECORDED_ARGUMENTS = ("_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs")
_INNER_ENVS: tuple[str, ...] = ("env", "envs", "venv", "env_fns")
# Our objects that users hand their own code and data to. The rest hold only connections and state.
_HOLDER_MODULES = re.compile(r"rlmesh\.([a-z]|_api\.|_models\.core|_envs\.(builder|factory))")
_TIMER_NAME = re.compile(r"start|t0|time|began|clock|stamp|since", re.IGNORECASE)
_YEAR = 365 * 86400


@dataclasses.dataclass(frozen=True, slots=True)
class SoftValue:
    """A value that may differ for an innocent reason, so that replaying an episode must decide."""

    value: object


def is_clock_reading(number: float) -> bool:
    """Whether it could be a time in seconds or nanoseconds, within a year of now."""
    seconds = number if isinstance(number, float) else number // 10**9
    return abs(seconds) < 1e10 and abs(seconds - time.time()) < _YEAR


def is_about_this_process(name: str, value: object) -> bool:
    """Whether a value of this name is this process's id, or a reading of its monotonic clock."""
    if type(value) is int:
        return "pid" in name.lower() and value == os.getpid()
    if not (isinstance(value, float) and _TIMER_NAME.search(name)):
        return False
    now = time.monotonic()
    return max(now - 86400, 10) < value <= now and value != round(value, 5)


def is_made_for_this_run(text: str) -> bool:
    """Whether it is a temporary path, or a name with today's date in it."""
    dated = "20" in text and re.search(time.strftime("%Y.?%m.?%d"), text)
    return bool(dated) or text.startswith(tempfile.gettempdir() + os.sep)


def is_physics_model(value: object) -> bool:
    """Whether it is a MuJoCo model, in which people edit masses, friction and gravity."""
    return type(value).__name__ == "MjModel" and package_of(value) == "mujoco"


def is_process_state(value: object) -> bool:
    """Whether it differs from one process to the next, without making the model another.

    Locks, files, loggers, random generators and devices are such.
    """
    if isinstance(value, datetime.datetime):
        return is_clock_reading(value.timestamp())
    if isinstance(value, _PROCESS_STATE_TYPES) or package_of(value) in _PROCESS_STATE_PACKAGES:
        return True
    return qualified_name(type(value)) in _PROCESS_STATE_NAMES


def is_settings_object(value: object) -> bool:
    """Whether it is a plain bundle of settings: a dataclass, a Namespace or a Config."""
    named = type(value).__name__.endswith(("Namespace", "Config"))
    return not isinstance(value, type) and (named or dataclasses.is_dataclass(value))


def looks_like_env(value: object) -> bool:
    """Whether an object that was met inside a model or an env is itself an env.

    This asks for more than `reset` and `step`, which schedulers and policies may have too.
    """
    return all(hasattr(type(value), name) for name in ("reset", "step")) and (
        isinstance(value, gymnasium.Env | gymnasium.vector.VectorEnv)
        or hasattr(value, "action_space")
    )


def simulator_packages(env: object) -> set[str]:
    """The packages whose objects inside this env may name devices and scratch files."""
    installed = set(type(env).__mro__) - {*own_classes(type(env))}
    homes = {kind.__module__.partition(".")[0] for kind in installed}
    return _SIMULATOR_PACKAGES | homes - {"builtins", "torch"}


def entry_point(spec: EnvSpec) -> object:
    """What builds a registered env. An installed simulator is not imported for this."""
    entry = spec.entry_point
    if isinstance(entry, str) and users_file_of(entry.partition(":")[0]):
        return pkgutil.resolve_name(entry)
    return None if isinstance(entry, str) else entry


def attributes(instance: object) -> dict[str, Any]:
    """An object's own attributes, whether they are in its `__dict__` or in slots."""
    found = dict(members) if isinstance(members := getattr(instance, "__dict__", 0), dict) else {}
    for ancestor in type(instance).__mro__:
        for name, slot in vars(ancestor).items() if "__slots__" in vars(ancestor) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # it is not set
                    found[name] = slot.__get__(instance)
    return found


def _is_numeric(value: object) -> bool:
    return isinstance(value, int | float | np.generic | np.ndarray) or is_physics_model(value)


def simulator_parts(members: dict[str, Any]) -> dict[str, Any]:
    """The parts of an installed env that count, given its attributes.

    They are what it was given, the envs inside it and, as soft values, its numbers.
    """
    given = {name: members[name] for name in _RECORDED_ARGUMENTS if name in members}
    if isinstance(spec := members.get("spec"), EnvSpec):
        given |= {"id": spec.id, "kwargs": spec.kwargs}
    inner = {name: members[name] for name in _INNER_ENVS if name in members}
    if "envs" in inner:  # a vector env, whose number of lanes and buffers do not matter
        return {"envs": inner["envs"]}
    numbers = {
        name: SoftValue(value)
        for name, value in members.items()
        if "random" not in name  # a seed that Gymnasium drew from the system
        and not isinstance(value, gymnasium.Space)
        and all(map(_is_numeric, attributes(value).values() or [value]))
    }
    return numbers | {"arguments": Parameters(given), **inner}


def users_objects_in(value: object, seen: set[int]) -> Iterator[object]:
    """What users have put into one of rlmesh's objects, whose own layout may change by release."""
    if type(value) in SCALARS or id(value) in seen or isinstance(value, enum.Enum):
        return
    seen.add(id(value))
    is_definition = isinstance(value, type | types.FunctionType)
    module = str((value if is_definition else type(value)).__module__)
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from users_objects_in(item, seen)
    elif not module.startswith("rlmesh."):
        yield value
    elif not is_definition and _HOLDER_MODULES.match(module):
        for item in attributes(value).values():
            yield from users_objects_in(item, seen)


def compiled_parts(value: Any) -> dict[str, Any] | None:
    """What an object of a compiled class holds, which may be more than its attributes show.

    Returns None for an ordinary object, and raises for one that cannot be read.
    """
    ancestors = [one for one in type(value).__mro__ if one not in (object, types.SimpleNamespace)]
    if any(qualified_name(one) == "torch.jit._script:ScriptModule" for one in ancestors):
        code = [getattr(module, "code", None) for module in value.modules()]
        return {"weights": value.state_dict(), "code": code, "training": value.training}
    if not any(isinstance(vars(x).get("__new__"), types.BuiltinFunctionType) for x in ancestors):
        return None
    if isinstance(reduced := value.__reduce_ex__(4), str):  # what pickling would save of it
        return {"<name>": reduced}
    _, arguments, state, *iterators = list[Any]([*reduced, None])
    members = state if isinstance(state, dict) else {"<state>": state}
    items = [list(iterator) for iterator in iterators[:2] if iterator is not None]
    return {str(name): x for name, x in members.items()} | {"<arguments>": (arguments, *items)}


def constructor_arguments(kind: type) -> tuple[str, ...]:
    """The names of a class's constructor arguments, if the user wrote the class."""
    code = getattr(kind.__init__, "__code__", None) if own_classes(kind) else None  # type: ignore[misc]
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
