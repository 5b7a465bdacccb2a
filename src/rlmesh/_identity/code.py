"""What a function's bytecode does, and what it refers to."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import importlib.util
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from rlmesh._identity.tree import text_digest
from rlmesh._origin import is_users_file


@dataclass(frozen=True, slots=True)
class Code:
    """A summary of one function's bytecode, with that of the functions defined inside it."""

    digest: str
    """A digest that leaves out comments, layout and the name of the file."""
    globals: frozenset[str]
    """The global names that it reads."""
    names: frozenset[str]
    """Those, and the names of the attributes that it uses."""
    texts: frozenset[str]
    """Its string constants, any of which may name a file."""
    imports: frozenset[tuple[int, str]]
    """The modules that it may import as it runs, each with its number of leading dots."""


def _constant(value: object) -> str:
    """A constant of some bytecode, as text that is the same in any process."""
    if isinstance(value, types.CodeType):
        return read_code(value).digest
    if isinstance(value, frozenset):  # whose order depends on the process
        return repr(sorted(map(_constant, value)))
    return repr([*map(_constant, value)] if isinstance(value, tuple) else value)


@functools.lru_cache(maxsize=4096)
def read_code(code: types.CodeType) -> Code:
    inner = [read_code(one) for one in code.co_consts if isinstance(one, types.CodeType)]
    steps = [one for one in dis.get_instructions(code) if one.opname not in ("EXTENDED_ARG", "NOP")]
    imports = set()
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            names = [step.argval, *(f"{step.argval}.{name}" for name in members.argval or ())]
            imports |= {(level.argval, name.strip(".")) for name in names}
    parts = code.co_code, code.co_names, code.co_varnames, _constant(code.co_consts)
    read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return Code(
        digest=text_digest(repr(parts)),
        globals=frozenset(read).union(*(one.globals for one in inner)),
        names=frozenset(code.co_names).union(*(one.names for one in inner)),
        texts=frozenset(x for x in code.co_consts if isinstance(x, str)).union(
            *(one.texts for one in inner)
        ),
        imports=frozenset(imports).union(*(one.imports for one in inner)),
    )


def absolute_name(level: int, name: str, package: str | None) -> str:
    """The full name of a module that is imported with `level` leading dots from `package`."""
    with contextlib.suppress(ImportError):
        return importlib.util.resolve_name("." * level + name, package)
    return name


def users_file_of(module: str) -> Path | None:
    """The module's source file, if the user wrote it. It is found without importing anything."""
    places, origin, parts = None, None, module.split(".")
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        spec = getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(
            name, places
        )
        if spec is None or (depth < len(parts) and not spec.submodule_search_locations):
            return None
        places, origin = spec.submodule_search_locations, spec.origin
    return Path(origin) if origin and origin.endswith(".py") and is_users_file(origin) else None


def imported_files(module: str, seen: set[str]) -> Iterator[tuple[str, str]]:
    """A digest of each of the user's files that importing `module` would run, by module name.

    This is for imports inside functions, which may not have happened yet.
    """
    unseen = [module]
    while unseen:
        name = unseen.pop()
        if not name or name in seen:
            continue
        seen.add(name)
        unseen.append(name.rpartition(".")[0])
        if (file := users_file_of(name)) is None:
            continue
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            syntax = ast.parse(file.read_bytes())
            yield name, text_digest(ast.dump(syntax))
            package = name if file.name == "__init__.py" else name.rpartition(".")[0]
            for node in ast.walk(syntax):
                if isinstance(node, ast.Import):
                    unseen += (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    home = absolute_name(node.level, node.module or "", package)
                    unseen += (home, *(f"{home}.{alias.name}" for alias in node.names))
