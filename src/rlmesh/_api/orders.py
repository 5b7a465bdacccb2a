"""Packs a factory or a model for a worker, with what it needs of this process."""

from __future__ import annotations

import contextlib
import secrets
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium

from rlmesh._api.hosting import Order
from rlmesh._api.recipe import Recipe
from rlmesh._provenance import definition_of, is_installed


def _own_modules(*, importable_too: bool) -> Iterator[ModuleType]:
    """The user's, whose code must travel by value: all, or those that no import would find."""
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")
        top_level = "." not in name and name not in ("rlmesh", "__main__", "__mp_main__")
        if top_level and isinstance(file, str) and file.endswith(".py") and not is_installed(file):
            found = PathFinder.find_spec(name)
            lone = not file.endswith("__init__.py")
            if (found and importable_too) or (lone and not (found and found.origin == file)):
                yield module


@contextlib.contextmanager
def _by_value(modules: Iterable[ModuleType]) -> Iterator[None]:
    with contextlib.ExitStack() as undoing:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undoing.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _registrations() -> Iterator[bytes]:
    for spec in gymnasium.registry.copy().values():
        with contextlib.suppress(Exception):  # it matters only if the factory asks for it
            yield cloudpickle.dumps(spec)


def _settings_of(thing: Any) -> list[tuple[Any, str, Any]]:
    """The plain values on a factory's class and module, which the script may have changed."""
    maker = definition_of(thing.maker) if isinstance(thing, Recipe) else None
    module = sys.modules.get(getattr(maker, "__module__", ""))
    file, by_value = getattr(module, "__file__", None), cloudpickle.list_registry_pickle_by_value()
    if (
        module is None
        or not file
        or is_installed(file)
        or module.__name__.partition(".")[0] in {"__main__", "rlmesh", *by_value}
    ):
        return []
    return [
        (owner, name, value)
        for owner in (module, maker)
        for name, value in vars(owner).items()
        if not name.startswith("__") and type(value) in (bool, int, float, str, type(None))
    ]


def orders_for(things: Sequence[Any], shares_files: bool) -> list[Order]:
    """All with one fresh token."""
    with _by_value(_own_modules(importable_too=not shares_files)):
        try:
            pickles = [cloudpickle.dumps((thing, _settings_of(thing))) for thing in things]
        except Exception as error:
            raise TypeError(
                f"a worker is sent its factory or model by pickling, which failed: {error}. Open "
                "files, locks and simulators inside make() or load(), not outside"
            ) from error
        shared = list(_registrations())
    token = secrets.token_urlsafe(32)
    return [Order(thing=one, registrations=shared, argv=sys.argv, token=token) for one in pickles]
