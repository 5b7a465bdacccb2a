"""The source files of the user's modules, from which a worker imports them."""

from __future__ import annotations

import contextlib
import importlib.util
import linecache
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

from rlmesh._origin import is_installed
from rlmesh.launchers._shipping.variables import namespace_of

_IMPORT = re.compile(rb"(?:^|[:;])[ \t]*(?:from +(\w+)|import +([\w., ]+))", re.MULTILINE)


class Source(NamedTuple):
    """The file of one module or package, as it is on the run's machine."""

    file: str | None
    """It is None for a namespace package."""
    text: bytes
    folders: list[str] | None
    """Where a package's modules are."""


def imported_sources(modules: Iterable[str]) -> dict[str, Source]:
    """Read the sources of these imported modules, and of the packages above them."""
    sources = {}
    for name in modules:
        while name and name not in sources:
            members = namespace_of(sys.modules.get(name))
            file, folders = members.get("__file__"), members.get("__path__")
            if file and not is_installed(file) and file.endswith(".py"):
                sources[name] = Source(file, Path(file).read_bytes(), folders and list(folders))
            elif folders and not file and not any(map(is_installed, folders)):
                sources[name] = Source(None, b"", list(folders))
            name = name.rpartition(".")[0]
    return sources


def _sources_under(name: str, place: Path) -> Iterator[tuple[str, Source]]:
    if not place.is_dir():
        yield name, Source(str(place), place.read_bytes(), None)
        return
    file = str(init) if (init := place / "__init__.py").is_file() else None
    inner = [
        found
        for one in sorted(place.iterdir())
        if one != init and one.stem.isidentifier() and one.suffix == ("" if one.is_dir() else ".py")
        for found in _sources_under(f"{name}.{one.stem}", one)
    ]
    if file or inner:
        yield name, Source(file, init.read_bytes() if file else b"", [str(place)])
        yield from inner


def importable_sources(
    modules: Iterable[str], find: Callable[[str], ModuleSpec | None] = importlib.util.find_spec
) -> dict[str, Source]:
    """Read every user file that these modules might import, for a worker on another machine."""
    sources, seen = dict[str, Source](), {"", "rlmesh", "__main__", *sys.stdlib_module_names}
    waiting = {name.partition(".")[0] for name in modules}
    while waiting := waiting - seen:
        seen.add(top := waiting.pop())
        with contextlib.suppress(ImportError, ValueError, OSError):
            spec = find(top)
            places = spec and (spec.submodule_search_locations or [spec.origin or ""])
            for place in places or ():
                if is_installed(place) or not (Path(place).is_dir() or place.endswith(".py")):
                    continue
                for name, source in _sources_under(top, Path(place)):
                    sources[name] = source
                    waiting.update(_imports_in(source))
    return sources


def _imports_in(source: Source) -> list[str]:
    """The top-level names that it seems to import."""
    named = b",".join(b"".join(one) for one in _IMPORT.findall(source.text))
    return re.findall(r"(?:^|,) *(\w+)", named.decode())


def sources_beside(module: str, file: Path, root: Path) -> dict[str, Source]:
    """Read a module that need not have been imported, and whatever it might import from `root`."""
    own = Source(str(file), file.read_bytes(), None)
    find = partial(PathFinder.find_spec, path=[str(root)])
    return {module: own} | importable_sources([module, *_imports_in(own)], find)


class SourceFinder:
    """An entry for `sys.meta_path` that imports the `sources`, each within `importing()`."""

    def __init__(
        self, sources: Mapping[str, Source], importing: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.sources, self.importing = sources, importing

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (source := self.sources.get(name)) is None:
            return None
        if source.file is None:
            (spec := ModuleSpec(name, None)).submodule_search_locations = source.folders
            return spec
        loader = _SourceLoader(name, source.file)
        loader.text, loader.importing = source.text, self.importing
        return importlib.util.spec_from_file_location(
            name, source.file, loader=loader, submodule_search_locations=source.folders
        )


class _SourceLoader(SourceFileLoader):
    """Runs the source that was sent, whatever this machine has at its path."""

    text: bytes
    importing: Callable[[], AbstractContextManager[None]]

    def get_code(self, fullname: str) -> CodeType | None:
        with contextlib.suppress(OSError):
            if Path(self.path).read_bytes() == self.text:
                return super().get_code(fullname)  # which may find it compiled already
        lines = importlib.util.decode_source(self.text).splitlines(keepends=True)
        linecache.cache[self.path] = len(self.text), None, lines, self.path  # for tracebacks
        return self.source_to_code(self.text, self.path)

    def exec_module(self, module: ModuleType) -> None:
        with self.importing():
            super().exec_module(module)
