"""Builds the venv for some requirements, or finds it in the cache."""

from __future__ import annotations

import os
import sys
import sysconfig
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rlmesh._rlmesh import RLMeshException, TargetError
from rlmesh._secrets import redact
from rlmesh._venvs.cache import Build, Entry, Manifest
from rlmesh._venvs.installed import Installed
from rlmesh._venvs.installer import Installer
from rlmesh._venvs.needs import Needs, name_of
from rlmesh._venvs.probe import Python, probe
from rlmesh._venvs.processes import Stopped, say


def built_python(needs: Needs, stopped: Stopped) -> Python:
    """The Python of a venv that meets those needs and rlmesh's, and does not hold rlmesh."""
    own = needs.of_rlmesh()
    asked = [str(one) for one in needs.packages]
    packages = sorted({*asked, *map(str, own.packages)})
    exclude = sorted(needs.exclude - set(map(name_of, own.packages)))
    # This Python is preferred, as rlmesh is compiled for it already.
    ours_will_do = needs.python.contains(Installed.here().version, prereleases=True)
    base = os.path.realpath(sys.executable) if ours_will_do else needs.python & own.python
    platform = sysconfig.get_config_var("EXT_SUFFIX") if ours_will_do else sysconfig.get_platform()
    entry = Entry.of(
        name_of(needs.packages[0]) if needs.packages else "python",
        [packages, exclude, needs.uv, str(base), platform, _local_files(needs)],
    )
    what = redact(", ".join(asked)) or f"Python {needs.python}".strip()
    probed: dict[Path, Python] = {}

    def build(folder: Path) -> Manifest:
        say(f"Building the environment {entry.name}, which is done only once, for {what}")
        installer = Installer(folder, f"build an environment for {what}", stopped)
        executable = installer.make_venv(base)
        installer.install(packages, exclude, needs.uv)
        python = probed[folder] = probe(executable, stopped)
        installed = Installed(python.version, python.path)
        if gaps := installed.gaps(needs) + installed.gaps(own):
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
        return bool(python.suffix == found.manifest["suffix"])

    return probed[entry.obtain(build, stopped, works)]


def _local_files(needs: Needs) -> list[int]:
    """When each wheel on this machine was changed, or each project's list of its dependencies."""
    urls = [urlsplit(one.url) for one in needs.packages if one.url]
    paths = [Path(unquote(url.path)) for url in urls if url.scheme in ("file", "")]
    for sources in needs.uv.get("sources", {}).values():
        paths += [Path(source["path"]) for source in sources if "path" in source]
    files = [file for path in paths for file in (path, path / "pyproject.toml", path / "setup.py")]
    return [file.stat().st_mtime_ns for file in files if file.is_file()]
