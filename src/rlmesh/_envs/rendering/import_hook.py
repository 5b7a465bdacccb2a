"""Runs code around the import of certain modules, without importing them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Around = Callable[[], AbstractContextManager[None]]


class _Loader:
    """Stands in for a module's loader until the module's code is run."""

    def __init__(self, loader: Any, spec: ModuleSpec, around: Around) -> None:
        self._loader, self._spec, self._around = loader, spec, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        with self._around():
            self._loader.exec_module(module)


class ImportHook:
    """Runs each named module's code inside a context manager. Merely finding one does nothing."""

    def __init__(self, around: Mapping[str, Around]) -> None:
        self._around = around

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._around:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, spec, self._around[name])  # type: ignore[assignment]
                return spec
        return None
