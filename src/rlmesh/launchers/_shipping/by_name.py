"""Sends a call to another interpreter, which may have another Python and other packages.

Code cannot travel there by value, as bytecode differs by version. Its functions and classes go by
their names instead, and are imported on arrival.
"""

from __future__ import annotations

import importlib
import io
import pickle
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FunctionType
from typing import Any

from rlmesh._origin import is_users
from rlmesh._rlmesh import TargetError
from rlmesh._venvs.environment import Environment
from rlmesh.launchers._shipping.sources import Source, SourceFinder, sources_beside


class _Pickler(pickle.Pickler):
    """Notes the user's own modules whose functions and classes it names."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)  # which every supported Python reads
        self.files: dict[str, Path] = {}

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type | FunctionType) and is_users(value):
            if value.__module__ == "__main__" or "<" in value.__qualname__:
                raise pickle.PicklingError(f"{value.__qualname__} cannot be imported by its name")
            self.files[value.__module__] = Path(str(sys.modules[value.__module__].__file__))
        return NotImplemented


def _import_root(module: str, file: Path) -> Path:
    """The entry of `sys.path` under which a module's file lies."""
    return file.parents[module.count(".") + (file.name == "__init__.py")]


@dataclass(frozen=True, slots=True, kw_only=True)
class ByName:
    """A function with its arguments, and where to find the user's modules that they refer to."""

    environment: Environment
    pickled: bytes
    files: dict[str, Path]
    """The file of each of those modules, by its name."""
    sources: dict[str, Source] = field(default_factory=dict)
    """Their text and that of their neighbours, for a machine that lacks the files."""

    @classmethod
    def of(cls, call: tuple[object, ...], environment: Environment, file: Path | None) -> ByName:
        """`call` is the function and then its arguments. It will import `file`, if there is one."""
        pickler = _Pickler(buffer := io.BytesIO())
        try:
            pickler.dump(call)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TargetError(
                f"the env runs in another interpreter, and its keywords or functions cannot be "
                f"sent there: {error}. Pass plain data, and define functions at the top of a "
                "module that is not the script"
            ) from None
        named = {} if file is None else {f"_rlmesh_0_{file.stem.replace('.', '_')}": file}
        return cls(environment=environment, pickled=buffer.getvalue(), files=pickler.files | named)

    def with_sources(self) -> ByName:
        sources: dict[str, Source] = {}
        for module, file in self.files.items():
            sources |= sources_beside(module, file, _import_root(module, file))
        return replace(self, sources=sources)

    def load(self) -> Any:
        """Make the call. This is for the other interpreter."""
        roots = {str(_import_root(module, file)) for module, file in self.files.items()}
        sys.path[:0] = sorted(roots - set(sys.path))
        if self.sources:  # last, so that a folder of the user's hides no installed package
            sys.meta_path.append(SourceFinder(self.sources, nullcontext))
            for module in self.files:
                importlib.import_module(module)
        function, *arguments = pickle.loads(self.pickled)
        return function(*arguments)
