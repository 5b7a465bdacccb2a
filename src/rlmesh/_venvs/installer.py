"""Runs uv to find a Python, make a venv and fill it, and says what to do when that fails."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from rlmesh._rlmesh import RLMeshException, TargetError
from rlmesh._secrets import redact
from rlmesh._venvs.processes import Stopped, how_it_ended, run, say

# These would change what is installed, or where. Those that say where packages come from are kept.
_NOT_INHERITED = re.compile(
    r"UV_(CONSTRAINT|OVERRIDE|EXCLUDE|RESOLUTION|PRERELEASE|REQUIRE_HASHES|NO_SOURCES|NO_EDITABLE"
    r"|PROJECT|WORKING_DIR\w*|PYTHON|(NO_)?MANAGED_PYTHON|PYTHON_PREFERENCE|(PIP_)?SYSTEM_PYTHON"
    r"|VENV_\w+)"
)
_PROJECT = "pyproject.toml"
_UNREAD = f"Failed to parse `{_PROJECT}`"
_PROGRESS = re.compile(r"\s*(Resolved|Download|Building|Built|Updat|Prepared|Installed|Bytecode)")
_NETWORK = (
    "The first build needs the network. uv does not read pip's settings, so for a mirror set "
    "UV_DEFAULT_INDEX, and for a folder of wheels set UV_FIND_LINKS and UV_OFFLINE=1"
)
_Fix = tuple[str, type[Exception], str]
# What uv may say, and the fix. The first that matches counts.
_FIXES: Sequence[_Fix] = [
    (
        r"No space left|Read-only file|Permission denied \(os|initialize cache|quota exceeded",
        RLMeshException,
        "Set RLMESH_CACHE_DIR and UV_CACHE_DIR to folders that can be written and have room",
    ),
    (
        r"Git operation failed|Git executable",
        RLMeshException,
        "Check that git is installed, and that it can fetch that revision without a prompt",
    ),
    (
        r"network was disabled|connectivity is disabled|Failed to fetch|error sending request",
        RLMeshException,
        _NETWORK,
    ),
    (
        r"Failed to build",
        RLMeshException,
        "That package has no wheel for this Python. Install what it needs to compile, or ask for "
        "a version of Python for which it has one",
    ),
    (
        r"No solution found|Failed to parse|not found at",
        TargetError,
        "Correct the names and versions that are asked for, or the range of Python",
    ),
]


@dataclass(frozen=True, slots=True)
class Installer:
    """uv, at work in one folder."""

    folder: Path
    purpose: str
    """What cannot be done if it fails, such as "build an environment for mujoco"."""
    stopped: Stopped

    def _find_python(self, allowed: SpecifierSet) -> str | None:
        """The newest Python on this machine that will do.

        `uv python find` gives up at the first one that is broken, as pyenv's idle shims are.
        """
        printed = self._run("python", "list", "--only-installed", "--output-format", "json")
        listed = next((line for line in printed.splitlines() if line.startswith("[{")), "[]")
        for one in json.loads(listed):
            standard = (one["implementation"], one["variant"]) == ("cpython", "default")
            if standard and allowed.contains(one["version"], prereleases=False):
                return str(self.folder / one["path"])
        return None

    def make_venv(self, python: str | SpecifierSet) -> Path:
        """Make a venv on that executable, or on any Python in that range, and give its own."""
        # uv looks for settings from its folder upwards, and a workspace ends that search.
        (self.folder / _PROJECT).write_text("[tool.uv.workspace]\n")
        found = python if isinstance(python, str) else self._find_python(python)
        making = "venv", "venv", "--no-project", "--python"
        if found:
            self._run(*making, found)
        else:
            fix = f"It needs Python {python}, so install one and put it on the PATH"
            self._run(
                *making, f"cpython{python}", "--managed-python", fixes=[("", TargetError, fix)]
            )
        return self.folder / "venv/bin/python"

    def install(
        self,
        packages: Iterable[str],
        exclude: Iterable[str] = (),
        settings: Mapping[str, Any] | None = None,
        *,
        bytecode: bool = True,
    ) -> None:
        """Fill the venv. `settings` is an inline block's `[tool.uv]`."""
        import msgspec

        settings = settings or {}
        no_config = os.environ.get("UV_NO_CONFIG", "").lower() not in ("", "0", "false")
        if settings.keys() - {"sources"} and (no_config or os.environ.get("UV_CONFIG_FILE")):
            raise TargetError(
                f"cannot {self.purpose}: uv would ignore its [tool.uv] settings; unset "
                "UV_NO_CONFIG and UV_CONFIG_FILE"
            )
        project = {
            "project": {"name": "the-env", "version": "0", "dependencies": list(packages)},
            "tool": {"uv": {**settings, "workspace": {}}},
        }
        (self.folder / _PROJECT).write_bytes(msgspec.toml.encode(project))
        flags = ["--requirements", _PROJECT, *["--compile-bytecode"] * bytecode]
        # The package called rlmesh on PyPI is another project's.
        lists = {"excludes": ["rlmesh", *exclude], "build-constraints": ["rlmesh<0"]}
        for name, lines in lists.items():
            (self.folder / f"{name}.txt").write_text("\n".join(lines), "utf-8")
            flags.append(f"--{name}={name}.txt")
        self._run("pip", "install", "--python", "venv/bin/python", *flags)

    def _run(self, *arguments: str, fixes: Sequence[_Fix] = _FIXES) -> str:
        kept = {
            name: text for name, text in os.environ.items() if not _NOT_INHERITED.fullmatch(name)
        }
        status, printed = run(
            [uv_executable(), "--color=never", *arguments],
            self.stopped,
            folder=self.folder,
            variables=kept,
            on_line=lambda line: say(f"  {line.strip()}") if _PROGRESS.match(line) else None,
        )
        # uv only warns of a setting that it cannot read, and then goes on without any of them.
        if not status and _UNREAD not in printed:
            return printed
        error = re.search(rf"(?ms)^(?:error: |  \xd7 |warning: (?={_UNREAD}))(.*)", printed)
        said = " ".join(redact(error[1]).split()) if error else f"uv {how_it_ended(status)}"
        kind, fix = next(
            ((kind, fix) for sign, kind, fix in fixes if re.search(sign, said)),
            (RLMeshException, "Nothing was kept, so the next run tries again"),
        )
        if len(said) > 1200:  # a compiler's whole log
            said = f"{said[:400]} ... {said[-800:]}"
        raise kind(f"cannot {self.purpose}: {said.replace(' cause:', ':').rstrip('.')}. {fix}")


def uv_executable() -> str:
    try:
        import uv

        return uv.find_uv_bin()
    except (ImportError, FileNotFoundError):
        raise RLMeshException("building an environment needs uv; run: pip install uv") from None
