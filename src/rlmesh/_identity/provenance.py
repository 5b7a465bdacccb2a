"""Describes a model or an env by its identity, fingerprint and content, and compares such data.

The package's docstring defines the three. An identity must be the same for the same thing in any
process, as a resumed run compares it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import linecache
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from rlmesh._data.values import digest
from rlmesh._identity.digests import WEIGHT_SUFFIXES, TensorDigests
from rlmesh._identity.tree import Content
from rlmesh._origin import definition_of, is_installed, qualified_name, source_file
from rlmesh._rlmesh import ProtocolException
from rlmesh._secrets import redact
from rlmesh._version import runtime_versions

Facts = dict[str, Any]
"""An identity or a fingerprint, or a part of one. It can be written as JSON."""
_MAX_DEPTH, _MAX_ITEMS = 6, 200
_MAX_BRIEF_LENGTH = 100


def source_digest(things: Iterable[object]) -> str | None:
    """A digest of the files, or a notebook's cells, that define these things."""
    files = set(filter(None, map(source_file, things)))
    for file in files:
        linecache.checkcache(file)
    text = "".join(sorted("".join(linecache.getlines(file)) for file in files))
    return hashlib.sha256(text.encode()).hexdigest()[:16] if text else None


def _with_file_stamp(text: str) -> str | Facts:
    """The text, with a size and a time of change if it names a file or a folder of weights."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        path = Path(text).expanduser()
        inside = (
            [one for one in path.iterdir() if one.suffix in WEIGHT_SUFFIXES]
            if text and path.is_dir()
            else [path]
        )
        if found := [one.stat() for one in inside if one.is_file()]:
            size, changed = sum(s.st_size for s in found), max(s.st_mtime_ns for s in found)
            return {"path": text, "size": size, "modified_ns": changed}
    return text


def plain(value: Any, depth: int = 0, *, stamps: bool = True) -> Any:
    """A parameter as JSON. Large ones become digests, and objects the names of their classes.

    With `stamps`, text that names a file on this machine gets that file's size and time.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value).encode(errors="backslashreplace").decode()
        return _with_file_stamp(text) if stamps else text
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int):
        return value if value is None or isinstance(value, bool) else int(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    elif type(value).__name__.endswith("Namespace"):  # argparse's, or a SimpleNamespace
        value = vars(value)
    is_container = isinstance(value, Mapping | list | tuple) and depth < _MAX_DEPTH
    if isinstance(value, np.ndarray) or (is_container and len(value) > _MAX_ITEMS):
        return f"digest {digest(value)}"
    if is_container and isinstance(value, Mapping):
        return {str(key): plain(item, depth + 1, stamps=stamps) for key, item in value.items()}
    if is_container:
        return [plain(item, depth + 1, stamps=stamps) for item in value]
    return str(value) if isinstance(value, Enum) else qualified_name(value)


def arguments_of(thing: object) -> Facts:
    """What an object was built with, as far as it keeps that under its parameters' own names."""
    if isinstance(thing, functools.partial):
        return {str(place): value for place, value in enumerate(thing.args)} | thing.keywords
    build = type(thing).__init__
    if getattr(build, "__module__", "").startswith("rlmesh.") or not hasattr(build, "__code__"):
        return {}
    code, kept = build.__code__, getattr(thing, "__dict__", {})
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    found = {name: kept[key] for name in names for key in (f"_{name}", name) if key in kept}
    return {name: x for name, x in found.items() if not isinstance(x, list)}  # it may be a log


def function_digest(function: object) -> str:
    """A digest of what a function does and closes over, as names like `<lambda>` tell nothing."""

    def parts(code: object) -> object:
        return (
            (code.co_code, code.co_names, [*map(parts, code.co_consts)])
            if inspect.iscode(code)
            else code
        )

    defined = definition_of(function)
    defined = defined.__call__ if inspect.isclass(defined) else defined
    cells = (cell.cell_contents for cell in getattr(defined, "__closure__", None) or ())
    held = [x for x in cells if not isinstance(x, list)], getattr(defined, "__defaults__", None)
    return digest(
        [parts(getattr(defined, "__code__", None)), plain([held, arguments_of(function)])]
    )


def defaults_of(function: Callable[..., object]) -> Facts:
    """The default of each of a function's parameters that has one."""
    with contextlib.suppress(ValueError, TypeError):  # it has no signature
        parameters = inspect.signature(function).parameters.values()
        return {p.name: p.default for p in parameters if p.default is not p.empty}
    return {}


def git_state(file: str | None) -> Facts | None:
    """The commit of the repository that holds the user's `file`, and whether it is dirty.

    Without such a file, it is that of the working directory. It is None outside a repository.
    """
    import subprocess

    folder = Path(file).parent if file and not is_installed(file) and Path(file).exists() else "."
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = done.stdout.splitlines()
    return {"commit": lines[0].split()[-1].decode(), "dirty": not lines[-1].startswith(b"#")}


@functools.cache
def _version_of(package: str) -> str | None:
    """The version of a package that has been imported, if it can be found."""
    from importlib import metadata

    members = getattr(sys.modules.get(package), "__dict__", {})
    if not (members.get("__file__") or members.get("__path__")):
        return None
    if isinstance(version := members.get("__version__"), str):
        return str(version)
    with contextlib.suppress(metadata.PackageNotFoundError, ValueError):
        return metadata.version(package)
    return None


def software(git: Facts | None) -> Facts:
    """This process's fingerprint, with the version of every package that it has imported."""
    names = (name for name in sorted(sys.modules.copy()) if "." not in name and name[:1] != "_")
    foreign = (name for name in names if name not in sys.stdlib_module_names)
    versions = {name: version for name in foreign if (version := _version_of(name))}
    return fingerprint_of(runtime_versions()) | {"packages": versions, "git": git}


def fingerprint_of(runtime: Mapping[str, Any]) -> Facts:
    """A fingerprint made from the little that any peer says of itself in a handshake."""
    return {
        "rlmesh": runtime["package_version"],
        "language": f"{runtime['language']} {runtime['language_version']}",
        "platform": f"{runtime['os']} {runtime['arch']}",
        "packages": dict(runtime["framework_versions"]),
    }


@dataclasses.dataclass(frozen=True, slots=True)
class Provenance:
    """What a model or an env is, and what software it runs on."""

    identity: Facts
    fingerprint: Facts


Reporter = Callable[[], Provenance]


def reporter(identity: Facts, file: str | None, *, pin_git: bool = True) -> Reporter:
    """A function that gives this identity, without its secrets, and this process's fingerprint.

    The code may be edited while a server runs, so git is asked about `file` now. Without `pin_git`,
    where that is too costly, it is asked on each call instead.
    """
    identity, git = redact(identity), git_state(file) if pin_git else None
    return lambda: Provenance(identity, software(git if pin_git else git_state(file)))


def differences(
    one: object, other: object, *, shared_only: bool = False, path: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """Where two identities or fingerprints disagree.

    It gives the dotted name of each field that differs, and its two values. A missing one is None,
    or with `shared_only`, is no difference.
    """
    if not (isinstance(one, Mapping) and isinstance(other, Mapping)):
        if one != other:
            yield path, one, other
        return
    for key in {**one, **other}:
        if not shared_only or (key in one and key in other):
            name = f"{path}.{key}" if path else str(key)
            yield from differences(one.get(key), other.get(key), shared_only=shared_only, path=name)


def software_differences(
    one: Facts, other: Facts, path: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """Where two runs' fingerprints disagree, but for their benchmarks, which identities cover."""
    software = {name: facts for name, facts in one.items() if name != "benchmark"}
    return differences(software, other, shared_only=True, path=path)


def brief(value: object) -> str:
    """The value's repr, cut short for a message."""
    text = repr(value)
    return text if len(text) <= _MAX_BRIEF_LENGTH else f"{text[: _MAX_BRIEF_LENGTH - 3]}..."


def refuse_changed_server(server: object, before: object, now: object) -> None:
    """Raise if a server's identity after reconnecting is not what it was `before`."""
    for name, old, new in differences(before, now):
        raise ProtocolException(
            f"{server} now serves something else: its {name} was {brief(old)} and is now "
            f"{brief(new)}"
        )


class ContentReader:
    """Reads a model, an env or a success rule on demand. A run that is not saved never asks.

    Each call gives the content of the objects that `roots` names, as they are then.
    """

    def __init__(
        self, roots: Callable[[], Mapping[str, object]], *, files: Mapping[str, str | None] = {}
    ) -> None:
        """`files` gives the digest to use for some paths, whatever they hold by now."""
        self._roots, self._files, self._tensors = roots, files, TensorDigests()

    def __call__(self) -> Content:
        from rlmesh._identity.walk import ContentWalk

        return ContentWalk(self._tensors, self._files).read(self._roots())
