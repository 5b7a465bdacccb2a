"""Builds the venv for some requirements, or finds it in the cache."""

from __future__ import annotations

import os
import sys
import sysconfig
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from rlmesh._rlmesh import RLMeshException, TargetError
from rlmesh._secrets import redact
from rlmesh._venvs.cache import Build, Entry, Manifest
from rlmesh._venvs.installed import Gap, Installed
from rlmesh._venvs.installer import Installer
from rlmesh._venvs.needs import Needs, name_of
from rlmesh._venvs.probe import Python, probe
from rlmesh._venvs.processes import Stopped, say


def built_python(needs: Needs, stopped: Stopped) -> Python:
    """The Python of a venv that meets those needs and rlmesh's, and does not hold rlmesh."""
    own = needs.of_rlmesh()
    releases = (f"3.{minor}.{micro}" for minor in range(10, 40) for micro in range(40))
    if not any((needs.python & own.python).filter(releases)):
        raise TargetError(f"no Python is both {needs.python} and, as rlmesh needs, {own.python}")
    asked = [str(one) for one in needs.packages]
    packages = sorted({*asked, *map(str, own.packages)})
    exclude = needs.left_out()
    # This Python is preferred, as rlmesh is compiled for it already.
    ours_will_do = needs.python.contains(Installed.here().version, prereleases=True)
    base = os.path.realpath(sys.executable) if ours_will_do else needs.python & own.python
    platform = sysconfig.get_config_var("EXT_SUFFIX") if ours_will_do else sysconfig.get_platform()
    entry = Entry.of(
        name_of(needs.packages[0]) if needs.packages else "python",
        [packages, exclude, needs.uv, str(base), platform, _times_changed(needs)],
    )
    what = redact(", ".join(asked)) or f"Python {needs.python}".strip()
    probed: dict[Path, Python] = {}

    def gaps_in(python: Python) -> list[Gap]:
        installed = Installed(python.version, python.path)
        return installed.gaps(needs) + installed.gaps(own)

    def build(folder: Path) -> Manifest:
        say(f"Building the environment {entry.name}, which is done only once, for {what}")
        installer = Installer(folder, f"build an environment for {what}", stopped)
        executable = installer.make_venv(base)
        installer.install(packages, exclude, _uv_settings(needs))
        python = probed[folder] = probe(executable, stopped)
        if gaps := gaps_in(python):
            raise RLMeshException(
                f"cannot {installer.purpose}: {redact(gaps[0].sentence)}. Look for an override or "
                "an exclusion in uv's settings"
            )
        return {"python": python.version, "suffix": python.suffix, "packages": redact(asked)}

    def works(found: Build) -> bool:
        try:
            python = probed[found.folder] = probe(found.folder / "venv/bin/python", stopped)
        except TargetError:  # the Python that it was made from has gone
            return False
        return python.suffix == found.manifest["suffix"] and not gaps_in(python)

    return probed[entry.obtain(build, stopped, works)]


def _local_paths(needs: Needs) -> dict[str, Path]:
    """The packages that come from a file or a folder on this machine."""
    urls = {one.name: urlsplit(url) for one in needs.packages for url in needs.urls(one)}
    return {name: Path(unquote(url.path)) for name, url in urls.items() if url.scheme == "file"}


def _times_changed(needs: Needs) -> list[int]:
    """When each local wheel was changed, or each local project's list of its dependencies."""
    paths = _local_paths(needs).values()
    files = [file for path in paths for file in (path, path / "pyproject.toml", path / "setup.py")]
    return [file.stat().st_mtime_ns for file in files if file.is_file()]


def _uv_settings(needs: Needs) -> dict[str, Any]:
    """A local folder is installed as editable, since a copy would play its old code unnoticed."""
    paths = _local_paths(needs)
    sources = {name: [{"path": str(path)}] for name, path in paths.items() if path.is_dir()}
    sources = {
        name: [
            one | {"editable": True} if os.path.isdir(one.get("path", "")) else one for one in of
        ]
        for name, of in (sources | needs.uv.get("sources", {})).items()
    }
    return {**needs.uv, "sources": sources}
